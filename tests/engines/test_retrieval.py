"""Embedders and rerankers by their hub ids, beside sentence-transformers."""

import json
import shutil

import numpy as np
import pytest

from infermux.testing import run_gateway
from infermux.weights.convert import tools
from tests import assets
from tests.api.support import ok
from tests.engines.test_multimodal import llama_server
from tests.support import error_of, openai_client

LONG = "The harbour filled with boats from every island, and the market ran until dark. " * 40
TEXTS = [
    "A cat sits on the mat.",
    "",
    "Interest rates rose 北京 again, Señor.",
    "def add(a, b):\n    return a + b",
    "  Paris is the capital and largest city of France. ",
    "Lyon is a city in France.",
    "Berlin is the capital of Germany.",
    LONG,
]
QUERY = "What is the capital of France?"
E5 = "intfloat/e5-small-v2"
CUT = {"truncate_prompt_tokens": -1}
# "hello world" and "What is the capital of France?", as LangChain sends them.
TIKTOKEN = [[15339, 1917], [3923, 374, 279, 6864, 315, 9822, 30]]


def reference(*jobs):
    given = [{"texts": TEXTS} | job | {"model": str(job["model"])} for job in jobs]
    return list(map(np.array, assets.sentence_transformers("run", input=json.dumps(given))))


@pytest.fixture(scope="module")
def expected():
    models = {"m": {"model": assets.from_hub(assets.MINILM)}, "e5": {"model": assets.from_hub(E5)}}
    models["ranker"] = {"model": assets.from_hub(assets.RERANKER), "query": QUERY}
    return dict(zip(models, reference(*models.values()), strict=True))


@pytest.fixture(scope="module")
def gateway():
    models = {
        "m": {"source": assets.MINILM},
        "quick": {"source": f"{assets.MINILM}:INT8"},
        "exact": {"source": f"{assets.MINILM}:F32", "truncate": True},
        "longer": {"source": assets.MINILM, "context": 512},
        "onnx": {"source": "Xenova/all-MiniLM-L6-v2"},
        "e5": {"source": E5},
        "llamacpp": {"source": assets.MINILM, "engine": "llamacpp"},
        "server": llama_server(assets.MINILM),
        "ranker": {"source": assets.RERANKER},
        "llamacpp-ranker": {"source": f"{assets.RERANKER}:F32", "engine": "llamacpp"},
    }
    with run_gateway({"models": models}) as gateway:
        yield gateway


def embed(gateway, model, texts=TEXTS, **fields):
    with openai_client(gateway) as client:
        reply = client.embeddings.create(model=model, input=texts, extra_body=fields)
    return np.array([item.embedding for item in reply.data]), reply.usage.prompt_tokens


def rerank(gateway, model, texts=TEXTS, **fields):
    body = {"model": model, "query": QUERY, "documents": texts, **fields}
    results = ok(gateway.http.post("/v1/rerank", json=body))["results"]
    return np.array([r["relevance_score"] for r in sorted(results, key=lambda r: r["index"])])


def least_cosine(vectors, others):
    return ((vectors * others).sum(axis=1) / np.linalg.norm(others, axis=1)).min()


def refusal(gateway, model, code, **fields):
    return error_of(gateway.http.post("/v1/embeddings", json={"model": model, **fields}), 400, code)


@pytest.mark.parametrize(
    ("model", "fields", "least"),
    [
        ("m", CUT, 0.99999),
        ("quick", CUT, 0.99),
        ("exact", {}, 0.999),
        ("e5", CUT, 0.99999),
        *((name, {"truncate_prompt_tokens": 256}, 0.99) for name in ("onnx", "llamacpp", "server")),
    ],
)
def test_embeddings_agree(gateway, expected, model, fields, least):
    assert (
        least_cosine(embed(gateway, model, **fields)[0], expected.get(model, expected["m"])) > least
    )


@pytest.mark.parametrize("model", ["m", "llamacpp", "server"])
def test_a_long_text_is_refused_by_its_place_or_cut_as_asked(gateway, model):
    said = refusal(gateway, model, "context_length_exceeded", input=["a", "b", LONG, "c"])
    assert "`input[2]`" in said
    assert "truncate_prompt_tokens" in said
    assert 24 < embed(gateway, model, [LONG], truncate_prompt_tokens=32)[1] <= 32


def test_the_length_is_the_repositorys_unless_the_config_gives_another(gateway):
    assert [embed(gateway, model, [LONG], **CUT)[1] for model in ("m", "longer")] == [256, 512]


@pytest.mark.parametrize("model", ["m", "llamacpp", "server"])
def test_tiktokens_ids_are_refused_and_the_models_own_are_not(gateway, model):
    said = refusal(gateway, model, "invalid_request", input=TIKTOKEN)
    assert "check_embedding_ctx_length=False" in said
    own, text = (embed(gateway, model, [item])[0] for item in ([101, 4937, 102], "cat"))
    assert least_cosine(own, text) > 0.999


def test_a_vector_does_not_depend_on_its_batch(gateway):
    texts = [f"{n} " + "word " * (n * 7 % 90) for n in range(70)]
    alone = np.concatenate([embed(gateway, "m", [text])[0] for text in texts[::9]])
    assert least_cosine(embed(gateway, "m", texts)[0][::9], alone) > 0.999


@pytest.mark.parametrize("model", ["ranker", "llamacpp-ranker"])
def test_scores_agree_and_do_not_depend_on_the_others(gateway, expected, model):
    scores = rerank(gateway, model, **CUT)
    assert list(scores.argsort()[:-4:-1]) == list(expected["ranker"].argsort()[:-4:-1]) == [4, 6, 5]
    assert scores == pytest.approx(expected["ranker"], rel=0.05)
    assert list(rerank(gateway, model, TEXTS[5:3:-1])) == [scores[5], scores[4]]
    body = {"model": model, "query": LONG, "documents": ["a"], **CUT}
    too_long = gateway.http.post("/v1/rerank", json=body)
    assert "`query`" in error_of(too_long, 400, "context_length_exceeded")


def test_other_architectures_poolings_and_prompts(monkeypatch):
    """Only the last needs torch."""
    monkeypatch.setattr(tools, "converters_python", lambda: assets.export_env() / "python")
    folder, names = assets.tiny_encoders(), ("xlm-roberta", "mpnet", "electra")
    *usual, asked, scores = reference(
        *({"model": folder / name} for name in names),
        {"model": folder / "xlm-roberta", "prompt_name": "query"},
        {"model": folder / "reranker", "query": QUERY},
    )
    exact = {"properties": {"EXECUTION_MODE_HINT": "ACCURACY"}}
    models = {
        name: {"source": str(folder / name), "truncate": True, "options": exact}
        for name in (*names, "reranker")
    }
    with run_gateway({"models": models}) as gateway:
        for name, vectors in zip(names, usual, strict=True):
            assert least_cosine(embed(gateway, name)[0], vectors) > 0.9999, name
        for fields in ({"prompt_name": "query"}, {"input_type": "search_query"}):
            assert least_cosine(embed(gateway, "xlm-roberta", **fields)[0], asked) > 0.9999
        assert least_cosine(embed(gateway, "xlm-roberta")[0], asked) < 0.9999
        said = refusal(gateway, "xlm-roberta", "invalid_request", input="a", prompt_name="querry")
        assert "Did you mean 'query'?" in said
        assert rerank(gateway, "reranker") == pytest.approx(scores, abs=1e-3)


def test_a_model_that_needs_its_own_code_is_served_from_the_export_that_it_ships(
    tmp_path, expected
):
    """As Nomic's and GTE's are."""
    shutil.copytree(assets.from_hub(assets.MINILM), folder := tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": "a.B"}}))
    with run_gateway({"models": {"m": {"source": str(folder)}}}) as gateway:
        assert "code of their own" in refusal(gateway, "m", "invalid_model", input="a")
    (folder / "openvino").mkdir()
    for file in assets.minilm_ir().glob("openvino_model.*"):
        shutil.copy(file, folder / "openvino")
    with run_gateway({"models": {"m": {"source": str(folder)}}}) as gateway:
        assert least_cosine(embed(gateway, "m", **CUT)[0], expected["m"]) > 0.999


def test_prompts_reach_a_gguf_and_a_second_gateway_and_a_change_of_pooling_is_seen(tmp_path):
    shutil.copytree(assets.from_hub(assets.MINILM), folder := tmp_path / "m")
    named = {"prompts": {"query": "dog ", "other": "sea "}, "default_prompt_name": "other"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(named))
    models = {name: {"source": str(folder), "engine": name} for name in ("llamacpp", "openvino")}
    with run_gateway({"models": models | {"plain": {"source": assets.MINILM}}}) as inner:
        asked, usual = (embed(inner, "plain", [text])[0] for text in ("dog cat", "sea cat"))
        with run_gateway({"models": {"openvino": {"source": f"{inner.url}/v1"}}}) as outer:
            for gateway, model in ((inner, "llamacpp"), (outer, "openvino")):
                assert least_cosine(embed(gateway, model, ["cat"])[0], usual) > 0.99
                for fields in ({"prompt_name": "query"}, {"input_type": "query"}):
                    assert least_cosine(embed(gateway, model, ["cat"], **fields)[0], asked) > 0.99
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "max"}')
    with run_gateway({"models": models}) as gateway:
        assert least_cosine(embed(gateway, "openvino", ["cat"])[0], usual) < 0.9
        assert refusal(gateway, "llamacpp", "invalid_model", input="a")


def test_token_ids_that_a_server_must_cut_keep_their_last_marker(gateway):
    vectors, tokens = embed(gateway, "server", [[101, *[4937] * 600, 102]], **CUT)
    assert (len(vectors), 480 < tokens <= 512) == (1, True)


def test_the_nearest_passage_is_the_one_that_its_makers_library_finds(gateway):
    random, words = np.random.default_rng(0), " ".join(TEXTS).lower().split()
    texts = [f"{n} " + " ".join(random.choice(words, 6)) for n in range(1200)]
    (theirs,) = reference({"model": assets.from_hub(assets.MINILM), "texts": texts})
    ours = embed(gateway, "m", texts)[0]
    nearest = [(found[:400] @ found[400:].T).argmax(axis=1) for found in (theirs, ours)]
    assert (nearest[0] != nearest[1]).sum() <= 2

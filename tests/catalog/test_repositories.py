"""The repositories that Gemma is published in, laid out on a stand-in hub."""

import asyncio
import contextlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from infermux.catalog.catalog import Catalog
from infermux.config.load import parse_config
from infermux.isolation.engine import Isolated
from infermux.prompting.prompt import Prompter
from infermux.registry import Plugins
from infermux.sdk import InvalidModel, JsonTokenizer, Message, Request, Text, read_metadata
from infermux.weights.formats.finder import ModelFinder
from infermux_plugins.litert import LiteRtEngine
from infermux_plugins.llamacpp import LlamaCppEngine
from infermux_plugins.transformers import TransformersEngine
from tests import assets
from tests.plugins import files
from tests.support import write_gguf

IR_4, IR_3 = "OpenVINO/gemma-4-E2B-it-int4-ov", "Echo9Zulu/gemma-3-4b-it-int8_asym-ov"
GOOGLE = "google/gemma-4-E2B-it"
LITERT, PHONE = (
    "litert-community/gemma-4-E2B-it-litert-lm",
    "RoundRobin237/gemma-4-E2B-it-mobile-NPU",
)
TEXT = {"max_position_embeddings": 131072, "num_attention_heads": 8, "num_key_value_heads": 1}
GEMMA_3 = {"model_type": "gemma3", "text_config": TEXT, "vision_config": {"hidden_size": 8}}
GEMMA_4 = GEMMA_3 | {"model_type": "gemma4", "audio_config": {"hidden_size": 8}}
BUNDLES = [
    f"gemma-4-E2B-it{build}.litertlm"
    for build in ("", "-web", "_qualcomm_sm8750", "_intel_PTL", "_Google_Tensor_G5")
]


def write_folder(folder, config):
    files.write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "README.md").write_text("A model card.")
    return folder


def write_safetensors(folder, config):
    save_file({"w": np.ones(64, np.float16)}, write_folder(folder, config) / "model.safetensors")
    return folder


@pytest.fixture
def published(hub, litert, phone, tmp_path, monkeypatch):
    """The hub, and a machine with every engine but vLLM."""
    for repo, config in ((IR_4, GEMMA_4), (IR_3, GEMMA_3)):
        folder = write_folder(hub.root / repo, config)
        models = (f"{part}_model" for part in ("language", "text_embeddings", "vision_embeddings"))
        for part in (*models, "tokenizer", "detokenizer"):
            (folder / f"openvino_{part}.xml").write_text("<?xml version='1.0'?><net/>")
            (folder / f"openvino_{part}.bin").write_bytes(b"weights")
    write_safetensors(hub.root / GOOGLE, GEMMA_4)
    for name in BUNDLES:
        parts = ("vision_encoder", "audio_encoder_hw", "mtp_drafter")
        files.write_bundle(hub.root / LITERT / name, parts=parts, graphs={"context": 32768})
    (hub.root / LITERT / "gemma-4-E2B-it-web.task").write_bytes(b"\x1c\0\0\0TFL3")
    folder = write_folder(hub.root / PHONE, GEMMA_4)
    (folder / "chat_template.jinja").unlink()
    files.write_pte(folder / "hybrid_llama_qnn.pte", "QnnBackend", methods=("kv_forward",))
    write_gguf(folder / "vocab.gguf", tensors=0, **{"tokenizer.chat_template": files.CHATML})

    # Inspection reads these two files, and imports neither library.
    table = 'MODEL_FOR_CAUSAL_LM_MAPPING_NAMES = [\n("gemma4", "A"),\n("llama", "B"),\n)'
    for name, text in (
        ("transformers/models/auto/modeling_auto.py", table),
        ("torch/version.py", ""),
    ):
        (tmp_path / "site" / name).parent.mkdir(parents=True)
        (tmp_path / "site" / name).write_text(text)
        (tmp_path / "site" / name.split("/")[0] / "__init__.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PATH", str(phone.home / "bin"))
    return hub


def entry_for(source, **keys):
    config = parse_config({"models": {"m": {"source": str(source), **keys}}})
    return Catalog(config, Plugins()).models["m"][0]


def resolve(source, **keys):
    return asyncio.run(entry_for(source, **keys).resolve())


def opener(source, **keys):
    entry = entry_for(source, **keys)
    return entry.resolver.engine_of(asyncio.run(entry.resolve()))


@pytest.mark.parametrize(
    ("source", "engine", "file", "modalities", "context"),
    [
        (IR_4, "openvino", "openvino_language_model.bin", "image text", 131072),
        (IR_3, "openvino", "openvino_language_model.bin", "image text", 131072),
        (GOOGLE, "transformers", "model.safetensors", "audio image text", 131072),
        (LITERT, "litert", BUNDLES[0], "audio image text", 32768),
        (f"{LITERT}:sm8750", "litert", BUNDLES[2], "audio image text", 32768),
        (PHONE, "executorch", "hybrid_llama_qnn.pte", "text", 2048),
    ],
)
def test_each_resolves_to_what_can_run(published, source, engine, file, modalities, context):
    found = resolve(source)
    assert found.engine == engine
    assert file in [path.name for path in found.weights.files]
    assert " ".join(sorted(found.capabilities.modalities)) == modalities
    assert found.capabilities.context == context
    assert read_metadata(found.weights).chat_template == files.CHATML
    unwanted = {"README.md", "gemma-4-E2B-it-web.task", *BUNDLES} - {file}
    assert not unwanted.intersection(published.fetched)
    published.requests.clear()
    assert asyncio.run(entry_for(source).resolve_local()) == found
    assert not published.requests


@pytest.fixture(scope="module")
def smol():
    """Fetched before the stand-in hub takes the real one's place."""
    return assets.smol_folder()


@pytest.mark.downloads
def test_transformers_is_the_last_resort(smol, published, phone):
    assert resolve(smol).weights.format == "gguf"
    assert resolve(smol, engine="transformers").weights.format == "safetensors"
    assert isinstance(opener(GOOGLE), Isolated)
    assert isinstance(opener(GOOGLE, isolation="none"), TransformersEngine)
    with pytest.raises(InvalidModel, match="once it was converted"):
        resolve(f"{GOOGLE}:Q8_0")
    (phone.home / "bin/vllm").touch(0o755)
    assert resolve(GOOGLE).engine == "vllm"


@pytest.mark.parametrize(
    ("source", "keys", "says"),
    [
        (PHONE, {"engine": "openvino"}, "vocab.gguf is too small to hold weights.*reads pte"),
        (PHONE, {"devices": ["cpu"]}, "compiled for a Qualcomm NPU"),
        (LITERT, {"engine": "openvino"}, "web.task is a MediaPipe bundle.*reads litertlm"),
        (f"{LITERT}:sm8450", {}, "no file tagged 'sm8450'.*sm8750"),
        (GOOGLE, {"options": {"tensor_parallel": 2}}, "cannot be divided among 2"),
        (GOOGLE, {"options": {"backend": "openvino"}}, "pip install optimum-intel"),
        (GOOGLE, {"engine": "transformers", "devices": ["cuda"]}, "not built for cuda"),
    ],
)
def test_what_cannot_run_is_explained(published, source, keys, says):
    with pytest.raises(InvalidModel, match=says):
        resolve(source, **keys)
    assert "vocab.gguf" not in published.fetched or "engine" not in keys


def test_a_missing_engine_is_named_before_any_weights_are_fetched(published, monkeypatch):
    for engine in (LiteRtEngine, TransformersEngine, LlamaCppEngine):
        monkeypatch.setattr(engine, "unavailable", lambda _: "install it.")
    for name, repo in (("litert", LITERT), ("llamacpp", GOOGLE)):
        with pytest.raises(InvalidModel, match=f"The {name} engine is unavailable: install it.$"):
            resolve(repo)
    assert not [name for name in published.fetched if name.endswith((".litertlm", ".safetensors"))]


def test_files_that_no_engine_takes_give_way_to_others(published, monkeypatch):
    for engine in (LlamaCppEngine, TransformersEngine):
        monkeypatch.setattr(engine, "unavailable", lambda _: "install it.")
    files.write_bundle(published.root / GOOGLE / "m.litertlm")
    assert resolve(GOOGLE).engine == "litert"
    monkeypatch.setattr(TransformersEngine, "unavailable", lambda _: None)
    write_gguf(write_safetensors(published.root / "org/both", GEMMA_4) / "m.gguf", "gemma4")
    assert resolve("org/both").engine == "transformers"


def test_shards_may_repeat_their_suffix():
    names = ["config.json", "model.safetensors-00001-of-00001.safetensors"]
    assert ModelFinder().select(names, None, "here").weights == (names[1],)


def cut(path):
    path.write_bytes(path.read_bytes()[:-1])
    return path


def without_tokenizer(folder):
    return files.write_pte(folder / "deep/er/m.pte")


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda at: cut(files.write_pte(at / "m.pte")), "truncated or damaged"),
        (lambda at: cut(files.write_bundle(at / "m.litertlm")), "truncated or damaged"),
        (lambda at: files.write_pte(at / "m.pte", "CoreMLBackend"), "compiled for CoreMLBackend"),
        (lambda at: files.write_pte(at / "m.pte", context=None), "context length"),
        (lambda at: files.write_pte(at / "m.pte", methods=("encode",)), "no `forward`"),
        (
            lambda at: files.write_pte(at / "a.pte") and files.write_pte(at / "b.pte").parent,
            "several",
        ),
        (without_tokenizer, "no tokenizer.json"),
        (lambda at: at.parent / f"hub/{LITERT}/gemma-4-E2B-it-web.task", "MediaPipe"),
        (lambda at: at.parent / f"hub/{PHONE}/vocab.gguf", "The model is hybrid_llama_qnn.pte"),
        (lambda at: cut(write_safetensors(at, GEMMA_4) / "model.safetensors"), "truncated"),
        (lambda at: write_safetensors(at, {"model_type": "novel"}), "upgrade transformers"),
        (lambda at: write_safetensors(at, {"auto_map": {"A": "a.A"}}), "trust_remote_code"),
    ],
)
def test_bad_files_never_reach_an_engine(published, tmp_path, make, says):
    files.write_tokenizer(tmp_path / "local")
    with pytest.raises(InvalidModel, match=says):
        resolve(make(tmp_path / "local"))


def test_a_real_gguf_beside_a_program_is_still_chosen():
    sizes = {"m.pte": 3 * 2**30, "m-Q4_0.gguf": 200 * 2**20, "m.ptd": 2**30, "tokenizer.json": 1}
    assert ModelFinder().select(sizes, None, "repo").format == "gguf"
    assert ModelFinder(["pte"]).select(sizes, None, "repo").weights == ("m.pte", "m.ptd")


def test_an_old_bundle_gets_a_template_from_its_affixes(tmp_path):
    user, model = (files.proto((1, f"<{role}>\n"), (2, "'\n")) for role in ("user", "model"))
    path = files.write_bundle(tmp_path / "m", (3, files.proto((1, user), (2, model))))
    weights = ModelFinder().local(path)
    prompter = Prompter(JsonTokenizer(weights), read_metadata(weights).chat_template)
    turns = [Message(role, (Text(text),)) for role, text in (("system", "Be"), ("user", "Hi"))]
    assert prompter.prepare(Request(messages=tuple(turns))).text == "<user>\nBe\n\nHi'\n<model>\n"


@pytest.mark.parametrize("write", [files.write_pte, files.write_bundle])
@given(changes=st.dictionaries(st.integers(0, 700), st.integers(0, 255), min_size=1, max_size=4))
def test_a_damaged_header_is_read_or_refused(tmp_path_factory, write, changes):
    path = write(tmp_path_factory.mktemp("fuzz") / "m")
    data = bytearray(path.read_bytes())
    for position, value in changes.items():
        data[position] = value
    path.write_bytes(data)
    with contextlib.suppress(InvalidModel):
        assert read_metadata(ModelFinder().local(path)).operation == "generate"


def test_a_tokenizer_takes_one_text_or_a_pair(tmp_path):
    tokenizer = JsonTokenizer(ModelFinder().local(files.write_bundle(tmp_path / "m")))
    assert tokenizer.encode_input("ab")[0] == [*b"ab"]
    assert tokenizer.encode_input("ab", "c") == ([*b"abc"], [0, 0, 1])

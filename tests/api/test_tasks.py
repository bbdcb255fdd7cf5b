"""Embeddings, reranking and transcription: on an engine, and through a second gateway."""

import base64
import json
import struct
import threading

import pytest

from infermux.sdk import Capabilities, EngineFailed, Transcribe, Translate
from infermux.testing import ScriptedEngine, run_gateway, wait_until
from tests.api.support import AUDIO, BODIES, ok, post
from tests.media.support import sound
from tests.support import EVERYTHING, error_of, http_server, openai_client, raw_post, scripted, tone

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
SPEECH = [" One <b>.", " Two\n\n--> three."]
TEXT = "One <b>. Two\n\n--> three."


@pytest.fixture(scope="module", params=["engine", "remote"])
def served(request):
    with scripted(SPEECH) as (gateway, engine):
        if request.param == "engine":
            yield gateway, engine
        else:
            models = {"m": {"engine": "remote", "source": f"{gateway.url}/v1"}}
            with run_gateway({"models": models}) as front:
                yield front, engine


@pytest.fixture
def gateway(served):
    return served[0]


def transcribe(gateway, clip=None, **fields):
    return gateway.http.post(AUDIO, files={"file": tone() if clip is None else clip}, data=fields)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings_through_the_official_client(gateway, options):
    with openai_client(gateway) as client:
        reply = client.embeddings.create(model="m", input=["aaa bbbb", "h"], **options)
    assert reply.data[0].embedding == pytest.approx([0.6, 0.8, 0, 0, 0, 0, 0, 0])
    assert [(item.index, item.embedding[-1]) for item in reply.data] == [(0, 0), (1, 1)]
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("m", 3, 3)


def test_shortened_embeddings_have_length_one(gateway):
    reply = ok(post(gateway, EMBED, input="aaabbbbcc", dimensions=2, encoding_format="base64"))
    packed = base64.b64decode(reply["data"][0]["embedding"])
    assert struct.unpack("<2f", packed) == pytest.approx((0.6, 0.8))
    assert ok(post(gateway, EMBED, input="h", dimensions=2))["data"][0]["embedding"] == [0, 0]


@pytest.mark.parametrize(
    ("given", "inputs"), [([1, 2], ((1, 2),)), ([[1], [2, 3]], ((1,), (2, 3))), ("a", ("a",))]
)
def test_forms_of_input(served, given, inputs):
    gateway, engine = served
    assert len(ok(post(gateway, EMBED, input=given))["data"]) == len(inputs)
    assert engine.tasks[-1].inputs == inputs


def test_many_inputs_keep_their_order(gateway):
    reply = ok(post(gateway, EMBED, input=["abcdefgh"[n % 7] for n in range(200)]))
    assert [item["embedding"].index(1) for item in reply["data"]] == [n % 7 for n in range(200)]


def test_an_empty_text_does_not_fail_its_batch(gateway):
    assert len(ok(post(gateway, EMBED, input=["a", "", "b"]))["data"]) == 3
    assert len(ok(post(gateway, RERANK, documents=["", "a"]))["results"]) == 2


def test_inputs_are_cut_for_an_engine_that_only_counts(gateway):
    texts, cap = ["a", "b " * 100, "c c"], {"truncate_prompt_tokens": 10}
    reply = ok(post(gateway, EMBED, input=texts, **cap))
    assert [item["embedding"].index(1) for item in reply["data"]] == [0, 1, 2]
    for usage in (reply["usage"], ok(post(gateway, RERANK, documents=texts, **cap))["usage"]):
        assert 3 + 8 <= usage["prompt_tokens"] <= 3 + 10


def test_reranking(gateway):
    documents = ["red", *["dog"] * 198, {"text": "a red fox"}]
    response = post(gateway, RERANK, query="red fox", documents=documents)
    results = ok(response)["results"]
    assert [result["index"] for result in results] == [199, *range(199)]
    assert results[:2] == [{"index": n, "relevance_score": s} for n, s in ((199, 1), (0, 0.5))]
    assert (response.json()["usage"]["total_tokens"], response.json()["model"]) == (202, "m")
    assert response.headers["x-infermux-engine"] in ("scripted", "remote")
    best = post(gateway, RERANK, query="fox", documents=documents, top_n=1, return_documents=True)
    assert [result["document"] for result in ok(best)["results"]] == [{"text": "a red fox"}]


@pytest.mark.parametrize(
    ("path", "fields", "says"),
    [
        (EMBED, {"truncate_prompt_tokens": 0}, "Send -1"),
        (EMBED, {"prompt_name": "query"}, "It has none"),
        (EMBED, {"input": []}, "`input`"),
        (EMBED, {"input": ["a", 1]}, "mixes"),
        (EMBED, {"dimensions": 9}, "only 8 dimensions"),
        (EMBED, {"dimensions": 0}, "`dimensions`"),
        (EMBED, {"encoding_format": "int8"}, "`encoding_format`"),
        (RERANK, {"documents": []}, "`documents`"),
        (RERANK, {"query": ""}, "`query`"),
        (RERANK, {"top_n": -1}, "`top_n`"),
    ],
)
def test_bad_requests(gateway, path, fields, says):
    assert says in error_of(post(gateway, path, **fields), 400, "invalid_request")


@pytest.mark.parametrize(
    ("style", "kind", "expected"),
    [
        ("text", "text/plain", f"{TEXT}\n"),
        (
            "srt",
            "text/plain",
            "1\n00:00:00,000 --> 00:00:01,000\nOne <b>.\n\n"
            "2\n00:00:01,000 --> 00:00:02,000\nTwo -- > three.\n\n",
        ),
        (
            "vtt",
            "text/vtt",
            "WEBVTT\n\n00:00:00.000 --> 00:00:01.000\nOne &lt;b&gt;.\n\n"
            "00:00:01.000 --> 00:00:02.000\nTwo --&gt; three.\n\n",
        ),
    ],
)
def test_transcripts_as_text(gateway, style, kind, expected):
    response = transcribe(gateway, response_format=style)
    assert (response.text, response.headers["content-type"]) == (expected, f"{kind}; charset=utf-8")


def test_transcripts_through_the_official_client(served):
    gateway, engine = served
    request = {"model": "m", "file": ("clip.bin", sound("flac", "flac", seconds=2))}
    with openai_client(gateway) as client:
        assert client.audio.transcriptions.create(**request).text == TEXT
        assert (engine.tasks[-1].language, engine.tasks[-1].audio.mime) == (None, "audio/wav")
        full = client.audio.transcriptions.create(
            **request,
            response_format="verbose_json",
            timestamp_granularities=["segment"],
            language="de-AT",
            prompt="Grüß",
            temperature=0.5,
        )
    assert (full.text, full.language, full.duration) == (TEXT, "de", pytest.approx(2, abs=0.01))
    assert [(s.id, s.start, s.end, s.text) for s in full.segments] == [
        (n, n, n + 1, text) for n, text in enumerate(SPEECH)
    ]
    assert (engine.tasks[-1].prompt, engine.tasks[-1].temperature) == ("Grüß", 0.5)


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_words_streams_and_translations(served):
    gateway, engine = served
    request = {"model": "m", "file": ("clip.wav", tone())}
    with openai_client(gateway) as client:
        timed = client.audio.transcriptions.create(
            **request, response_format="verbose_json", timestamp_granularities=["word", "segment"]
        )
        assert [(w.start, w.word) for w in timed.words] == list(enumerate(map(str.strip, SPEECH)))
        *deltas, done = client.audio.transcriptions.create(**request, stream=True)
        assert "".join(event.delta for event in deltas) == done.text == TEXT
        assert client.audio.translations.create(**request).text == TEXT
    assert [type(task) for task in engine.tasks[-2:]] == [Transcribe, Translate]


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"response_format": "pdf"}, "`response_format`"),
        ({"temperature": "nan"}, "`temperature`"),
        ({"language": "English"}, "`language`"),
        ({"language": "en" + "_a" * 200 + "!"}, "`language`"),
        ({"stream": "true", "response_format": "srt"}, "not streamed"),
        ({"timestamp_granularities[]": ["word"]}, "verbose_json"),
        ({"timestamp_granularities[]": ["letter"]}, "'letter'"),
        ({"clip": b""}, "`file`"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_forms(gateway, fields, says):
    assert says in error_of(transcribe(gateway, **fields), 400, "invalid_request")


def test_what_is_not_a_form_or_not_a_sound(gateway):
    assert "multipart" in error_of(gateway.http.post(AUDIO, json={}), 400, "invalid_request")
    assert "`file`" in error_of(transcribe(gateway, b"not a sound"), 400, "media_invalid")


def test_a_servers_times_need_not_be_finite():
    said = {"text": "Hi", "segments": [{"start": "nan", "end": "inf", "text": "Hi"}]}
    with http_server(lambda request: request.answer(200, said)) as url:
        models = {"m": {"engine": "remote", "source": url, "options": {"model": "m"}}}
        with run_gateway({"models": models}) as front:
            response = transcribe(front, tone(seconds=0.01), response_format="srt")
    assert response.text == "1\n00:00:00,000 --> 99:59:59,000\nHi\n\n"


def test_a_model_is_not_loaded_for_what_it_does_not_do():
    with scripted(capabilities=Capabilities(operations=frozenset({"embed"}))) as (gateway, engine):
        for response in (post(gateway), post(gateway, RERANK), transcribe(gateway)):
            assert "It serves /v1/embeddings" in error_of(response, 400, "invalid_request")
    assert not engine.loads


def test_a_task_falls_back_to_the_next_variant():
    broken = ScriptedEngine([EngineFailed("It died.")], name="broken", capabilities=EVERYTHING)
    models = {"m": {"variants": [{"engine": "broken"}, {"engine": "scripted"}]}}
    engines = [broken, ScriptedEngine(capabilities=EVERYTHING)]
    with run_gateway({"models": models}, engines) as gateway:
        assert post(gateway, EMBED).headers["x-infermux-engine"] == "scripted"
        assert gateway.metric("tokens_total", kind="prompt") == len(broken.tasks) == 1


@pytest.mark.parametrize("path", [EMBED, RERANK])
def test_a_disconnect_stops_a_task_behind_two_gateways(path):
    with scripted([threading.Event()]) as (back, engine):
        models = {"m": {"engine": "remote", "source": f"{back.url}/v1"}}
        with run_gateway({"models": models}) as front:
            with raw_post(front, BODIES[path], path):
                wait_until(lambda: engine.active)
            wait_until(lambda: not engine.active)
            assert front.metric("requests_running") == 0


@pytest.mark.parametrize(("miss", "score"), [(-3, 0.6225), (0.01, 0.5)])
def test_a_servers_score_does_not_depend_on_the_other_documents(miss, score):
    def handle(request):
        if request.command == "GET":
            return request.answer(200, {"data": [{"id": "m"}]})
        body = json.loads(request.rfile.read(int(request.headers["content-length"])))
        scores = [miss if "eggs" in text else 0.5 for text in body["documents"]]
        results = [{"index": at, "relevance_score": s} for at, s in enumerate(scores)]
        return request.answer(200, {"results": results})

    with http_server(handle) as url, run_gateway({"models": {"m": {"source": url}}}) as gateway:
        for documents in (["a"], ["a", "eggs"], ["a"]):
            reply = ok(gateway.http.post(RERANK, json={"query": "q", "documents": documents}))
            assert reply["results"][0]["relevance_score"] == pytest.approx(score, abs=1e-3)
        body = {"query": "q", "documents": ["long " * 9], "truncate_prompt_tokens": 8}
        assert "not count" in error_of(gateway.http.post(RERANK, json=body), 400, "invalid_request")

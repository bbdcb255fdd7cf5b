"""Damaged input for every parser: the result is an answer or one of our errors, never a crash.

INFERMUX_FUZZ=20 runs twenty times as many examples.
"""

import contextlib
import copy
import functools
import json
import operator
import os

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infermux.core.errors import InfermuxError, InvalidModel
from infermux.core.variant import Weights
from infermux.runtime.upstream import tasks
from infermux.runtime.upstream.reply import ReplyReader, upstream_error
from infermux.runtime.upstream.sse import EventReader
from infermux.sdk import Finish, Media, ReasoningDelta, Request, ToolCall, Transcribe
from infermux.testing import ScriptedEngine, run_gateway
from infermux.weights.formats.finder import ModelFinder
from infermux.weights.metadata import read_metadata
from tests import assets
from tests.api.support import AUDIO, CHAT, COUNT, MESSAGES, PATH, RESPONSES, function, gemma_call
from tests.prompting.support import GEMMA, calling, say
from tests.runtime.test_generation import THOUGHT, writing
from tests.servers.raw import RawEngine, raw_variant
from tests.support import EVERYTHING, audio_part, image_part, tone, write_gguf

SCALE = int(os.environ.get("INFERMUX_FUZZ", "1"))
CUT, JPEG = {"truncate_prompt_tokens": 1}, {"output_format": "jpeg", "output_compression": 50}
IMAGE = image_part(size=(2, 2))
URL = IMAGE["image_url"]["url"]
SCHEMA = PATH | {"$defs": {"n": {"anyOf": [{"type": "integer"}, {"enum": ["a", None]}]}}}
SCHEMA["properties"] = PATH["properties"] | {"n": {"items": {"$ref": "#/$defs/n"}}}
SAMPLING = {"stream": False, "temperature": 1, "top_p": 1, "top_k": 5, "seed": 1}
ANTHROPIC = {
    "system": [{"type": "text", "text": "x-anthropic-billing-header: 1"}],
    "messages": [
        say("user", [{"type": "document", "source": {"type": "text", "data": "a"}}]),
        say(
            "assistant",
            [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "tool_use", "id": "c", "name": "read", "input": {"path": "a"}},
            ],
        ),
        say(
            "user",
            [
                {
                    "type": "tool_result",
                    "tool_use_id": "c",
                    "content": [
                        {"type": "image", "source": {"type": "base64", "data": URL[22:]}},
                        {"type": "tool_reference", "tool_name": "late"},
                    ],
                }
            ],
        ),
        say("assistant", "So"),
    ],
    "tools": [
        {"name": "read", "input_schema": SCHEMA, "strict": True},
        {"name": "late", "input_schema": {}, "defer_loading": True},
    ],
    "tool_choice": {"type": "tool", "name": "read"},
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": PATH}},
    "stop_sequences": ["END"],
    "max_tokens": 99,
    **SAMPLING,
}
OLLAMA = {
    "stream": False,
    "keep_alive": "5m",
    "options": {"seed": 1, "top_k": 5, "num_predict": 99},
}
VALID = {
    CHAT: {
        "messages": [
            say("developer", "Go.", name="a"),
            say("user", [IMAGE, audio_part(seconds=0.01), {"type": "text", "text": "Hi"}]),
            calling(("c", "read", '{"path": "a"}'), reasoning="Hm."),
            say("tool", "Text.", tool_call_id="c"),
        ],
        "tools": [function("read", SCHEMA), function("write", strict=True)],
        "tool_choice": "required",
        "response_format": {"type": "json_schema", "json_schema": {"schema": PATH}},
        "chat_template_kwargs": {"enable_thinking": True, "other": 1},
        "n": 2,
        "stop": ["END"],
        "logit_bias": {"1": 1},
        "max_tokens": 99,
        "logprobs": False,
        "continue_final_message": False,
        "reasoning_effort": "low",
        **SAMPLING,
    },
    RESPONSES: {
        "instructions": "Go.",
        "input": [
            say("user", [{"type": "input_image", "image_url": URL}]),
            {"type": "reasoning", "summary": [{"text": "Hm."}]},
            {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "Text."},
            {"type": "custom_tool_call", "call_id": "d", "name": "p", "namespace": "n"},
            {"type": "additional_tools", "tools": [{"type": "web_search"}]},
        ],
        "tools": [
            {"type": "function", "name": "read", "parameters": SCHEMA},
            {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "p"}]},
        ],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "read"}]},
        "text": {"format": {"type": "json_schema", "schema": PATH}},
        "reasoning": {"effort": "low"},
        "previous_response_id": None,
        "metadata": {},
        "max_output_tokens": 99,
        **SAMPLING,
    },
    MESSAGES: ANTHROPIC,
    COUNT: ANTHROPIC,
    "/v1/completions": {"prompt": ["a", [1, 2]], "echo": False, "n": 2, "stop": "a", **SAMPLING},
    "/v1/embeddings": {"input": ["a", [1]], "dimensions": 2, "encoding_format": "base64", **CUT},
    "/v1/rerank": {"query": "a", "documents": ["a", {"text": "b"}], "top_n": 1, **CUT},
    "/v1/reranking": {"query": "a", "documents": ["a"]},
    "/v2/rerank": {"query": "a", "documents": ["a"]},
    "/v1/audio/speech": {"input": "a", "voice": {"id": "v"}, "speed": 1, "stream_format": "sse"},
    "/v1/images/generations": {"prompt": "a", "n": 2, "size": "8x8", "seed": 1, **JPEG},
    "/api/chat": {
        "messages": [
            say("user", "Hi", images=[URL[22:]]),
            say(
                "assistant",
                "",
                thinking="Hm.",
                tool_calls=[{"function": {"name": "read", "arguments": {}}}],
            ),
            say("tool", "Text.", tool_name="read"),
        ],
        "tools": [function("read", SCHEMA)],
        "think": "low",
        **OLLAMA,
    },
    "/api/generate": {"prompt": "a", "system": "b", "context": [1], "format": "", **OLLAMA},
    "/api/embed": {"input": ["a", ""], "dimensions": 2, "truncate": True, "keep_alive": 9},
    "/api/embeddings": {"prompt": "a"},
    "/api/show": {},
    "/tokenize": {"content": "a", "add_special": True, "with_pieces": True},
    "/detokenize": {"tokens": [1, 200]},
    "/admin/load": {"variant": None},
    "/admin/unload": {"variant": None},
    "/admin/explain": {},
    "/admin/cancel": {"variant": None},
    "/admin/clients": {"url": "http://box.lan:8080", "context": 4096},
    "/admin/updates": {},
}
VALID |= dict.fromkeys((f"{RESPONSES}/input_tokens", f"{RESPONSES}/compact"), VALID[RESPONSES])
# This gateway has no config file to change, no search, and no model that fills in the middle.
REFUSED = {
    "/admin/preview": {"source": "a"},
    "/admin/add": {"source": "a", "name": "b"},
    "/admin/remove": {},
    "/admin/update": {"source": "a", "commit": "c" * 40},
    "/api/web_search": {"query": "a", "max_results": 1},
    "/api/experimental/web_search": {"query": "a", "maxResults": 1},
    "/api/pull": {"name": "a", "stream": False},
    "/api/create": {"from": "raw", "system": "a", "parameters": {"stop": ["a"], "top_k": 1}},
    "/api/copy": {"source": "raw", "destination": "a"},
    "/infill": {
        "input_prefix": "a",
        "input_suffix": "b",
        "input_extra": [{"text": "c"}],
        "n_predict": 1,
    },
}
CHUNK = {
    "choices": [
        {
            "delta": {
                "content": "a",
                "reasoning": "b",
                "tool_calls": [{"index": 0, "id": "c", "function": {"name": "d", "arguments": ""}}],
            },
            "logprobs": {
                "content": [{"token": "a", "logprob": -1, "bytes": [97], "top_logprobs": [{}]}],
                "tokens": ["a"],
                "token_logprobs": [-1],
                "top_logprobs": [{"a": -1}],
            },
            "finish_reason": "length",
            "stop_reason": "END",
        }
    ],
    "usage": {"prompt_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}},
    "error": None,
}
ANSWER = {
    "data": [{"index": 0, "embedding": [1.0]}],
    "results": [{"index": 0, "relevance_score": 2.0}],
    "usage": {"total_tokens": 1},
    "text": "a",
    "segments": [{"start": 0, "end": 1, "text": "a"}],
    "error": {"message": "maximum context length is 4 tokens, and the request has 9"},
}
CONFIG = {
    "model_type": "roberta",
    "architectures": ["Model"],
    "layer_types": ["sliding_attention", "full_attention"],
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("hidden_size", "max_position_embeddings", "sliding_window", "head_dim"), 64),
    **dict.fromkeys(("text_config", "vision_config", "num_kv_shared_layers")),
    "chat_template": [{"name": "default", "template": "a"}],
    "temperature": 1,
}

# No string here is a link, so nothing is ever fetched.
ODD = st.sampled_from(
    [
        *(None, True, False, 0, 1, -1, 2**31, 2**63, -(10**30), 0.5, 1e308, [], {}, [[]], [{}]),
        *("", " ", "\0", "\ud83d", "é\n", "<turn|>", "{{ 1 }}", "a" * 5000, "nan", "-inf"),
        *("system", "user", "assistant", "tool", "none", "required", "object", "array"),
        *({"$ref": "#"}, {"type": ["string", {}]}, {"properties": 1}, {"allOf": [1]}),
    ]
)


def examples(count):
    return settings(max_examples=count * SCALE)


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


@st.composite
def mutated(draw, valid):
    """`valid`, with a few values dropped, repeated, replaced, or copied from elsewhere in it."""
    value = json.loads(json.dumps(valid))
    for _ in range(draw(st.integers(1, 3))):
        if not (everywhere := list(places(value))):
            break
        *above, key = draw(st.sampled_from(everywhere))
        parent = functools.reduce(operator.getitem, above, value)
        change = draw(st.sampled_from(["replace", "replace", "drop", "copy", "repeat"]))
        if change == "drop":
            del parent[key]
        elif change == "copy":
            other = functools.reduce(operator.getitem, draw(st.sampled_from(everywhere)), value)
            parent[key] = copy.deepcopy(other)
        elif change == "repeat" and isinstance(parent, list):
            parent.append(copy.deepcopy(parent[key]))
        else:
            parent[key] = copy.deepcopy(draw(ODD))
    return value


@st.composite
def damaged(draw, valid, reach=None):
    """`valid`, with a few stretches of its first `reach` bytes overwritten, cut or added to."""
    data = bytearray(valid)
    pieces = st.binary(max_size=4) | st.sampled_from([b"\xff" * 8, b"\0" * 4, b"\r\n", b'"', b"--"])
    for _ in range(draw(st.integers(1, 3))):
        at, piece = draw(st.integers(0, reach or len(valid))), draw(pieces)
        data[at : at + draw(st.sampled_from([len(piece)] * 4 + [0, 9, len(valid)]))] = piece
    return bytes(data)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    (template := folder / "template.jinja").write_text(assets.template(GEMMA))
    script = [ReasoningDelta("Hm."), "Hi", ToolCall("c", "read", "{}")]
    models = {"scripted": {"engine": "scripted"}, "raw": raw_variant(folder, str(template))}
    engines = [
        ScriptedEngine(script, capabilities=EVERYTHING),
        RawEngine(writing(THOUGHT + gemma_call("read"))),
    ]
    with run_gateway({"models": models}, engines) as gateway:
        gateway.http.timeout = 60
        yield gateway


def assert_sound(response):
    assert response.status_code < 500, response.text
    if response.status_code == 200:
        assert "engine_failed" not in response.text
        assert "internal_error" not in response.text
    else:
        error = response.json()["error"]
        assert error if response.url.path.startswith("/api/") else error["message"]


def body_for(path):
    simple = any(
        word in path for word in ("embed", "rerank", "compact", "speech", "images")
    ) or path.startswith("/admin")
    return (VALID | REFUSED)[path] | {"model": "scripted" if simple else "raw"}


@pytest.mark.parametrize("path", VALID)
@pytest.mark.downloads
def test_the_bodies_are_valid_to_begin_with(gateway, path):
    response = gateway.http.post(path, json=body_for(path))
    assert response.status_code == 200, response.text


@pytest.mark.downloads
def test_every_route_with_a_body_is_covered(gateway):
    paths = gateway.http.get("/schema").json()["paths"]
    taking = {path for path, item in paths.items() if "requestBody" in item.get("post", ())}
    assert taking == {*VALID, *REFUSED, AUDIO, "/v1/audio/translations"}


@pytest.mark.parametrize("path", VALID | REFUSED)
@examples(50)
@given(data=st.data(), stream=st.booleans())
@pytest.mark.downloads
def test_request_bodies(gateway, path, data, stream):
    valid = body_for(path) | ({"stream": stream} if "stream" in body_for(path) else {})
    assert_sound(gateway.http.post(path, content=json.dumps(data.draw(mutated(valid)))))


@examples(60)
@given(data=st.data(), path=st.sampled_from(list(VALID)))
@pytest.mark.downloads
def test_request_bytes(gateway, data, path):
    body = data.draw(damaged(json.dumps(body_for(path)).encode()))
    assert_sound(gateway.http.post(path, content=body))


FORM_TYPE = b"multipart/form-data; boundary=edge"
FORM = httpx.Request(
    "POST",
    "/",
    headers={"content-type": FORM_TYPE},
    data={"model": "scripted", "response_format": "srt", "temperature": "0", "language": "en"},
    files={"file": ("a.wav", tone(seconds=0.002))},
).read()


@examples(120)
@given(damaged(FORM), st.sampled_from([b""] * 5 + [b'"', b"; boundary=", b"\xff", b"a" * 2000]))
@pytest.mark.downloads
def test_forms(gateway, body, tail):
    assert_sound(gateway.http.post(AUDIO, content=body, headers={"content-type": FORM_TYPE + tail}))


@examples(200)
@given(
    st.lists(st.sampled_from([b"data:", b"\r", b"\n", b" ", b":", b'{"error"', b"a", b"\xff"])),
    st.integers(1, 9),
)
def test_server_sent_events_do_not_depend_on_how_they_are_cut(pieces, size):
    def read(chunks):
        reader = EventReader()
        return [event for chunk in chunks for event in reader.feed(chunk)] + reader.finish()

    stream = b"".join(pieces)
    assert read(stream[at : at + size] for at in range(0, len(stream), size)) == read([stream])


def either(valid):
    encoded = mutated(valid).map(lambda value: json.dumps(value).encode())
    return st.one_of(encoded, encoded, damaged(json.dumps(valid).encode()))


@examples(200)
@given(st.lists(either(CHUNK), min_size=1, max_size=2))
def test_a_servers_chunks(chunks):
    reader = ReplyReader(Request(logprobs=1, stop=("END",)), upstream_error)
    with contextlib.suppress(InfermuxError):
        for chunk in chunks:
            reader.feed(chunk)
        assert isinstance(reader.finish()[-1], Finish)


@examples(150)
@given(either(ANSWER), st.sampled_from([302, 400, 401, 404, 429, 500]))
def test_a_servers_answers_and_errors(body, status):
    assert upstream_error(status, body).status != 500
    with contextlib.suppress(InfermuxError):
        assert len(tasks.read_embeddings(body, 1).vectors) == 1
    with contextlib.suppress(InfermuxError):
        assert len(list(map(tasks.sigmoid, tasks.read_scores(body, 1).scores))) == 1
    with contextlib.suppress(InfermuxError):
        task = Transcribe(audio=Media("audio"), timestamps=True)
        assert isinstance(tasks.read_transcript(body, task).text, str)


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    numbers = ("block_count", "embedding_length", "attention.sliding_window", "pooling_type")
    fields = {f"llama.{key}": 2 for key in numbers} | {"llama.attention.head_count": [2, 2]}
    fields |= {"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.chat_template": "a"}
    path = write_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", **fields)
    return path, path.read_bytes()


@examples(200)
@given(data=st.data())
def test_gguf_headers(gguf, data):
    path, valid = gguf
    # Under a new name, since headers are cached by a time that may not have moved on.
    content = data.draw(damaged(valid, len(valid) - 4096))
    (path := path.with_name(f"{hash(content)}.gguf")).write_bytes(content)
    with contextlib.suppress(InvalidModel):
        assert isinstance(read_metadata(ModelFinder(["gguf"]).local(path)).layers, int)
    path.unlink()


@examples(200)
@given(content=either(CONFIG))
@pytest.mark.slow
def test_model_configs(gguf, content):
    folder = gguf[0].parent
    for name in ("config", "tokenizer_config", "generation_config"):
        (folder / f"{name}.json").write_bytes(content)
    with contextlib.suppress(InvalidModel):
        metadata = read_metadata(Weights(format="safetensors", path=folder, files=()))
        assert isinstance(metadata.kv_full, int)

"""The OpenAI routes, on a scripted engine."""

import json

import jsonschema
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infermux.sdk import (
    Capabilities,
    Finish,
    Logprob,
    Media,
    Message,
    Reasoning,
    ReasoningDelta,
    Sampling,
    Text,
    TextDelta,
    ToolCall,
    ToolResult,
    ToolUse,
    Usage,
    pixels,
)
from infermux.testing import ScriptedEngine, run_gateway
from infermux.testing.conformance import EngineConformance
from tests.support import error_of, image_part, openai_client, scripted, text_of

HELLO = [{"role": "user", "content": "Hello."}]
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]


class TestScriptedEngine(EngineConformance):
    knows_facts = caches_prompts = False

    @classmethod
    def plugins(cls):
        return [ScriptedEngine()]

    @classmethod
    def variant(cls):
        return {"engine": "scripted"}


@pytest.fixture(scope="module")
def served():
    with scripted(["Hi", " there."], config={"limits": {"body": "1MiB", "messages": 50}}) as pair:
        yield pair


@pytest.fixture(scope="module")
def gateway(served):
    return served[0]


def test_a_conversation_reaches_the_engine_whole(served):
    gateway, engine = served
    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": "{broken"}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call]},
        {
            "role": "tool",
            "tool_call_id": "c1",
            "content": [image_part()],
        },
    ]
    response = gateway.chat(
        messages=messages, top_k=5, seed=3, stop="END", max_completion_tokens=9, store=False
    )
    assert text_of(response) == "Hi there."
    request = engine.requests[-1]
    (image,) = request.media()
    assert (pixels(image) == (255, 0, 0)).all()
    assert image == Media("image", image.data, "image/png", cache_salt=request.cache_salt)
    assert request.messages == (
        Message("system", (Text("Be brief."),)),
        Message("assistant", (Reasoning("Hm."), ToolUse("c1", "read", "{broken"))),
        Message("tool", (ToolResult("c1", (image,)),)),
    )
    assert (request.sampling, request.stop) == (Sampling(top_k=5, seed=3), ("END",))
    assert (request.max_tokens, request.extra) == (9, {})


def test_defaults_fill_gaps_and_only_named_fields_are_forwarded():
    variant = {"defaults": {"temperature": 0.2, "top_p": 0.9}}
    capabilities = Capabilities(forward=frozenset({"mirostat"}))
    with scripted(variant=variant, capabilities=capabilities) as (gateway, engine):
        text_of(gateway.chat(temperature=0, mirostat=2, other=1))
    assert engine.requests[0].sampling == Sampling(temperature=0, top_p=0.9)
    assert engine.requests[0].extra == {"mirostat": 2}


def test_reasoning_text_and_calls_through_the_official_client():
    calls = [ToolCall("a", "read", '{"path": "x"}'), ToolCall("b", "read", "{}")]
    script = [ReasoningDelta("Think."), "Reading.", *calls, Finish("tool_calls", Usage(10, 4, 8))]
    request = {"model": "m", "messages": HELLO, "tools": TOOLS}
    with scripted(script) as (gateway, _), openai_client(gateway) as client:
        whole = client.chat.completions.create(**request)
        chunks = list(client.chat.completions.create(**request, stream=True))
    message = whole.choices[0].message
    assert (message.content, message.reasoning_content) == ("Reading.", "Think.")
    assert [call.function.arguments for call in message.tool_calls] == ['{"path": "x"}', "{}"]
    assert (whole.usage.total_tokens, whole.usage.prompt_tokens_details.cached_tokens) == (14, 8)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert [(c.index, c.id) for d in deltas for c in d.tool_calls or ()] == [(0, "a"), (1, "b")]
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "tool_calls"


def test_completions_with_several_prompts_and_echo():
    with scripted(lambda request: [f"{request.prompt}:{request.sampling.seed}"]) as (gateway, _):
        body = {"prompt": ["a", "b c"], "n": 2, "seed": 5, "echo": True}
        reply = gateway.http.post("/v1/completions", json=body).json()
    assert [c["text"] for c in reply["choices"]] == ["aa:5", "aa:6", "b cb c:5", "b cb c:6"]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 4)


def test_completion_logprobs_have_offsets():
    tokens = (Logprob(b"\xe4\xbd", -1.0), Logprob(b"\xa0", -2.0), Logprob(b"!", -3.0))
    with scripted([TextDelta("你!", tokens)]) as (gateway, _):
        reply = gateway.http.post("/v1/completions", json={"prompt": "a", "logprobs": 0}).json()
    logprobs = reply["choices"][0]["logprobs"]
    assert logprobs["tokens"] == [r"\xe4\xbd", r"\xa0", "!"]
    assert (logprobs["token_logprobs"], logprobs["text_offset"]) == ([-1, -2, -3], [0, 1, 1])


def test_models_are_listed_and_found_by_any_name():
    models = {
        "Org/Big Modèl": {"engine": "scripted", "name": "é\tv", "aliases": ["big", "claude-*"]},
        "small": {"engine": "scripted", "context": "2k", "source": "Some/Source"},
    }
    engine = ScriptedEngine()
    with run_gateway({"models": models}, [engine]) as gateway, openai_client(gateway) as client:
        listed = [(m.id, m.context_length, m.modalities) for m in client.models.list()]
        assert listed == [("Org/Big Modèl", 4096, ["text"]), ("small", 2048, ["text"])]
        assert client.models.retrieve("org/big modèl").id == "Org/Big Modèl"
        assert not engine.loads
        for asked, found in (("CLAUDE-x[1m]", "Org/Big Modèl"), ("some/source", "small")):
            assert gateway.chat(model=asked).json()["model"] == found
        assert gateway.chat(model="big").headers["x-infermux-variant"] == "%C3%A9%09v"
        with pytest.raises(openai.NotFoundError, match="Did you mean 'small'"):
            client.chat.completions.create(model="smal", messages=HELLO)
        assert "small" in error_of(gateway.chat(), 400, "invalid_request")


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b'{"a": "\xff"}', "Invalid UTF-8"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[]", "not a JSON object"),
        (b"{}", "missing required field `messages`"),
        (b'{"a":' * 200 + b"1" + b"}" * 200, "128 levels"),
        (b"[" * 200_000, "128 levels"),
        ({"messages": []}, "`messages` is not valid"),
        ({"messages": HELLO * 51}, "limits.messages"),
        ({"messages": [{"role": "robot"}]}, "`messages[0].role`"),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}]}, "content[0].type"),
        ({"max_tokens": "many"}, "`max_tokens` is not valid: Expected `int | null`, got `str`"),
        ({"temperature": -1}, "`temperature`"),
        ({"n": 1000}, "limits.choices"),
        ({"logit_bias": {"word": 1}}, "token ids"),
        ({"response_format": {"type": "json_schema"}}, "no schema"),
        ({"tool_choice": "required"}, "`tools` does not have"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "red"}}}, "Did you mean 'read'"),
        ({"tools": [{"type": "function"}]}, "no `function`"),
        ({"functions": [{}]}, "Use `tools`"),
        ({"modalities": ["audio"]}, "`modalities[0]`"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_requests(gateway, body, says):
    data = body if isinstance(body, bytes) else json.dumps({"messages": HELLO} | body)
    response = gateway.http.post("/v1/chat/completions", content=data)
    assert says in error_of(response, 400, "invalid_request")
    assert response.headers["x-request-id"]
    assert text_of(gateway.chat())


def test_oversized_bodies(gateway):
    error_of(gateway.chat("x" * 2**20), 413, "request_too_large")
    chunked = gateway.http.post("/v1/chat/completions", content=iter([b" " * 2**19] * 3))
    assert "limits.body" in error_of(chunked, 413, "request_too_large")


def test_half_an_emoji_and_a_bom_are_accepted(served):
    gateway, engine = served
    body = rb'{"messages": [{"role": "user", "content": "\ud83d \ud83e\udd99 \\ud83d"}]}'
    text_of(gateway.http.post("/v1/chat/completions", content=b"\xef\xbb\xbf" + body))
    assert engine.requests[-1].messages[0].parts == (Text("\ufffd 🦙 \\ud83d"),)


def test_demands_are_refused_before_loading_and_hints_are_not():
    def image(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

    with scripted(capabilities=Capabilities()) as (gateway, engine):
        error_of(
            gateway.chat(messages=image(image_part()["image_url"]["url"])),
            400,
            "unsupported_modality",
        )
        error_of(gateway.chat(messages=image("data:;base64,!")), 400, "media_invalid")
        error_of(gateway.chat(messages=image(f"{gateway.url}/a.png")), 400, "media_not_allowed")
        assert "`tools`" in error_of(gateway.chat(tools=TOOLS), 400, "invalid_request")
        assert not engine.loads
        hints = {"reasoning_effort": "high", "metadata": {}, "tools": [{"type": "web_search"}]}
        assert text_of(gateway.chat(**hints, max_tokens=10**30))


def test_unknown_routes_and_methods(gateway):
    for path in ("/props", "/version", "/v2/chat"):
        assert "/v1" in error_of(gateway.http.get(path), 404, "route_not_found")
    error_of(gateway.http.get("/v1/chat/completions"), 405, "method_not_allowed")
    assert gateway.http.get("/health").headers["x-request-id"]


def test_replies_match_the_openapi_schema(gateway):
    document = gateway.http.get("/schema").json()
    operation = document["paths"]["/v1/chat/completions"]["post"]

    def check(value, part):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})

    check({"messages": HELLO, "temperature": 0.5}, operation["requestBody"])
    check(gateway.chat().json(), operation["responses"]["200"])
    check(gateway.chat(model="nope").json(), operation["responses"]["default"])
    with pytest.raises(jsonschema.ValidationError):
        check({"messages": "Hello."}, operation["requestBody"])


@pytest.mark.slow
def test_metrics_count_requests_and_ignore_what_clients_make_up():
    with scripted(["a", "b", "c"]) as (gateway, _):
        text_of(gateway.chat("one two"))
        gateway.chat(model="made-up")
        series = len(gateway.http.get("/metrics").text.splitlines())
        for number in range(200):
            gateway.chat(model=f"made-up-{number}")
            gateway.http.get(f"/made-up-{number}")
        assert len(gateway.http.get("/metrics").text.splitlines()) == series
        assert gateway.metric("requests_total", model="m", outcome="ok") == 1
        assert gateway.metric("requests_total", model="", outcome="model_not_found") == 201
        assert gateway.metric("tokens_total", kind="prompt") == 2
        assert gateway.metric("tokens_total", kind="completion") == 3
        for name in ("request_duration", "time_to_first_token", "time_per_output_token"):
            assert gateway.metric(f"{name}_seconds_count", model="m") == 1


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner),
    max_leaves=6,
)
FIELDS = "model messages prompt n stop seed tools tool_choice logprobs logit_bias stream echo"


@given(
    st.sampled_from(["/v1/chat/completions", "/v1/completions"]),
    st.dictionaries(st.sampled_from(FIELDS.split()), JSON, max_size=2),
)
@pytest.mark.slow
def test_no_value_in_any_field_is_a_server_error(gateway, path, fields):
    response = gateway.http.post(path, json={"messages": HELLO, "prompt": "a"} | fields)
    assert response.status_code in (200, 400, 404), response.text


def test_a_refused_prompt_among_several_keeps_its_status(gateway):
    body = {"prompt": ["a", "word " * 5000], "stream": True}
    error_of(gateway.http.post("/v1/completions", json=body), 400, "context_length_exceeded")


def test_a_siblings_reading_of_the_prompt_is_no_cache_hit():
    cached = iter([9, 0, 9])
    with scripted(lambda _: [Finish("stop", Usage(10, 1, next(cached)))]) as (gateway, _):
        usage = gateway.chat(n=3).json()["usage"]
    assert (usage["total_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (13, 0)


@pytest.mark.slow
def test_values_are_limited_but_punctuation_in_text_is_not():
    with scripted(config={"limits": {"json_values": 50}}) as (gateway, _):
        assert "json_values" in error_of(gateway.chat(x=[[]] * 50), 413, "request_too_large")
        assert text_of(gateway.chat('[{"a",\\' * 100))

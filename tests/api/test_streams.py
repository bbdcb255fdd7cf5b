"""What the three dialects do alike: keep-alives, disconnects and overflow."""

import itertools
import threading

import pydantic
import pytest

from infermux.api.dialects.messages import encode
from infermux.sdk import ReasoningDelta, Started, ToolCall
from infermux.testing import wait_until
from tests.api.support import (
    BODIES,
    CHAT,
    DIALECTS,
    HELLO,
    MESSAGES,
    RESPONSES,
    anthropic_client,
    events,
    function,
    ok,
    post,
)
from tests.support import error_of, openai_client, raw_post, scripted

EAGER = {"server": {"hold_headers": "20ms", "keep_alive": "10ms"}}
THINKING = {"thinking": {"type": "adaptive"}}


def kind(event):
    if "choices" in event:
        return event["choices"][0]["delta"]
    return event["delta"] if event["type"] == "content_block_delta" else event["type"]


def test_the_chat_stream_helper():
    class City(pydantic.BaseModel):
        name: str

    calls = [ToolCall(name, "read", f'{{"path": "{name}"}}') for name in "ab"]
    request = {"model": "m", "messages": HELLO, "response_format": City}
    request |= {"tools": [function("read", strict=True)], "stream_options": {"include_usage": True}}
    with (
        scripted([ReasoningDelta("Hm."), '{"name": ', '"Paris"}', *calls]) as (gateway, _),
        openai_client(gateway) as client,
        client.chat.completions.stream(**request) as stream,
    ):
        reply = stream.get_final_completion()
    message = reply.choices[0].message
    assert (message.parsed, message.reasoning_content) == (City(name="Paris"), "Hm.")
    assert [(c.id, c.function.parsed_arguments) for c in message.tool_calls] == [
        (name, {"path": name}) for name in "ab"
    ]
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("tool_calls", 2)


@pytest.mark.parametrize("phase", ["loading", "prefill", "call"])
@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        (CHAT, {}, {}),
        (RESPONSES, {}, "response.in_progress"),
        (MESSAGES, {}, "ping"),
        (MESSAGES, THINKING, {"type": "thinking_delta", "thinking": ""}),
    ],
)
def test_keep_alives_are_what_each_dialects_clients_count(path, fields, expected, phase):
    gate = threading.Event()
    before = ReasoningDelta("Hm.") if fields else "Hm."
    script = {"loading": [], "prefill": [Started(), gate], "call": [before, gate]}[phase]
    loading, body = [gate] * (phase == "loading"), BODIES[path] | fields | {"stream": True}
    with (
        scripted([*script, "Done."], loading=loading, config=EAGER) as (gateway, _),
        gateway.http.stream("POST", path, json=body) as response,
    ):
        found = events(response.iter_lines())
        waiting = itertools.dropwhile(lambda e: phase == "call" and "Hm." not in str(e), found)
        assert [kind(event) for event in itertools.islice(waiting, 3, 6)] == [expected] * 3
        gate.set()
        assert "Done." in str(list(found))


def test_pings_give_way_to_empty_thoughts_before_claude_code_stops_counting_them(monkeypatch):
    monkeypatch.setattr(encode, "_PING_SECONDS", 0)
    with (
        scripted(["a", threading.Event()], config=EAGER) as (gateway, _),
        gateway.http.stream("POST", MESSAGES, json=BODIES[MESSAGES] | {"stream": True}) as response,
    ):
        kinds = map(kind, itertools.islice(events(response.iter_lines()), 20))
        assert {"type": "thinking_delta", "thinking": ""} in kinds


@pytest.mark.slow
def test_the_official_helpers_read_through_keep_alives():
    script = [0.05, ReasoningDelta("Hm."), 0.05, "One ", 0.05, "two."]
    with (
        scripted(script, loading=[0.1], config=EAGER) as (gateway, _),
        openai_client(gateway) as client,
        anthropic_client(gateway) as claude,
    ):
        with claude.messages.stream(model="m", messages=HELLO, max_tokens=9, **THINKING) as stream:
            thought, text = stream.get_final_message().content
            assert (thought.thinking, text.text) == ("Hm.", "One two.")
        with client.responses.stream(model="m", input="Hello.") as stream:
            assert stream.get_final_response().output_text == "One two."
        with client.chat.completions.stream(model="m", messages=HELLO) as stream:
            assert stream.get_final_completion().choices[0].message.content == "One two."


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_everything_in_each_phase(path, stream):
    loaded, never, body = threading.Event(), threading.Event(), BODIES[path] | {"stream": stream}

    def left(count):
        wait_until(lambda: gateway.metric("requests_total", outcome="cancelled") == count)

    with scripted(loading=[loaded], variant={"slots": 1}) as (gateway, engine):
        with raw_post(gateway, body, path):
            wait_until(lambda: engine.loads)
        left(1)
        loaded.set()
        for count, first in ((2, Started()), (4, "token")):
            engine.script = [first, never]
            with raw_post(gateway, body, path):
                wait_until(lambda: engine.active)
                with raw_post(gateway, body, path):
                    wait_until(lambda: gateway.metric("requests_waiting") == 1)
                left(count)
            left(count + 1)
        assert (engine.active, len(engine.requests)) == (0, 2)
        engine.script = []
        assert ok(post(gateway, path))


@pytest.mark.parametrize("path", DIALECTS)
def test_overflow_is_the_400_that_agents_recognise(path):
    long = [{"role": "user", "content": "word " * 5000}]
    with scripted() as (gateway, _):
        response = post(gateway, path, messages=long, input=long, stream=True)
    assert error_of(response, 400, "context_length_exceeded") == (
        "prompt is too long: 5000 tokens > 4096 maximum. "
        "This model's maximum context length is 4096 tokens (context_length_exceeded)."
    )
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert (response.json().get("type") == "error") == (path == MESSAGES)

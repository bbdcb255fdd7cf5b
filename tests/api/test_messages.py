"""Anthropic's Messages API, through the official client."""

import anthropic
import pydantic
import pytest

from infermux.sdk import (
    EngineFailed,
    Finish,
    Message,
    Reasoning,
    ReasoningDelta,
    Text,
    ToolCall,
    ToolChoice,
    ToolResult,
    ToolUse,
    Usage,
)
from infermux.testing import ScriptedEngine, run_gateway
from tests.api.support import COUNT, HELLO, MESSAGES, PATH, anthropic_client, ok, post, streamed
from tests.support import error_of, scripted

READ = {"name": "read", "input_schema": PATH}
ASKING = {"model": "m", "messages": HELLO, "max_tokens": 100}


@pytest.fixture(scope="module")
def served():
    with scripted() as (gateway, engine), anthropic_client(gateway) as client:
        yield gateway, engine, client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, served):
    """A function that runs a script, and returns the reply and the engine's request."""
    _, engine, client = served

    def ask(script, **fields):
        engine.script = script
        if request.param == "whole":
            return client.messages.parse(**ASKING | fields), engine.requests[-1]
        with client.messages.stream(**ASKING | fields) as stream:
            return stream.get_final_message(), engine.requests[-1]

    return ask


def test_thinking_text_parallel_calls_and_their_results(ask):
    calls = [ToolCall("a", "read", '{"path": "é"}'), ToolCall("b", "read", "[broken")]
    script = [ReasoningDelta("Let me "), ReasoningDelta("see."), "Read", "ing.", *calls]
    thinking = {"type": "enabled", "budget_tokens": 1024}
    reply, request = ask(script, tools=[READ], thinking=thinking)
    thought, text, *uses = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == (
        "Let me see.",
        "Reading.",
        "tool_use",
    )
    assert [(u.id, u.input) for u in uses] == [
        ("a", {"path": "é"}),
        ("b", {"arguments": "[broken"}),
    ]
    assert request.thinking is True
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "No.", "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    own = {"role": "assistant", "content": reply.content[:3]}
    _, request = ask([], messages=[*HELLO, own, {"role": "user", "content": results}])
    said = Reasoning("Let me see."), Text("Reading."), ToolUse("a", "read", calls[0].arguments)
    assert request.messages[1:] == (
        Message("assistant", said),
        Message("tool", (ToolResult("a", (Text("Error:"), Text("No."))),)),
        Message("user", (Text("Go on."),)),
    )
    assert request.thinking is False


def test_a_call_with_empty_arguments_has_an_empty_input(ask):
    reply, _ = ask([ToolCall("a", "read", "")], tools=[READ])
    assert reply.content[0].input == {}


def test_input_tokens_leave_out_the_cached_ones(ask):
    usage = ask(["Hi", Finish("stop", Usage(10, 4, 8))])[0].usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (2, 8, 4)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("one END two", "end_turn", None)),
        ({"stop_sequences": ["never", "END"]}, ("one ", "stop_sequence", "END")),
        ({"max_tokens": 1}, ("one E", "max_tokens", None)),
    ],
)
def test_why_a_reply_ends(ask, fields, expected):
    reply, _ = ask(["one E", "ND two"], **fields)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == expected


def test_a_stop_sequence_is_reported_through_a_second_gateway(served):
    back, engine, _ = served
    engine.script = ["one E", "ND two"]
    models = {"m": {"engine": "remote", "source": f"{back.url}/v1"}}
    with run_gateway({"models": models}) as front:
        reply = ok(post(front, MESSAGES, stop_sequences=["END"]))
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "END")


def test_structured_output(ask):
    class City(pydantic.BaseModel):
        name: str

    reply, request = ask(['{"name": ', '"Paris"}'], output_format=City)
    assert reply.parsed_output == City(name="Paris")
    assert request.response_format.schema["required"] == ["name"]


def test_each_block_opens_and_closes_in_turn(served):
    gateway, engine, _ = served
    engine.script = ["a", ReasoningDelta("b"), ToolCall("c", "read", "{}"), "d"]
    found = [(event["type"], event.get("index")) for event in streamed(gateway, MESSAGES)]
    blocks = [(f"content_block_{s}", n) for n in range(4) for s in ("start", "delta", "stop")]
    first, *last = ((f"message_{step}", None) for step in ("start", "delta", "stop"))
    assert found == [first, *blocks, *last]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "any"}, ToolChoice("required")),
        ({"type": "tool", "name": "read"}, ToolChoice("required", "read")),
        ({"type": "auto", "disable_parallel_tool_use": True}, ToolChoice(parallel=False)),
        ({"type": "none"}, ToolChoice("none")),
    ],
)
def test_tool_choice_beside_a_hosted_tool(served, choice, expected):
    gateway, engine, _ = served
    tools = [{"type": "web_search_20250305", "name": "web_search"}, READ]
    assert ok(post(gateway, MESSAGES, tools=tools, tool_choice=choice))
    request = engine.requests[-1]
    assert (request.tool_choice, [tool.name for tool in request.tools]) == (expected, ["read"])


def test_a_deferred_tool_is_described_where_it_is_found(served):
    gateway, engine, _ = served
    tools = [READ, READ | {"name": "write", "defer_loading": True}]
    found = [{"type": "tool_reference", "tool_name": "write"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    for messages in (HELLO, [*HELLO, {"role": "user", "content": [result]}]):
        ok(post(gateway, MESSAGES, tools=tools, messages=messages))
    before, after = engine.requests[-2:]
    assert [(tool.name, tool.deferred) for tool in after.tools] == [
        ("read", False),
        ("write", True),
    ]
    assert before.tools == after.tools[:1]
    assert '"name": "write"' in after.messages[-1].parts[0].parts[0].text


def test_the_billing_header_is_dropped_and_a_last_assistant_turn_is_continued(ask):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Go.")]
    _, request = ask([], system=system, messages=[*HELLO, {"role": "assistant", "content": "Bon"}])
    assert [message.parts for message in request.messages] == [(Text("Go."),), (Text("Hello."),)]
    assert request.prefill == "Bon"


@pytest.mark.parametrize(
    ("fields", "raised", "kind"),
    [
        ({"model": "other"}, anthropic.NotFoundError, "not_found_error"),
        ({"messages": []}, anthropic.BadRequestError, "invalid_request_error"),
        (
            {"extra_headers": {"origin": "null"}},
            anthropic.PermissionDeniedError,
            "permission_error",
        ),
    ],
)
def test_errors_have_anthropics_shape(ask, fields, raised, kind):
    with pytest.raises(raised) as caught:
        ask([], **fields)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


def test_a_failure_mid_reply_is_an_error_event():
    with (
        scripted(["Some", EngineFailed("It died.")]) as (gateway, _),
        anthropic_client(gateway) as client,
    ):
        *_, last = streamed(gateway, MESSAGES)
        assert (last["type"], last["error"]["type"]) == ("error", "api_error")
        with (
            pytest.raises(anthropic.APIStatusError, match="It died"),
            client.messages.stream(**ASKING) as stream,
        ):
            stream.get_final_message()


def test_a_stored_document_is_refused_and_a_text_document_is_read(served):
    gateway, engine, _ = served

    def send(kind):
        document = {"type": "document", "title": "A", "source": {"type": kind, "data": "Qg=="}}
        return post(gateway, MESSAGES, messages=[{"role": "user", "content": [document]}])

    assert "stored elsewhere" in error_of(send("file"), 400, "invalid_request")
    assert ok(send("text"))
    assert engine.requests[-1].messages[0].parts == (Text("A\nQg=="),)


def test_listing_and_counting_load_nothing():
    config = {"server": {"api_keys": ["k"]}}
    with scripted(config=config) as (gateway, engine), anthropic_client(gateway, "k") as client:
        assert [model.display_name for model in client.models.list()] == ["m"]
        short, long = (
            client.messages.count_tokens(model="m", messages=HELLO, tools=tools).input_tokens
            for tools in ([], [READ])
        )
    assert 0 < short < long
    assert not engine.loads


def test_an_engine_that_can_count_gives_the_exact_length():
    class Counting(ScriptedEngine):
        async def count_tokens(self, variant, request):
            return 1234

    engine = Counting()
    with run_gateway({"models": {"m": {"engine": "scripted"}}}, [engine]) as gateway:
        assert ok(post(gateway, COUNT)) == {"input_tokens": 1234}
    assert not engine.loads

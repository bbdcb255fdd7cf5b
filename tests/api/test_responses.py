"""OpenAI's Responses API, through the official client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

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
from tests.api.support import PATH, RESPONSES, bearer, ok, post, streamed
from tests.support import error_of, openai_client, scripted

READ = {"type": "function", "name": "read", "parameters": PATH}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
GROUP = {"type": "namespace", "name": "mcp__fs__", "description": "Files.", "tools": [READ, PATCH]}
CALLS = [ToolCall("a", "read", '{"path": "é"}'), ToolCall("b", "read", '{"path": "y"}')]
FULL = [ReasoningDelta("Let me "), ReasoningDelta("see."), "Read", "ing.", *CALLS]


@pytest.fixture(scope="module")
def served():
    with scripted() as (gateway, engine), openai_client(gateway) as client:
        yield gateway, engine, client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, served):
    """A function that runs a script, and returns the response and the engine's request."""
    _, engine, client = served

    def ask(script, **fields):
        engine.script, fields = script, {"model": "m", "input": "Hello."} | fields
        if request.param == "whole":
            return client.responses.parse(**fields), engine.requests[-1]
        with client.responses.stream(**fields) as stream:
            return stream.get_final_response(), engine.requests[-1]

    return ask


def test_reasoning_text_and_parallel_calls(ask):
    script = [*FULL, Finish("tool_calls", Usage(10, 4, 8))]
    response, request = ask(script, tools=[READ], reasoning={"effort": "high"}, instructions="Go.")
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == ("Let me see.", "Reading.")
    assert [(c.call_id, c.name, json.loads(c.arguments)["path"]) for c in calls] == [
        ("a", "read", "é"),
        ("b", "read", "y"),
    ]
    assert len({item.id for item in response.output}) == 4
    assert {item.status for item in (response, *response.output)} == {"completed"}
    usage = response.usage
    assert (usage.input_tokens, usage.total_tokens) == (10, 14)
    assert usage.input_tokens_details.cached_tokens == 8
    assert [message.role for message in request.messages] == ["system", "user"]
    assert request.reasoning_effort == "high"


@pytest.mark.slow
def test_every_event_is_numbered_and_has_the_official_shape(served):
    gateway, engine, _ = served
    engine.script = [*FULL[1:-1], ToolCall("c", "patch", '{"input": "x"}')]
    found = streamed(gateway, RESPONSES, tools=[READ | {"strict": False}, PATCH])
    for event in found:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in found] == list(range(len(found)))

    def item(*inside):
        return ["output_item.added", *inside, "output_item.done"]

    def part(kind, deltas):
        life = [f"{kind}.delta"] * deltas + [f"{kind}.done"]
        return item("content_part.added", *life, "content_part.done")

    assert [event["type"].removeprefix("response.") for event in found] == [
        *("created", "in_progress", *part("reasoning_text", 1), *part("output_text", 2)),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        *item("custom_tool_call_input.delta", "custom_tool_call_input.done"),
        "completed",
    ]


def test_custom_and_namespace_tools_go_there_and_back(ask):
    patch = '*** "a"\n'
    script = [
        ToolCall("a", "mcp__fs__read", "{}"),
        ToolCall("b", "mcp__fs__patch", json.dumps({"input": patch})),
        ToolCall("c", "read", "{}"),
        ToolCall("d", "patch", "not JSON"),
    ]
    tools = [GROUP, READ, {"type": "web_search"}]
    response, request = ask(script, tools=tools)
    assert [tool.name for tool in request.tools] == ["mcp__fs__read", "mcp__fs__patch", "read"]
    assert request.tools[0].description == "Files."
    assert "start: /.+/" in request.tools[1].description
    assert [(call.type, call.namespace, call.name) for call in response.output] == [
        ("function_call", "mcp__fs__", "read"),
        ("custom_tool_call", "mcp__fs__", "patch"),
        ("function_call", None, "read"),
        ("custom_tool_call", "mcp__fs__", "patch"),
    ]
    assert [call.input for call in response.output[1::2]] == [patch, "not JSON"]
    result = {"type": "custom_tool_call_output", "call_id": "b", "output": "Done."}
    _, request = ask([], tools=tools, previous_response_id=response.id, input=[result])
    assert request.messages[1].parts[:3] == tuple(
        ToolUse(call.id, call.name, call.arguments) for call in script[:3]
    )
    assert request.messages[2] == Message("tool", (ToolResult("b", (Text("Done."),)),))


def test_names_that_flatten_alike_stay_apart(ask):
    tools = [READ | {"name": "mcp__fs__read"}, GROUP]
    response, _ = ask(lambda r: [ToolCall(t.name, t.name, "{}") for t in r.tools[:2]], tools=tools)
    names = [(call.namespace, call.name) for call in response.output]
    assert names == [(None, "mcp__fs__read"), ("mcp__fs__", "read")]


@pytest.mark.parametrize(
    ("choice", "expected", "offered"),
    [
        ("required", ToolChoice("required", None, False), 3),
        ({"type": "function", "name": "read"}, ToolChoice("required", "read", False), 3),
        (
            {"type": "custom", "namespace": "mcp__fs__", "name": "patch"},
            ToolChoice("required", "mcp__fs__patch", False),
            3,
        ),
        ({"type": "allowed_tools", "tools": [READ]}, ToolChoice("auto", None, False), 1),
    ],
)
def test_tool_choice(served, choice, expected, offered):
    gateway, engine, _ = served
    added = [{"type": "additional_tools", "tools": [GROUP]}, {"role": "user", "content": "Hi"}]
    fields = {"tools": [READ], "tool_choice": choice, "parallel_tool_calls": False}
    assert ok(post(gateway, RESPONSES, input=added, **fields))["tool_choice"] == choice
    assert (engine.requests[-1].tool_choice, len(engine.requests[-1].tools)) == (expected, offered)


def test_structured_output(ask):
    class City(pydantic.BaseModel):
        name: str

    response, request = ask(['{"name": ', '"Paris"}'], text_format=City)
    assert response.output_parsed == City(name="Paris")
    assert request.response_format.schema["required"] == ["name"]


def test_a_conversation_continues_by_id_by_reference_or_by_replay(ask):
    first, _ = ask(FULL[:-1], tools=[READ], instructions="Only for this turn.")
    result = {"type": "function_call_output", "call_id": "a", "output": "Text."}
    hello = {"role": "user", "content": "Hello."}
    replayed = [item.model_dump(exclude_none=True, warnings=False) for item in first.output]
    referred = [{"type": "item_reference", "id": item.id} for item in first.output]
    own = Reasoning("Let me see."), Text("Reading."), ToolUse("a", "read", CALLS[0].arguments)
    for fields in (
        {"previous_response_id": first.id, "input": [result]},
        {"input": [hello, *referred, result]},
        {"input": [hello, *replayed, result]},
    ):
        assert ask(["Done."], **fields)[1].messages == (
            Message("user", (Text("Hello."),)),
            Message("assistant", own),
            Message("tool", (ToolResult("a", (Text("Text."),)),)),
        )


def test_stored_responses_are_private_to_a_key_and_bounded():
    server = {"api_keys": ["one", "two"], "admin_keys": ["root"], "allow_anonymous": True}
    config = {"server": server, "limits": {"stored_responses": "8KiB"}}
    with scripted(["Hi"], config=config) as (gateway, engine):

        def respond(key, **fields):
            return post(gateway, RESPONSES, bearer(key), **fields)

        first, unkept = ok(respond("one")), ok(respond("one", store=False))
        again = {"previous_response_id": first["id"]}
        for key in ("one", "two", "root", "anonymous"):
            ok(respond(key, input=[{"id": first["output"][0]["id"]}]))
            assert (engine.requests[-1].messages[0].parts == (Text("Hi"),)) == (key == "one")
            assert ("not stored" in respond(key, **again).text) == (key != "one")
        error_of(respond("one", previous_response_id=unkept["id"]), 400, "invalid_request")
        for _ in range(3):
            ok(respond("one", input="a" * 3000))
        assert "limits.stored_responses" in error_of(
            respond("one", **again), 400, "invalid_request"
        )


def test_a_reply_that_is_cut_off_is_incomplete(served):
    gateway, engine, _ = served
    engine.script = ["a", "b", "c"]
    *_, last = streamed(gateway, RESPONSES, max_output_tokens=2)
    assert last["type"] == "response.incomplete"
    for response in (last["response"], ok(post(gateway, RESPONSES, max_output_tokens=2))):
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        assert response["status"] == response["output"][0]["status"] == "incomplete"


def test_a_failure_mid_reply_ends_the_stream_as_failed():
    with scripted(["Some", EngineFailed("It died.")]) as (gateway, _):
        with openai_client(gateway) as client:
            with client.responses.stream(model="m", input="Hello.") as stream:
                *_, last = stream
            with pytest.raises(openai.InternalServerError, match="It died"):
                client.responses.create(model="m", input="Hello.")
        assert (last.type, last.response.error.code) == ("response.failed", "engine_failed")
        again = post(gateway, RESPONSES, previous_response_id=last.response.id)
        assert "not stored" in error_of(again, 400, "invalid_request")


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"input": []}, "`input` is empty"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "`file_data`"),
        ({"background": True}, "`background`"),
        ({"tools": [{"type": "function"}]}, "no `name`"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "requires"),
        ({"text": {"format": {"type": "json_schema"}}}, "no `schema`"),
    ],
)
def test_bad_requests(served, fields, says):
    assert says in error_of(post(served[0], RESPONSES, **fields), 400, "invalid_request")

"""Every reply and event, under the official clients' models and those of Open Responses."""

import anthropic
import openai
import pytest
from openresponses_types import types as open_responses
from pydantic import TypeAdapter

from infermux.sdk import Finish, ReasoningDelta, ToolCall, Usage
from tests.api.support import CHAT, MESSAGES, PATH, RESPONSES, function, ok, post, streamed
from tests.support import scripted

SCRIPTS = {
    "text": ["Hello", " there."],
    "everything": [ReasoningDelta("Hm."), "So.", ToolCall("a", "read", '{"path": "a"}')],
    "cut off": [ReasoningDelta("Hm."), Finish("length", Usage(3, 1))],
}
RESPONSES_TOOL = {"type": "function", "name": "read", "parameters": PATH}
FIELDS = {
    CHAT: {"tools": [function("read")]},
    RESPONSES: {"tools": [RESPONSES_TOOL]},
    MESSAGES: {
        "tools": [{"name": "read", "input_schema": PATH}],
        "thinking": {"type": "adaptive"},
    },
}
MODELS = {
    CHAT: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    RESPONSES: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}
EVENTS = {
    next(iter(model.model_fields["type"].annotation)).value: model
    for name, model in vars(open_responses).items()
    if name.endswith("StreamingEvent")
}


def as_specified(event):
    """Where the specification and OpenAI's client contradict each other, we follow the client."""
    if "response" in event:
        event["response"]["text"]["format"]["schema"] = None
    return event | {"type": event["type"].replace("reasoning_text.", "reasoning.")}


@pytest.mark.parametrize("path", MODELS)
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_the_official_models(path, script):
    whole, event = map(TypeAdapter, MODELS[path])
    with scripted(script) as (gateway, _):
        whole.validate_python(ok(post(gateway, path, **FIELDS[path])))
        events = streamed(gateway, path, **FIELDS[path])
    assert len([event.validate_python(one) for one in events if one.get("type") != "ping"]) > 1


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tools": [RESPONSES_TOOL], "tool_choice": {"type": "function", "name": "read"}},
        {"reasoning": {"effort": "low", "summary": "auto"}, "metadata": {"a": "b"}},
        {"text": {"format": {"type": "json_schema", "name": "n", "schema": PATH}}},
    ],
)
def test_open_responses(script, fields):
    with scripted(script) as (gateway, _):
        whole = ok(post(gateway, RESPONSES, **fields))
        events = streamed(gateway, RESPONSES, **fields)
        compacted = gateway.http.post(f"{RESPONSES}/compact", json={"input": "Hello."})
    events = map(as_specified, [*events, events[-1] | {"response": whole}])
    assert len([EVENTS[event["type"]].model_validate(event) for event in events]) > 3
    if "So." in script:
        open_responses.CompactResource.model_validate(ok(compacted))

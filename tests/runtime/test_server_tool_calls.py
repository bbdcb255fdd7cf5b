"""Tool calls on a server that renders its own template, and misses or ignores some of them."""

import contextlib
import json

import pytest

from infermux.sdk import Text, ToolCall, ToolResult, ToolUse
from infermux.testing.scripted import ScriptedModel
from tests.api.support import function, post
from tests.prompting.support import QWEN3, conversation, templates
from tests.support import error_of, scripted

pytestmark = pytest.mark.downloads

# As SmolLM3's does, it lists the tools and says how to call one, and shows only each turn's text.
LISTS_TOOLS = (
    '{{ tools | tojson if tools }} Write <tool_call>{"name": NAME, "arguments": {}}</tool_call>'
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
)
TOOLS = [function("read"), function("write")]
ARGUMENTS = {"path": "a.txt"}
BARE_CALL = json.dumps({"name": "read", "arguments": ARGUMENTS})
TAGGED_CALL = f"<tool_call>\n{BARE_CALL}\n</tool_call>"


@pytest.fixture
def server(monkeypatch):
    """A gateway whose engine is a server with this template, and plays a script."""

    @contextlib.contextmanager
    def start(name, script):
        monkeypatch.setattr(ScriptedModel, "leaves_markup", True)
        monkeypatch.setattr(ScriptedModel, "chat_template", templates().get(name, name))
        with scripted(script) as running:
            yield running

    return start


def outcome(gateway, **fields):
    response = post(gateway, model="m", **{"tools": TOOLS} | fields)
    assert response.status_code == 200, response.text
    message = response.json()["choices"][0]["message"]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["content"] or "", [(c["name"], json.loads(c["arguments"])) for c in calls]


def unless_held_to_a_schema(free):
    return lambda request: [BARE_CALL] if request.response_format else free


@pytest.mark.parametrize("name", templates())
def test_with_every_template_a_call_in_the_text_is_read_and_prose_is_left_alone(server, name):
    written = conversation(name).syntax(template=templates()[name]).write("read", ARGUMENTS)
    with server(name, [written]) as (gateway, engine):
        assert outcome(gateway) == ("", [("read", ARGUMENTS)])
        engine.script = ["It is ", "in a.txt."]
        assert outcome(gateway) == outcome(gateway, tools=[]) == ("It is in a.txt.", [])


def test_a_template_that_lists_tools_and_writes_no_calls_gets_them_as_text(server):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "read", "arguments": '{"path": "a.txt"}'},
    }
    messages = [
        {"role": "user", "content": "Read it."},
        {"role": "assistant", "tool_calls": [call]},
    ]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "Hello."})
    with server(LISTS_TOOLS, ["Done."]) as (gateway, engine):
        outcome(gateway, messages=messages)
    (sent,) = engine.requests
    assert [tool.name for tool in sent.tools] == ["read", "write"]
    assert sent.messages[1].parts == (Text(TAGGED_CALL),)
    (result,) = sent.messages[2].parts
    assert (sent.messages[2].role, result.parts) == ("tool", (Text("Hello."),))
    with server(QWEN3, ["Done."]) as (gateway, engine):
        outcome(gateway, messages=messages)
    assert [type(m.parts[-1]) for m in engine.requests[0].messages] == [Text, ToolUse, ToolResult]


@pytest.mark.parametrize(
    ("name", "free", "requests", "text"),
    [
        (LISTS_TOOLS, ["No."], 1, ""),
        (QWEN3, ["No."], 2, ""),
        (QWEN3, ["word "] * 1000, 2, ""),
        (QWEN3, ["Looking.", ToolCall("1", "read", json.dumps(ARGUMENTS))], 1, "Looking."),
    ],
    ids=["no calls", "an answer", "a long answer", "a preamble"],
)
def test_a_required_call_is_enforced(server, name, free, requests, text):
    with server(name, unless_held_to_a_schema(free)) as (gateway, engine):
        assert outcome(gateway, tool_choice="required") == (text, [("read", ARGUMENTS)])
    assert len(engine.requests) == requests


def test_a_required_call_that_an_unknown_server_ignores_is_an_error(server):
    with server(None, ["No."]) as (gateway, _):
        response = post(gateway, model="m", tools=TOOLS, tool_choice="required")
    assert "does not enforce `tool_choice`" in error_of(response, 400, "invalid_request")


def test_a_call_that_breaks_a_strict_schema_is_written_again(server):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    wrong = TAGGED_CALL.replace('"a.txt"', "7")
    with server(LISTS_TOOLS, unless_held_to_a_schema([wrong])) as (gateway, engine):
        assert outcome(gateway, tools=strict) == ("", [("read", ARGUMENTS)])
        engine.script = [TAGGED_CALL]
        assert outcome(gateway, tools=strict) == ("", [("read", ARGUMENTS)])
    assert len(engine.requests) == 3

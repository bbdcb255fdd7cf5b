"""A token-level engine's reply, held to its tools and its format, and a server's, recovered."""

import json

import pytest

from infermux.prompting.grammar import matches_schema
from infermux.sdk import Finish
from infermux.testing import run_gateway
from tests.api.support import (
    HELLO,
    MESSAGES,
    PATH,
    RESPONSES,
    function,
    gemma_call,
    ok,
    post,
    raw_gateway,
)
from tests.prompting.support import GPT_OSS, NEMO, QWEN3
from tests.support import error_of, scripted

TOOLS = [function("read"), function("write")]
FORCED = '{"path": "forced"}'
THOUGHT = "<|channel>thought\nHm.\n<channel|>"
WRONG = "<|tool_call>call:read{line:3}<tool_call|>"
DATED = {"$schema": "http://json-schema.org/draft-07/schema#"}
FORMAT = {"type": "json_schema", "json_schema": {"name": "file", "schema": PATH}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def writing(free):
    """A model that writes `free` when it may, and obeys a schema when it must."""

    def write(job):
        if job.schema is None:
            return free
        return json.dumps(job.schema["enum"][-1]) if "enum" in job.schema else FORCED

    return write


def outcome(response):
    (choice,) = ok(response)["choices"]
    message = choice["message"]
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [(f["name"], json.loads(f["arguments"]).get("path")) for f in functions]
    return message["content"] or "", calls, choice["finish_reason"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with raw_gateway(tmp_path_factory.mktemp("raw")) as pair:
        yield pair


@pytest.fixture
def ask(served):
    """Gives the response when the model writes `free`, and what led into each later job."""
    gateway, engine = served

    def ask(free, *path, **fields):
        engine.write, engine.jobs = writing(free), []
        response = post(gateway, *path, **fields)
        return response, [job.text.removeprefix(engine.jobs[0].text) for job in engine.jobs[1:]]

    return ask


@pytest.mark.parametrize(
    ("free", "choice", "calls", "leads"),
    [
        (gemma_call("read"), "required", [("read", "a.txt")], []),
        ("No.", "required", [("write", "forced")], ["", "write"]),
        ("", "required", [("write", "forced")], ["", "write"]),
        (gemma_call("erase"), "required", [("write", "forced")], ["", "write"]),
        (WRONG, "required", [("read", "forced")], ["read"]),
        (gemma_call("read") + "Done!", "required", [("read", "a.txt")], []),
        ("No.", named("read"), [("read", "forced")], ["read"]),
        (gemma_call("write"), named("read"), [("read", "forced")], ["read"]),
        (gemma_call("read") + gemma_call("write"), named("read"), [("read", "a.txt")], []),
    ],
)
@pytest.mark.downloads
def test_a_demanded_call_is_made(ask, free, choice, calls, leads):
    response, found = ask(free, tools=TOOLS, tool_choice=choice)
    assert outcome(response) == ("", calls, "tool_calls")
    assert found == [f"<|tool_call>call:{lead}" for lead in leads]


@pytest.mark.downloads
def test_thinking_is_kept_ahead_of_a_forced_call(ask):
    fields = {"tools": TOOLS, "tool_choice": named("read"), "reasoning_effort": "high"}
    response, (lead,) = ask(THOUGHT + "No.", **fields)
    assert outcome(response) == ("", [("read", "forced")], "tool_calls")
    assert response.json()["choices"][0]["message"]["reasoning_content"] == "Hm."
    assert lead == THOUGHT + "<|tool_call>call:read"


@pytest.mark.downloads
def test_only_a_strict_tools_call_is_written_again(ask):
    free = "Reading." + gemma_call("write") + WRONG
    response, leads = ask(free, tools=TOOLS)
    assert (outcome(response)[1], leads) == ([("write", "a.txt"), ("read", None)], [])
    response, leads = ask(free, tools=[function("read", strict=True), TOOLS[1]])
    assert outcome(response) == ("Reading.", [("write", "a.txt"), ("read", "forced")], "tool_calls")
    assert leads == ["Reading." + gemma_call("write") + "<|tool_call>call:read"]


@pytest.mark.parametrize(
    ("schema", "text", "sure", "perhaps"),
    [
        (PATH, FORCED, True, True),
        (PATH, "{}", False, False),
        ({"properties": {"path": False}}, FORCED, False, False),
        ({"properties": {"path": {"pattern": "x"}}}, FORCED, False, True),
        ({"properties": {"path": {"type": "word"}}}, FORCED, False, True),
        ({"$ref": "#"}, FORCED, False, True),
        ({"properties": {"path": DATED | {"pattern": "x"}}}, FORCED, False, True),
        (DATED | PATH, FORCED, True, True),
        (
            {"patternProperties": {"(a+)+$": {}}, "additionalProperties": False},
            json.dumps({"a" * 99 + "!": 1}),
            False,
            True,
        ),
        (
            {"$ref": "#/0", "60": {}}
            | {str(n): {"allOf": [{"$ref": f"#/{n + 1}"}] * 2} for n in range(60)},
            FORCED,
            False,
            True,
        ),
    ],
    ids=range(10),
)
def test_a_schema_that_cannot_be_judged_quickly_is_not_trusted(schema, text, sure, perhaps):
    assert [matches_schema(schema, text, or_unsure=unsure) for unsure in (False, True)] == [
        sure,
        perhaps,
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.downloads
def test_a_schema_that_cannot_be_enforced_is_a_400(ask, stream):
    broken = {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}
    response, _ = ask("", tools=[function("read", broken, strict=True)], stream=stream)
    assert "the tool 'read'" in error_of(response, 400, "invalid_request")
    wanted = {"type": "json_schema", "json_schema": {"schema": broken}}
    response, _ = ask("", response_format=wanted, enable_thinking=True, stream=stream)
    assert "cannot be enforced" in error_of(response, 400, "invalid_request")


@pytest.mark.downloads
def test_a_format_applies_after_the_thought(ask):
    response, leads = ask(THOUGHT + "Sure!", response_format=FORMAT, enable_thinking="true")
    assert (outcome(response), leads) == ((FORCED, [], "stop"), [THOUGHT])
    assert response.json()["choices"][0]["message"]["reasoning_content"] == "Hm."
    response, leads = ask("Sure!", response_format=FORMAT)
    assert (outcome(response), leads) == ((FORCED, [], "stop"), [])


@pytest.mark.downloads
def test_a_format_leaves_room_for_a_call(ask):
    fields = {"response_format": FORMAT, "tools": TOOLS}
    assert outcome(ask(gemma_call("read"), **fields)[0]) == ("", [("read", "a.txt")], "tool_calls")
    assert outcome(ask("Sure!", **fields)[0]) == (FORCED, [], "stop")


@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
@pytest.mark.downloads
def test_parallel_calls(ask, parallel, count):
    free = gemma_call("read") + gemma_call("write") + "<|tool_response>made up"
    response, _ = ask(free, tools=TOOLS, parallel_tool_calls=parallel)
    assert outcome(response) == ("", [("read", "a.txt"), ("write", "a.txt")][:count], "tool_calls")


@pytest.mark.parametrize("choice", ["auto", "required", named("read")])
@pytest.mark.downloads
def test_a_call_that_is_cut_off_is_no_call(ask, choice):
    for cap in (1, 9, 15):
        response, _ = ask(gemma_call("read"), tools=TOOLS, tool_choice=choice, max_tokens=cap)
        assert outcome(response) == ("", [], "length")
        assert response.json()["usage"]["completion_tokens"] <= cap


@pytest.mark.downloads
def test_a_thought_that_is_cut_off_forces_nothing(ask):
    fields = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 20}
    response, leads = ask(THOUGHT, **fields, enable_thinking=True)
    assert (outcome(response), leads) == (("", [], "length"), [])


@pytest.mark.downloads
def test_tool_choice_none_and_stop_strings(ask):
    assert outcome(ask(gemma_call("read"), tools=TOOLS, tool_choice="none")[0])[1:] == ([], "stop")
    free = "<|channel>thought\nEND\n<channel|>Gé" + gemma_call("read", "END")
    response, _ = ask(free, tools=TOOLS, stop="END", enable_thinking=True)
    assert outcome(response) == ("Gé", [("read", "END")], "tool_calls")
    assert outcome(ask("Gé END no", tools=TOOLS, stop="END")[0]) == ("Gé ", [], "stop")


@pytest.mark.downloads
def test_text_after_a_call_ends_the_reply(ask):
    free = f"{gemma_call('read')}<tool_call|>,\n{gemma_call('write')}"
    free += f"It says hello. {gemma_call('read', 'b')}"
    response, leads = ask(free, tools=TOOLS)
    assert outcome(response) == ("", [("read", "a.txt"), ("write", "a.txt")], "tool_calls")
    assert not leads


@pytest.mark.downloads
def test_a_broken_call_is_written_again_under_its_schema(ask):
    response, leads = ask('So.<|tool_call>call:write{path:"""a"""}<tool_call|>', tools=TOOLS)
    assert outcome(response) == ("So.", [("write", "forced")], "tool_calls")
    assert leads == ["So.<|tool_call>call:write"]
    for prose in (
        "Begin with <|tool_call> to read or write.",
        '<|tool_call>call:erase{why:"write",path:"""a"""}',
        "Gemma writes <|tool_call>call:write{...} for that.",
        "So:\n```\n<|tool_call>call:write{path:...,}\n```\nSee?",
    ):
        assert outcome(ask(prose, tools=TOOLS)[0]) == (prose, [], "stop")


@pytest.mark.downloads
def test_a_broken_call_without_its_opening_tag_is_written_again(tmp_path):
    free = '<think>{"name": "write", "arguments": {"path": ["a"}}}\n</tool_call>'
    with raw_gateway(tmp_path, writing(free), QWEN3) as (gateway, engine):
        assert outcome(post(gateway, tools=TOOLS)) == ("", [("write", "forced")], "tool_calls")
    _, forced = engine.jobs
    assert forced.text.endswith(
        f'{free}\n</think>\n\n<tool_call>\n{{"name": "write", "arguments": '
    )


@pytest.mark.downloads
def test_a_model_that_ends_its_turn_in_a_thought_is_made_to_answer(served):
    gateway, engine = served
    engine.write = lambda job: (
        "Five." if "Hm.\n<channel|>" in job.text else "<|channel>thought\nHm."
    )
    message = ok(post(gateway, enable_thinking=True))["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Five.")


@pytest.mark.downloads
def test_forcing_in_the_other_dialects(ask):
    tools = [{"name": "read", "input_schema": PATH}]
    (block,) = ok(ask("No.", MESSAGES, tools=tools, tool_choice={"type": "any"})[0])["content"]
    assert (block["name"], block["input"]) == ("read", {"path": "forced"})
    free = '<|tool_call>call:patch{input:<|"|>a\n"b"\n<|"|>}<tool_call|>'
    response, leads = ask(free, RESPONSES, tools=[{"type": "custom", "name": "patch"}])
    assert (ok(response)["output"][0]["input"], leads) == ('a\n"b"\n', [])


@pytest.mark.parametrize(
    ("template", "free", "lead"),
    [
        (QWEN3, "<think>\nHm.\n</think>\n\nNo.", '</think>\n\n<tool_call>\n{"name": "read", '),
        (GPT_OSS, "<|channel|>final<|message|>No.", "to=functions.read"),
        (NEMO, "No.", '[TOOL_CALLS][{"name": "read", '),
        ("google-gemma-2-2b-it", "No.", '<tool_call>\n{"name": "read", '),
    ],
)
@pytest.mark.downloads
def test_forcing_in_other_families(tmp_path, template, free, lead):
    with raw_gateway(tmp_path, writing(free), template) as (gateway, engine):
        response = post(gateway, tools=TOOLS, tool_choice=named("read"))
        assert outcome(response) == ("", [("read", "forced")], "tool_calls")
        assert lead in engine.jobs[1].text.removeprefix(engine.jobs[0].text)
        assert outcome(post(gateway, response_format=FORMAT)) == (FORCED, [], "stop")


@pytest.mark.downloads
def test_a_window_with_no_room_to_begin_the_answer(tmp_path):
    with raw_gateway(tmp_path, writing(""), GPT_OSS, context=1024) as (gateway, _):
        used = ok(post(gateway))["usage"]["prompt_tokens"]
        filling = [{"role": "user", "content": HELLO[0]["content"] + "a" * (1022 - used)}]
        response = post(gateway, messages=filling, response_format=FORMAT)
    assert outcome(response) == ("", [], "length")


@pytest.fixture(scope="module")
def recovering():
    with scripted() as (back, engine):
        remote = {"engine": "remote", "source": f"{back.url}/v1", "options": {"model": "m"}}
        with run_gateway(
            {"models": {"m": remote | {"parser": "gemma4"}, "as-is": remote}}
        ) as front:
            yield front, engine


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("So.", [("read", "a.txt"), ("write", "a.txt")], "tool_calls")),
        ({"parallel_tool_calls": False}, ("So.", [("read", "a.txt")], "tool_calls")),
        ({"max_tokens": 60}, ("So.", [], "length")),
        ({"tool_choice": "none"}, ("So." + gemma_call("read") + gemma_call("write"), [], "stop")),
    ],
)
def test_markup_that_a_server_left_in_its_text_is_recovered(recovering, fields, expected):
    front, engine = recovering
    engine.script = list(THOUGHT + "So." + gemma_call("read") + gemma_call("write"))
    response = post(front, model="m", tools=TOOLS, **fields)
    assert outcome(response) == expected
    assert response.json()["choices"][0]["message"]["reasoning_content"] == "Hm."


def test_only_chat_on_a_variant_with_a_parser_is_recovered(recovering):
    front, engine = recovering
    engine.script = [free := THOUGHT + gemma_call("read"), Finish("stop")]
    assert outcome(post(front, model="as-is", tools=TOOLS)) == (free, [], "stop")
    assert ok(post(front, "/v1/completions", model="m"))["choices"][0]["text"] == free

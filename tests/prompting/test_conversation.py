"""How a conversation is adapted to each limitation that a template may have."""

import copy
from datetime import datetime, timedelta

import pytest

from infermux.core.request import Tool
from infermux.prompting.conversation import Conversation
from infermux.prompting.conversation.dates import ConversationDates
from infermux.prompting.conversation.history import result_as_text
from infermux.prompting.parsing import OutputParser
from tests.prompting.support import (
    GEMMA,
    GPT_OSS,
    MINISTRAL,
    NEMO,
    QWEN3,
    READ,
    SYNTAXES,
    calling,
    calls_in,
    conversation,
    parsed,
    render,
    result,
    say,
)

pytestmark = pytest.mark.downloads

HI = say("user", "Hi")
CALL = ("id", "read", {"path": "a.txt"})
PLAIN = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def exchange(**fields):
    return [HI, calling(CALL, **fields), result("id", "Contents.")]


def test_a_template_without_tools_gets_the_generic_prompt():
    plain = Conversation(PLAIN)
    assert (plain.syntax.name, plain.native_tools) == ("hermes", False)
    assert {"<tool_call>", "</tool_call>", "<tool_response>"} <= plain.markers
    assert render(plain, [HI], ()) == "<|user|>Hi<|end|><|assistant|>"
    prompt = render(plain, [say("system", "Be brief."), *exchange(content="Looking.")])
    assert prompt.startswith("<|system|>Be brief.\n\n# Tools\n")
    assert '{"name": "read", "description": "Reads a file.", "parameters": {' in prompt
    assert prompt.endswith(
        '<|assistant|>Looking.\n<tool_call>\n{"name": "read", "arguments": {"path": "a.txt"}}\n'
        f"</tool_call><|end|><|user|>{result_as_text('Contents.', 'read')}<|end|><|assistant|>"
    )


@pytest.mark.parametrize("family", SYNTAXES)
def test_the_generic_prompt_teaches_the_family_that_will_parse_the_reply(family):
    plain = Conversation(PLAIN, family)
    assert plain.syntax.name == family
    example = render(plain, [HI]).split("like this:\n")[1].split("\n\nThen stop")[0]
    tools = [Tool("tool_name")]
    assert parsed(family, example, tools=tools) == [("tool_name", {"parameter": "value"})]


def test_deepseek_v3_1_shows_calls_but_declares_no_tools():
    template = "deepseek-ai-DeepSeek-V3.1"
    assert (conversation(template).syntax.name, conversation(template).native_tools) == (
        "deepseek",
        False,
    )
    prompt = render(template, exchange())
    assert "Reads a file." in prompt
    assert result_as_text("Contents.", "read") not in prompt


def test_content_as_parts():
    source = PLAIN.replace("{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}")
    assert render(Conversation(source), [HI], ()) == "<|user|>Hi<|end|><|assistant|>"


def test_arguments_as_text_and_null_content():
    source = (
        "{{ tools }}{% for m in messages %}<|{{ m.role }}|>{% if m.content is none %}"
        '{% for c in m.tool_calls %}<tool_call>{"name": "{{ c.function.name }}", "arguments": '
        "{{ c.function.arguments }}}</tool_call>{% endfor %}{% else %}{{ m.content }}{% endif %}"
        "{% endfor %}"
    )
    prompt = render(Conversation(source), exchange(content="Looking."))
    assert 'Looking.<tool_call>{"name": "read", "arguments": {"path": "a.txt"}}' in prompt
    assert prompt.endswith("<|tool|>Contents.")


def test_a_schema_that_trips_the_template_is_simplified():
    source = (
        '<tool_call>{"name": {{ tools | tojson }}{% for t in tools %}'
        "{% if '$ref' in t | tojson %}{{ raise_exception('no') }}{% endif %}{% endfor %}"
    )
    schema = {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"type": "integer"}}}
    prompt = render(Conversation(source + PLAIN), [HI], [Tool("t", "", schema)])
    assert '"a": {"type": "integer"' in prompt


def test_references_that_multiply_are_bounded():
    schema = {"type": "object", "properties": {f"k{n}": {"$ref": "#"} for n in range(30)}}
    assert len(render(GEMMA, [HI], [Tool("t", "", schema)])) < 500_000


def test_gemma_declares_parameters_named_like_keywords():
    names = ["description", "nullable", "properties", "required", "type"]
    inner = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    schema = inner | {"properties": inner["properties"] | {"z": {"type": "array", "items": inner}}}
    prompt = render(GEMMA, [HI], [Tool("t", "", schema | {"required": ["type"]})])
    for name in names:
        assert prompt.count(f'{name}:{{type:<|"|>STRING<|"|>}}') == 2
    assert 'required:[<|"|>type<|"|>]' in prompt


def test_gemma_gets_its_own_reply_back_and_goes_on_after_the_result():
    reply = (
        "<|channel>thought\nHm.\n<channel|>Looking."
        '<|tool_call>call:read{path:<|"|>a.txt<|"|>}<tool_call|><|tool_response>'
    )
    first = render(GEMMA, [HI], thinking=True)
    assert calls_in(parsed("gemma4", reply, prompt=first)) == [CALL[1:]]
    second = render(GEMMA, exchange(content="Looking.", reasoning_content="Hm."), thinking=True)
    assert second.startswith(first + reply)
    assert second.endswith("<tool_response|>")


def test_gpt_oss_takes_text_and_reasoning_with_a_call():
    prompt = render(GPT_OSS, exchange(content="Looking.", reasoning_content="Hm."))
    assert (
        "analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Looking."
        "<|end|><|start|>assistant to=functions.read<|channel|>"
    ) in prompt


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("template", [GEMMA, GPT_OSS, QWEN3, MINISTRAL, "deepseek-ai-DeepSeek-V4"])
def test_reasoning_reaches_the_template_under_its_own_name(template, key):
    assert render(template, exchange(**{key: "Ponder."}), thinking=True).count("Ponder.") == 1


@pytest.mark.parametrize("template", [NEMO, "moonshotai-Kimi-K2"])
def test_a_client_that_rewrites_ids_gets_the_same_prompt(template):
    def history(key):
        return [HI, *[calling((key, *CALL[1:])), result(key, "Contents.")] * 2]

    assert render(template, history("a")) == render(template, history("call_" + "b" * 60))


def test_kimi_results_name_their_calls():
    messages = exchange() + exchange()[1:]
    assert render("moonshotai-Kimi-K2", messages).count("functions.read:0") == 4
    assert render("Kimi-K2-Thinking", messages).count("functions.read:1") == 2


def test_a_late_system_message_keeps_its_role_where_it_can():
    messages = [HI, say("assistant", "Yes?"), say("system", "Late.")]
    assert "<|im_start|>system\nLate." in render(QWEN3, messages)
    assert "<|im_start|>user\nLate." in render("Qwen3.5-4B", messages)


def test_the_callers_values_are_left_alone():
    messages, tool = exchange(content="Looking."), copy.deepcopy(READ)
    render(GEMMA, messages, [tool])
    assert (messages, tool) == (exchange(content="Looking."), READ)


@pytest.mark.parametrize(
    "template", ["Qwen3.5-4B", "GLM-4.7-Flash", "deepseek-ai-DeepSeek-V3.1", "Kimi-K3"]
)
def test_thinking_is_switched_by_any_means(template):
    def thinks(**options):
        prompt = render(template, [HI], **options)
        return OutputParser(conversation(template).syntax.name, [READ], prompt).thinking

    assert thinks(thinking=True)
    assert thinks(effort="medium")
    assert thinks(thinking=False, enable_thinking="true")
    assert not thinks(thinking=False)
    assert not thinks(effort="none")
    assert not thinks(thinking=True, enable_thinking="false")


@pytest.mark.parametrize(
    ("options", "level"),
    [
        ({}, "medium"),
        ({"thinking": True}, "medium"),
        ({"thinking": False}, "low"),
        ({"effort": "minimal"}, "low"),
        ({"effort": "xhigh"}, "high"),
        ({"effort": "unheard of"}, "medium"),
        ({"effort": "low", "reasoning_effort": "high"}, "high"),
    ],
)
def test_gpt_oss_gets_an_effort_that_it_knows(options, level):
    assert f"Reasoning: {level}\n" in render(GPT_OSS, [HI], **options)


def test_the_template_sees_a_date_without_a_time():
    assert render(Conversation("{{ strftime_now('%H:%M:%S') }}" + PLAIN), [HI]).startswith(
        "00:00:00"
    )


def test_a_conversation_keeps_its_date_over_midnight():
    now = datetime(2030, 1, 1, 23, 59)
    clock = ConversationDates(lambda: now)
    assert clock.day_of([HI]).day == 1
    now += timedelta(minutes=2)
    assert clock.day_of(exchange()).day == 1
    assert clock.day_of([say("user", "Another")]).day == 2
    now += timedelta(hours=5)
    assert clock.day_of([HI]).day == 2

"""Every template with tools is served in its own syntax, written or learnt."""

import re

import pytest

from infermux.core.request import Tool
from infermux.prompting.conversation import Conversation
from infermux.prompting.conversation.renderer import call_start
from infermux.prompting.parsing import OutputParser
from tests.prompting.support import (
    READ,
    SYNTAXES,
    calling,
    calls_in,
    conversation,
    fold,
    parsed,
    render,
    result,
    say,
    templates,
)
from tests.prompting.test_round_trip import BAR, exactly

pytestmark = pytest.mark.downloads

# These templates mark a call with ordinary text alone. See docs/reference/tools.md.
GENERIC = re.compile(r"command-r-plus|firefunction|functionary-medium-v3\.2")
WITH_TOOLS = [
    name
    for name, source in templates().items()
    if re.search(r"\btools\b", source) and not GENERIC.search(name)
]
USER, CALL = say("user", "The question."), ("read", {"path": "a"})
ARGUMENTS = {
    "text": ' It\'s "日本" & <b>,\n\tC:\\new 🙂 ',
    "zip": "007",
    "count": 7,
    "flag": False,
    "rows": [{"n": 1.5, "word": "two"}, {"n": -2, "word": "3"}],
}
ROW = {"type": "object", "properties": {"n": {"type": "number"}, "word": {"type": "string"}}}
KINDS = {"text": "string", "zip": "string", "count": "integer", "flag": "boolean"}
PROPERTIES = {key: {"type": kind} for key, kind in KINDS.items()}
PROPERTIES["rows"] = {"type": "array", "items": ROW}
TOOLS = [Tool("fill_in", "Fills in.", {"type": "object", "properties": PROPERTIES}), READ]


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_calls_written_by_the_template_are_read_back_exactly(template):
    talk = conversation(template)
    # LFM2.5-VL writes a string as it is, quotes and backslashes included.
    arguments = ARGUMENTS | ({"text": "日本 & <b>"} if template == "LFM2.5-VL" else {})
    assert talk.native_tools or talk.syntax.name != "hermes"
    for name, written in (("fill_in", arguments), ("fill_in", {})):
        messages = [USER, calling(("id", name, written)), result("id", "The result.")]
        text = render(template, messages, TOOLS, thinking=False)
        text = text[text.index(USER["content"]) : text.index("The result.")]
        named = text.index(name)
        start = call_start(text[:named], talk.syntax())
        reply = text[start if start >= 0 else text.rindex("{", 0, named) :]
        found = parsed(talk.syntax, reply, tools=TOOLS)
        assert exactly(found[:1]) == exactly([(name, written)])


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("ByteDance-Seed-OSS", "<seed:think>Hm.</seed:think>Yes.<seed:eos>"),
        ("Cohere2MoE", "Hm.<|END_THINKING|><|START_TEXT|>Yes.<|END_TEXT|>"),
        ("IFM-K2-Horizon", "Hm.</ifm|think>Yes."),
        ("upstage-Solar-Open-100B", "<|think|>Hm.<|end|><|begin|>assistant<|content|>Yes.<|end|>"),
        ("Apriel-1.6-15b-Thinker-fixed", "Hm.\n[BEGIN FINAL RESPONSE]\nYes.<|end|>"),
        ("MiniMax-M3", "<mm:think>Hm.</mm:think>Yes."),
        ("muse-spark", " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes."),
        (
            "thinkingmachines-Inkling",
            "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Yes.",
        ),
    ],
)
@pytest.mark.parametrize("tools", [(), (READ,)])
def test_thoughts_and_answers(template, reply, tools):
    prompt = render(template, [USER], tools)
    found = parsed(conversation(template).syntax, reply, tools=tools, prompt=prompt)
    assert found == [{"reasoning": "Hm."}, {"text": "Yes."}]


def test_a_syntax_that_nobody_has_seen():
    talk = Conversation(
        "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls %}<|do|>{{ c.function.name }}("
        "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v | tojson }},{% endfor %}"
        ")<|done|>{% endfor %}<|over|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )
    assert (talk.syntax.name, talk.native_tools) == ("learnt", True)
    assert parsed(talk.syntax, 'So.<|do|>read(path="a")<|done|><|over|>') == [{"text": "So."}, CALL]
    opening = OutputParser(talk.syntax, [READ]).opening("read", "")
    assert parsed(talk.syntax, opening + '{"path": "a"}') == [CALL]


def test_results_keep_their_role_where_the_template_writes_no_calls():
    messages = [USER, calling(("a", *CALL), ("b", *CALL)), result("a", "1"), result("b", "2")]
    prompt = render("LFM2-8B-A1B", messages)
    assert '<|tool_call_start|>[read(path="a"), read(path="a")]<|tool_call_end|>' in prompt
    assert "<|im_start|>tool\n<|tool_response_start|>2<|tool_response_end|>" in prompt


def test_deepseek_v4_1_puts_a_space_before_each_tag():
    reply = (
        '<@ calls>\n<@ invoke name="read">\n'
        '<@ parameter name="path" string="true">a</@ parameter>\n'
        "</@ invoke>\n</@ calls>"
    ).replace("@", f"{BAR}DSML{BAR}")
    assert parsed("deepseek", reply) == [CALL]
    assert reply.startswith(OutputParser("deepseek", [READ], "", reply).opening("read", "").strip())


JSON = '{"name": "read", "arguments": {"path": "a"}}'


@pytest.mark.parametrize("family", sorted({*SYNTAXES} - {"gpt-oss", "muse", "inkling"}))
def test_a_reply_that_is_all_a_call_in_json(family):
    for reply in (JSON, f"[{JSON}]", f"```json\n{JSON}\n```\n", f"```\n{JSON}"):
        assert parsed(family, reply) == [CALL]
    for text in (f"{JSON} is how.", JSON.replace("read", "other"), "```python\n{}\n```", "[1]"):
        assert parsed(family, text) == [{"text": text}]


def test_a_namespace_before_a_name():
    reply = f"<tool_call>{JSON.replace('read', 'functions.read')}</tool_call>"
    assert parsed("hermes", reply) == [CALL]
    exact = [READ, Tool("functions.read")]
    assert calls_in(parsed("hermes", reply, tools=exact))[0][0] == "functions.read"
    typed = "<function=read><parameter=path>7</parameter></function>".replace("=read", "=fs.read")
    assert parsed("qwen-xml", f"<tool_call>{typed}") == [("read", {"path": "7"})]


QWEN, GLM = "<tool_call>\n<function=read>\n<parameter=path>\na\n", "<tool_call>read<arg_key>path"


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("hermes", f"<tool_call>{JSON}<tool_call/>"),
        ("hermes", f"<tool_call>{JSON}</ tool_call >"),
        ("qwen-xml", f"{QWEN}</parameter >\n</ function>\n<tool_call />"),
        ("qwen-xml", f"{QWEN}</parameter>\n</tool_call>"),
        ("qwen-xml", f"{QWEN}</function>\n</tool_call>"),
        ("qwen-xml", f"{QWEN}</parameter>"),
        ("glm", f"{GLM}</arg_key><arg_value>a</tool_call>"),
        ("glm", f"{GLM}</arg_key><arg_value>a</arg_value>"),
        ("llama3", '<function=read>{"path": "a"}<function/>'),
        ("apriel", f"<tool_calls>[{JSON}"),
    ],
)
def test_closing_tags_that_are_missing_or_miswritten(family, reply):
    assert parsed(family, reply) == [CALL]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("granite3", '<|tool_call|>[{"name": "read", "path": "a"}]'),
        ("glm", f"{GLM}</arg_key><arg_value>a</tool_call>\n<tool_call>ls</tool_call>"),
        ("qwen-xml", f"{QWEN}</parameter>\nSorry.\n</function>\n</tool_call>"),
    ],
)
def test_no_call_is_made_up_from_what_has_two_meanings(family, text):
    assert parsed(family, text) == [{"text": text}]


def test_an_answer_is_not_lost_for_looking_like_a_call():
    cut = '{"name": "Spread sheet of al'
    assert parsed("hermes", cut, truncated=True) == [{"text": cut}]
    begun = "<|message_model|><|content_text|>Hello"
    assert parsed("inkling", " world", prompt=begun, truncated=True) == [{"text": " world"}]
    parser = OutputParser("hermes", [READ], "For example:", prefilled=True)
    assert fold(parser.feed(JSON) + parser.finish()) == [{"text": JSON}]


def test_a_marker_in_a_thought_opens_no_group():
    parser = OutputParser("apriel", [READ])
    assert "<tool_calls>[" in parser.opening("read", "Here are my reasoning steps: <tool_calls>?")

"""The rules in docs/reference/tools.md, and the faults that other servers shipped."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infermux.core.errors import ConfigError
from infermux.core.events import TextDelta
from infermux.core.request import Tool
from infermux.prompting.parsing import OutputParser
from infermux.prompting.parsing.lookup import syntax_named
from tests.prompting.support import READ, SYNTAXES, calls_in, fold, parse, parsed

CALL = ("read", {"path": "a.txt"})
HERMES = '<tool_call>\n{"name": "read", "arguments": {"path": "a.txt"}}\n</tool_call>'
Q = '<|"|>'


def qwen(value, key="path"):
    parameter = f"<parameter={key}>\n{value}\n</parameter>"
    return f"<tool_call>\n<function=read>\n{parameter}\n</function>\n</tool_call>"


def glm(value, key="path"):
    return f"<tool_call>read<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>"


def gemma(arguments):
    return f"<|tool_call>call:read{arguments}<tool_call|>"


def native(family, name="read"):
    return syntax_named(family)().write(name, CALL[1])


@pytest.mark.parametrize("family", [None, *SYNTAXES])
def test_plain_text_passes_through_as_it_comes(family):
    pieces = ["Hello", " ", "\n\n", "a < b", " [1] {x}", " <think>not one</think>.", " \r\n"]
    parser = OutputParser(family)
    assert [parser.feed(piece) for piece in pieces] == [[TextDelta(piece)] for piece in pieces]
    assert parser.finish() == []
    for tools in ((), (READ,)):
        for text in ("\n  indented \n", "<", "<s>gone</s> here", "[link](x)", " ", '{"a": 1}'):
            assert parsed(family, text, tools=tools) == [{"text": text}]


@pytest.mark.parametrize("family", SYNTAXES)
def test_without_tools_a_call_is_text(family):
    text = native(family).removesuffix("<|call|>")
    assert parsed(family, text, tools=()) == [{"text": text}]


def test_without_a_family_there_is_only_reasoning():
    assert parsed(None, "<think>a</think>" + HERMES) == [{"reasoning": "a"}, {"text": HERMES}]


def test_an_unknown_family_is_refused():
    with pytest.raises(ConfigError, match="Did you mean 'gemma4'"):
        OutputParser("gemma")


@pytest.mark.parametrize("family", SYNTAXES)
def test_a_marked_call_to_an_unknown_tool_is_a_call(family):
    marker = "<|python_tag|>" if family == "llama3" else ""
    assert parsed(family, marker + native(family, "other")) == [("other", CALL[1])]


@pytest.mark.parametrize("family", SYNTAXES)
def test_a_call_cut_off_leaves_nothing(family):
    text = native(family)
    text = text[: text.index("a.txt")]
    parser = OutputParser(family, [READ])
    assert parser.feed(text) == []
    assert parser.in_call
    assert parser.finish(truncated=True) == []
    assert parsed(family, text) == [{"text": text}]


@pytest.mark.parametrize("family", SYNTAXES)
def test_sample_json_is_text(family):
    sample = '{"name": "read", "parameters": {"path": "a.txt"}}'
    for text in (
        f"For example: {sample}",
        f"```json\n{sample}\n```\nThat is how it looks.",
        f"{sample} is how it looks.",
        '{"name": "Alice", "parameters": {}}',
        '{"name": "read"}',
        '{"name": "read", "description": "Reads.", "parameters": {}}',
        '[{"name": "Bob", "age": 3}]',
        "[read] it",
    ):
        assert parsed(family, text) == [{"text": text}]


def test_an_answer_in_json_streams_and_survives_the_limit():
    assert fold(OutputParser("llama3", [READ]).feed('{"rows": [1, 2')) == [
        {"text": '{"rows": [1, 2'}
    ]
    assert parsed("llama3", '{"name": "Al', truncated=True) == [{"text": '{"name": "Al'}]


def test_ids_are_unique_and_offsets_point_at_the_markup():
    parser = OutputParser("hermes", [READ])
    text = f"<think>x</think>Hi.\n{HERMES}\n{HERMES}"
    first, second = parser.feed(text)[-2:]
    assert first.id != second.id
    assert parser.call_offsets == [text.index(HERMES), text.rindex(HERMES)]
    assert not parser.in_call


def test_white_space_around_calls():
    assert parsed("hermes", f"A.\n\n{HERMES}\n{HERMES}\n") == [{"text": "A."}, CALL, CALL]
    assert parsed("hermes", f"\n{HERMES}\nB.\n") == [CALL, {"text": "B.\n"}]
    assert parsed("hermes", f"A.\n{HERMES}\nB.") == [{"text": "A."}, CALL, {"text": "\n\nB."}]


@pytest.mark.parametrize(
    "value",
    [
        "  leading",
        "final\n",
        "\n\nboth\r\n\n",
        "",
        '"quoted"',
        "a</parameter>b\n</parameter>\nc</function>\n</tool_call>",
        "a</arg_value>b</tool_call><tool_call|>",
        f"say {Q}hi{Q} twice",
        "</think>\\n<|tool_response>",
    ],
)
def test_strings_are_kept_byte_for_byte(value):
    texts = {"qwen-xml": qwen(value), "glm": glm(value), "gemma4": gemma(f"{{path:{Q}{value}{Q}}}")}
    for family, text in texts.items():
        assert parsed(family, text) == [("read", {"path": value})]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, "true", "true"),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "007", 7),
        ({"type": "number"}, "-1.5e3", -1500.0),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "7", 7),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "007", "007"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/text"}, "7", "7"),
        ({"$ref": "#/$defs/loop"}, "7", 7),
        ({}, "7", 7),
        ({}, '{"a": [1]}', {"a": [1]}),
        (True, "false", False),
        ({"type": 3, "anyOf": "x", "enum": None}, "7", 7),
    ],
)
def test_the_schema_types_values_without_quotes(schema, text, value):
    definitions = {"text": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    tools = [Tool("read", "", {"properties": {"x": schema}, "$defs": definitions})]
    replies = {"qwen-xml": qwen(text, "x"), "glm": glm(text, "x"), "gemma4": gemma(f"{{x:{text}}}")}
    for family, reply in replies.items():
        [(_, arguments)] = parsed(family, reply, tools=tools)
        assert repr(arguments) == repr({"x": value})


@pytest.mark.parametrize("text", ["007", "{a: 1}", "NaN", '"a"', " 7", "9" * 5000 + "x"])
def test_a_value_of_unknown_type_is_a_string_unless_it_is_json(text):
    assert parsed("glm", glm(text, "other")) == [("read", {"other": text})]


def test_a_value_that_does_not_fit_its_type_stays_a_string():
    assert parsed("glm", glm("many", "count")) == [("read", {"count": "many"})]


def test_escapes():
    text = HERMES.replace("a.txt", r"\ud83d\ude42 \udfff \u00e9\n\/ \d" + "\n")
    assert parsed("hermes", text) == [("read", {"path": "🙂 \ufffd é\n/ \\d\n"})]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("gemma4", gemma("{path='a.txt'}")),
        ("gemma4", gemma("(path='a.txt')")),
        ("gemma4", gemma('{"path": "a.txt",}')),
        ("gemma4", gemma("{ path: a.txt }")),
        ("gemma4", f"<|tool_call>read{{path:{Q}a.txt{Q}}}<|tool_response>"),
        ("hermes", HERMES.removesuffix("</tool_call>")),
        ("hermes", HERMES.replace('"', "'")),
        ("hermes", HERMES.replace("}}", "}")),
        ("hermes", HERMES.replace("}}", "}}}")),
        ("hermes", HERMES.replace("arguments", "parameters")),
        ("hermes", '<tool_call>{"arguments": "{\\"path\\": \\"a.txt\\"}", "name": "read"}'),
        ("hermes", '<tool_call>{"function": {"name": "read", "arguments": {"path": "a.txt"}}}'),
        ("hermes", qwen("a.txt")),
        ("qwen-xml", HERMES),
        ("qwen-xml", qwen("a.txt").removeprefix("<tool_call>")),
        ("qwen-xml", "<function=read><parameter=path>a.txt</parameter></function>"),
        ("glm", HERMES),
        ("llama3", '{"type": "function", "name": "read", "parameters": {"path": "a.txt"}}'),
        ("llama3", '<|python_tag|>read.call(path="a.txt")<|eom_id|>'),
        ("llama3", '[read(path="a.txt")]<|eot|>'),
        ("llama3", "<|python_start|>[read(path='a.txt')]<|python_end|>"),
        ("mistral", '[TOOL_CALLS] [{"name": "read", "arguments": {"path": "a.txt"}}]'),
        ("mistral", '[TOOL_CALLS]read{"path": "a.txt"}'),
        ("gpt-oss", '<|channel|>analysis to=functions.read code<|message|>{"path": "a.txt"}'),
        ("kimi", '<|tool_call_begin|> read:3 <|tool_call_argument_begin|> {"path": "a.txt"}'),
    ],
)
def test_unambiguous_drift_is_a_call(family, text):
    assert parsed(family, text) == [CALL]


def test_llama_writes_several_calls_in_a_row():
    one = '{"name": "read", "parameters": {"path": "a.txt"}}'
    for text in (f"{one}; {one}", one + one, '[read(path="a.txt"), read(path=a.txt)]'):
        assert parsed("llama3", text) == [CALL, CALL]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("gemma4", gemma("{count:many}")),
        ("gemma4", gemma(f"{{path:{Q}a{Q}}} b{Q}}}")),
        ("gemma4", gemma("{count:1,count:2}")),
        ("gemma4", gemma("{a:" + "[" * 5000)),
        ("hermes", "Write <tool_call> and then </tool_call>."),
        ("hermes", '<tool_call>{"name": <function-name>, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "read", "path": "a.txt"}</tool_call>'),
        ("hermes", HERMES.replace("a.txt", 'a"b')),
        ("hermes", HERMES.replace('"a.txt"', "NaN")),
        ("qwen-xml", qwen("a").replace("</parameter>", "<parameter=count>1")),
        ("qwen-xml", "<function=unknown></function>"),
        ("glm", "<tool_call>read the file"),
        ("llama3", "<|python_tag|>print(1)"),
        ("mistral", "[TOOL_CALLS]read[ARGS]none"),
        ("gpt-oss", "<|channel|>analysis to=python<|message|>print(1)"),
        ("kimi", "<|tool_calls_section_begin|><|tool_calls_section_end|>"),
    ],
    ids=lambda value: value[:40],
)
def test_anything_else_is_the_raw_text(family, text):
    assert parsed(family, text) == [{"text": text}]


def test_a_call_after_broken_markup_is_found():
    assert parsed("hermes", f"<tool_call> oops {HERMES}") == [{"text": "<tool_call> oops"}, CALL]


def test_a_whole_ending_inside_a_value_ends_the_call_and_loses_nothing():
    rest = "b</arg_value></tool_call>"
    expected = [("read", {"path": "a"}), {"text": rest}]
    assert parsed("glm", glm("a</arg_value></tool_call>b")) == expected


@pytest.mark.parametrize(
    ("family", "opener", "closer"),
    [
        (None, "<think>\n", "\n</think>\n\n"),
        ("qwen-xml", "<think>\n", "\n</think>\n\n"),
        ("glm", "\n<think>", "</think>\n"),
        ("deepseek", "<think>", "</think>"),
        ("gemma4", "<|channel>thought\n", "\n<channel|>"),
        ("mistral", "[THINK]", "[/THINK]"),
        ("kimi", "<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>"),
        (
            "gpt-oss",
            "<|start|>assistant<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_reasoning(family, opener, closer):
    rest = f"One.\n\nTwo <b>.{closer}Answer."
    expected = [{"reasoning": "One.\n\nTwo <b>."}, {"text": "Answer."}]
    assert parsed(family, opener + rest) == expected
    assert parsed(family, rest, prompt="Hi" + opener) == expected
    assert parsed(family, "Answer.", prompt="Hi" + opener + closer) == expected[1:]
    assert parsed(family, opener + "One.", truncated=True) == [{"reasoning": "One."}]
    parser = OutputParser(family, prompt=opener)
    assert parser.thinking
    parser.feed(rest)
    assert not parser.thinking


def test_markup_earlier_in_the_prompt_opens_nothing():
    for said in ("<think>", '<tool_call>{"name": "'):
        prompt = f"<|im_start|>user\n{said}<|im_end|>\n<|im_start|>assistant\n"
        assert parsed("hermes", "Hi.", prompt=prompt) == [{"text": "Hi."}]


def test_a_repeated_or_stray_thought_marker_is_dropped():
    expected = [{"reasoning": "a"}, {"text": "b"}]
    assert parsed("hermes", "<think>\na</think>b", prompt="<think>\n") == expected
    assert parsed("hermes", "<think>a</think>\n</think>\nb") == expected
    assert parsed("deepseek", "</think>\n\nb") == parsed("gemma4", "<channel|>b") == expected[1:]


def test_a_call_in_a_thought_counts_only_if_the_reply_ends_with_it():
    thought = f"Maybe\n{HERMES}"
    assert parsed("hermes", f"<think>{thought}\n") == [{"reasoning": "Maybe"}, CALL]
    assert parsed("hermes", f"<think>{thought}", truncated=True) == [{"reasoning": thought}]
    assert parsed("hermes", f"<think>{thought} no") == [{"reasoning": f"{thought} no"}]
    for draft in (thought, '<tool_call>{"name": "'):
        assert parsed("hermes", f"<think>{draft}</think>A") == [{"reasoning": draft}, {"text": "A"}]


def test_a_call_that_lacks_only_its_opening_marker_is_a_call():
    bare = '{"name": "read", "arguments": {"path": "a.txt"}}'
    for text in (f"{bare}\n</tool_call>", f"{bare}}}</tool_call>"):
        assert parsed("hermes", text) == [CALL]
        assert parsed("hermes", f"So.\n{text}") == [{"text": "So."}, CALL]
        assert parsed("hermes", f"<think>So.\n{text}") == [{"reasoning": "So."}, CALL]
    assert parsed("hermes", f"{bare}\n\n{bare}\n</tool_call>\n{HERMES}") == [CALL] * 3
    assert parsed("hermes", f"{bare}\n{HERMES}") == [CALL] * 2
    assert parsed("hermes", f"So.\n{{\n  {bare[1:]}</tool_call>") == [{"text": "So."}, CALL]
    assert parsed("hermes", f'So\n{{"name": "Bo\n{HERMES}') == [{"text": 'So\n{"name": "Bo'}, CALL]
    assert parsed("hermes", f"{bare}  \n\nIt is read.") == [CALL, {"text": "It is read."}]
    unknown = bare.replace("read", "erase")
    for text in (f"So:\n{bare}", f"So:\n{bare}\nNo?", f"So\n{unknown}</tool_call>", "a\n{\n}\n{"):
        assert parsed("hermes", text) == [{"text": text}]
    assert parsed("hermes", 'So\n{"name": "Bo', truncated=True) == [{"text": 'So\n{"name": "Bo'}]


def test_an_opening_marker_straight_after_a_thought_is_dropped():
    text = "<think>Hm.</think>\n\n<think>\n\nFive."
    assert parsed("hermes", text) == [{"reasoning": "Hm."}, {"text": "Five."}]


def test_stops():
    assert "<|tool_response>" in OutputParser("gemma4").stops
    assert "<|observation|>" in OutputParser("glm").stops
    assert OutputParser(None).stops == ()


@pytest.mark.parametrize("family", SYNTAXES)
def test_any_jumble_of_markup_parses_alike_at_any_chunking(family):
    syntax = syntax_named(family)()
    words = [*sorted(syntax.markers()), *syntax.ends, native(family), syntax.opening("read", "")]
    words += ["read", "to=", '{"path": "a"}', *"{}[]()<>:=,\"'\\ \n1"]

    @settings(max_examples=120)
    @given(st.lists(st.sampled_from(words), max_size=12).map("".join), st.booleans())
    def check(text, truncated):
        for _, arguments in calls_in(parsed(family, text, truncated=truncated)):
            assert isinstance(arguments, dict)
        assert parse(family, [text], (), truncated=truncated) == parse(
            family, text, (), truncated=truncated
        )

    check()

"""Calls written by each generation's real template come back exactly."""

import itertools
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from infermux.core.request import Tool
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
    fold,
    parse,
    parsed,
    render,
    say,
    templates,
)

pytestmark = pytest.mark.downloads

BAR = "\N{FULLWIDTH VERTICAL LINE}"
SENTENCE_END = f"<{BAR}end▁of▁sentence{BAR}>"
# What the model's calls begin with, and the token that ends its turn.
GENERATIONS = {
    GEMMA: ("<|tool_call>", "<|tool_response>"),
    "Qwen-Qwen2.5-7B-Instruct": ("<tool_call>", "<|im_end|>"),
    QWEN3: ("<tool_call>", "<|im_end|>"),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("<tool_call>", "<|im_end|>"),
    "Qwen3-Coder": ("<tool_call>", "<|im_end|>"),
    "Qwen3.5-4B": ("<tool_call>", "<|im_end|>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("{", "<|eot_id|>"),
    "meetkai-functionary-medium-v3.1": ("<function=", "<|eom_id|>"),
    NEMO: ("[TOOL_CALLS]", "</s>"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("[TOOL_CALLS]", "</s>"),
    MINISTRAL: ("[TOOL_CALLS]", "</s>"),
    GPT_OSS: (" to=", "<|call|>"),
    "llm-jp-llm-jp-4.1-8b-thinking": (" to=", "<|call|>"),
    "llama-cpp-deepseek-r1": (f"<{BAR}tool", SENTENCE_END),
    "deepseek-ai-DeepSeek-V3.1": (f"<{BAR}tool", SENTENCE_END),
    "deepseek-ai-DeepSeek-V3.2": (f"<{BAR}DSML", SENTENCE_END),
    "deepseek-ai-DeepSeek-V4": (f"<{BAR}DSML", SENTENCE_END),
    "GLM-4.6": ("<tool_call>", ""),
    "GLM-4.7-Flash": ("<tool_call>", ""),
    "moonshotai-Kimi-K2": ("<|tool_calls", "<|im_end|>"),
    "Kimi-K2-Thinking": ("<|tool_calls", "<|im_end|>"),
    "Kimi-K3": ("<|close|>response", "<|end_of_msg|>"),
    "LFM2-8B-A1B": ("<|tool_call_start|>", "<|im_end|>"),
    "ibm-granite-granite-3.3-2B-Instruct": ("<|tool_call|>", "<|end_of_text|>"),
    "unsloth-Apriel-1.5": ("<tool_calls>", "<|end|>"),
    "muse-glimmer": (" to=", "<|eot|>"),
    "thinkingmachines-Inkling": ("<|message_model|>", "<|content_model_end_sampling|>"),
    "MiniMax-M3": ("]<]minimax[>[<tool_call>", "[e~["),
    "MiniMax-M2": ("<minimax:tool_call>", "[e~["),
    "Cohere2MoE": ("<|START_ACTION|>", "<|END_OF_TURN_TOKEN|>"),
    "upstage-Solar-Open-100B": ("<|tool_calls|>", ""),
    # This template has no tools, so it gets the generic prompt.
    "google-gemma-2-2b-it": ("<tool_call>", "<end_of_turn>"),
}
ONE_CALL = {"meta-llama-Llama-3.1-8B-Instruct", GPT_OSS}
# Strings that a syntax without escapes cannot tell from its own markup. See reference/tools.md.
AMBIGUOUS = re.compile(
    r'<\|"\|>\s*[,}\])]'
    r"|</parameter>\s*(<parameter[= ]|</function>|</tool_call>|</invoke>)"
    r"|</atem:parameter>\s*</atem:invoke>|minimax\[>\[<"
    r"|</arg_value>\s*(<arg_key>|</tool_call>)"
    rf"|{BAR}parameter>\s*</?{BAR}DSML{BAR} ?(parameter |invoke>)"
    r"|argument<\|sep\|>\s*(<\|open\|>argument|<\|close\|>call)"
)
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
TYPES |= {list: "array", dict: "object", type(None): "null"}
USER = say("user", "The question.")


def generated_calls(template):
    awkward = [" ", "\n", '"', "'", "\\", "{", "}", "]", ",", "007", "7", "null", "é", "日本", "🙂"]
    markers = sorted(conversation(template).markers)
    piece = st.sampled_from(awkward) | st.sampled_from(markers) | st.text(max_size=4)
    strings = st.lists(piece, max_size=4).map("".join).filter(lambda s: not AMBIGUOUS.search(s))
    keys = st.sampled_from(["path", "old-text", "type", "name", "größe", "a b", "x.y", "_1"])
    numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    leaves = strings | numbers | st.booleans() | st.none()
    if template == "MiniMax-M3":
        # This template writes no nulls, and a nested value's type is known only from a schema.
        leaves = numbers | st.booleans()
    values = st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=4,
    )
    if template == "MiniMax-M3":
        values = values.filter(lambda value: not re.search(r".(\[]|{})", json.dumps(value)))
    names = st.sampled_from(["read", "get-weather", "mcp__git__log", "fs.list", "function"])
    call = st.tuples(names, st.dictionaries(keys, strings | values, max_size=3))
    most = 1 if template in ONE_CALL else 3
    return st.lists(call, min_size=1, max_size=most, unique_by=lambda pair: pair[0])


def tools_for(calls):
    def schema(arguments):
        properties = {key: {"type": TYPES[type(value)]} for key, value in arguments.items()}
        return {"type": "object", "properties": properties}

    return [Tool(name, "A tool.", schema(arguments)) for name, arguments in calls]


def written(template, calls, tools):
    """The prompt, and the reply in which the model would make these calls."""
    message = calling(*((f"id{n}", *call) for n, call in enumerate(calls)))
    text = render(template, [USER, message], tools, thinking=False, add_generation_prompt=False)
    first, last = GENERATIONS[template]
    start = text.index(first, text.index(USER["content"]))
    prompt = render(template, [USER], tools, thinking=False)
    # Some templates open a thought whatever they are told.
    closing = "</think>" if prompt.rstrip().endswith("<think>") else ""
    return prompt, closing + text[start : text.rindex(last)]


def exactly(calls):
    """Make a value comparable by type too, since Python holds 1, 1.0 and True to be equal."""
    return json.dumps(calls, sort_keys=True)


def test_every_family_has_a_generation_here():
    assert {conversation(template).syntax.name for template in GENERATIONS} == {*SYNTAXES, "learnt"}


@pytest.mark.parametrize("template", GENERATIONS)
def test_calls_come_back_at_any_chunking_and_never_in_part(template):
    family = conversation(template).syntax

    @settings(max_examples=25, suppress_health_check=[HealthCheck.too_slow])
    @given(generated_calls(template), st.lists(st.integers(1, 12), min_size=1, max_size=5))
    def check(calls, sizes):
        tools = tools_for(calls)
        prompt, reply = written(template, calls, tools)
        ends = itertools.accumulate(itertools.cycle(sizes))
        cuts = [0, *itertools.takewhile(lambda at: at < len(reply), ends), len(reply)]
        pieces = [reply[a:b] for a, b in itertools.pairwise(cuts)]
        for chunks in ([reply], reply, pieces, [reply, GENERATIONS[template][1]]):
            assert exactly(parse(family, chunks, tools, prompt)) == exactly(calls)
        for at in range(len(reply)):
            made = calls_in(parse(family, [reply[:at]], tools, truncated=True))
            assert made == calls[: len(made)]

    check()


@pytest.mark.parametrize("template", GENERATIONS)
@pytest.mark.parametrize("thinking", [False, True])
def test_an_opening_leads_to_json_arguments(template, thinking):
    family = conversation(template).syntax
    prompt = render(template, [USER], thinking=thinking)
    said = "<|channel|>final<|message|>Well." if family.name == "gpt-oss" else "Well."
    said = "".join(getattr(family, "text_headers", ())[:1]) + said
    for after in ("", said):
        parser = OutputParser(family, [READ], prompt, templates()[template])
        opening = parser.opening("read", after)
        assert opening.startswith(parser.opening(None, after) + "read")
        whole = parsed(family, after + opening + '{"path": "a"}', prompt=prompt)
        assert whole[-1] == ("read", {"path": "a"})
        assert [next(iter(item.values())) for item in whole[:-1]] == ["Well."] * bool(after)
        resumed = OutputParser(family, [READ], prompt + after + opening)
        assert resumed.in_call
        assert not resumed.thinking
        assert fold(resumed.feed('{"path": "a"}') + resumed.finish()) == whole[-1:]


@pytest.mark.parametrize("template", sorted(GENERATIONS.keys() - ONE_CALL))
def test_a_reply_cut_at_a_call_can_be_continued(template):
    family = conversation(template).syntax
    calls = [("read", {"path": "a"}), ("read", {"path": "b"})]
    prompt, reply = written(template, calls, [READ])
    parser = OutputParser(family, [READ], prompt, templates()[template])
    parser.feed(reply)
    parser.finish()
    assert len(parser.call_offsets) == 2
    for kept, offset in enumerate(parser.call_offsets):
        after = reply[:offset]
        again = after + parser.opening("read", after) + '{"count": 1}'
        assert parsed(family, again, prompt=prompt) == [*calls[:kept], ("read", {"count": 1})]


@pytest.mark.parametrize("template", GENERATIONS)
def test_the_opening_is_in_the_generation_of_the_template(template):
    prompt, reply = written(template, [("read", {"path": "a"})], [READ])
    family = conversation(template).syntax
    for source in (templates()[template], ""):
        opening = OutputParser(family, [READ], prompt, source).opening(None, "").strip()
        # gpt-oss writes its header in another order than its template does.
        opening = opening.removeprefix("<|channel|>commentary")
        assert "".join(opening.split()) in "".join(reply.split())

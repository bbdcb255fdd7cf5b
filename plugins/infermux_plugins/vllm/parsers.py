"""Choosing vLLM's tool and reasoning parsers for a model, from its chat template."""

import re
from typing import NamedTuple

from infermux.sdk import Metadata, Variant
from infermux_plugins.vllm.options import Options
from infermux_plugins.vllm.thinking import thinking_mode


class Parsers(NamedTuple):
    """The parsers, by vLLM's names."""

    tools: str | None
    reasoning: str | None


class _Family(NamedTuple):
    # A template of the family has all of these.
    markers: tuple[str, ...]
    tool_parser: str | None
    # The reasoning parser for a model that thinks by default.
    reasoning_parser: str = "qwen3"
    # If set, a template with this text always gets `reasoning_parser`.
    reasoning_marker: str | None = None


_BAR = "\uff5c"
# The first family that matches wins.
_FAMILIES = (
    _Family(("<|tool_call>",), "gemma4", "gemma4", "<channel|>"),
    _Family(("<|tool_call_start|>",), "lfm2"),
    _Family(("keep_past_thinking",), "lfm2"),
    _Family(("<|tool_list_start|>",), "lfm2"),
    _Family(("<|channel|>", "<|message|>"), "openai", "openai_gptoss", "<|channel|>"),
    _Family(("<|tool_calls_section_begin|>",), "kimi_k2", "kimi_k2", "</think>"),
    _Family(("<|open|>", "<|sep|>"), "kimi_k3", "kimi_k3", "think"),
    _Family((f"{_BAR}DSML{_BAR}", "function_calls"), "deepseek_v32"),
    _Family((f"{_BAR}DSML{_BAR}",), "deepseek_v4", "deepseek_v4", "</think>"),
    _Family(("tool\u2581sep", "```json"), "deepseek_v3"),
    _Family(("tool\u2581sep",), "deepseek_v31"),
    _Family(("<minimax:tool_call>",), "minimax_m2"),
    _Family(("<mm:think>",), "minimax_m3", "minimax_m3", "<mm:think>"),
    _Family(("<seed:tool_call>",), "seed_oss", "seed_oss", "<seed:think>"),
    _Family(("<ifm|tool_call",), "k2_horizon", "k2_horizon", "<ifm|think"),
    _Family(("<|tools_prefix|>",), "apertus"),
    _Family(("<|start_of_role|>", "<|tool_call|>"), "granite"),
    _Family(("<|role_sep|>", "<|message_sep|>"), "gigachat3"),
    _Family(("<function name=", "<param name="), "minicpm5"),
    _Family(("}</arg_key><arg_value>",), "glm47", "glm47"),
    _Family(("<arg_key>",), "glm45", "glm45"),
    _Family(("<tool_call>", "<function="), "qwen3_coder"),
    _Family(("<tool_call>",), "hermes"),
    _Family(("[TOOL_CALLS]",), "mistral", "mistral", "[THINK]"),
    _Family(("<|python_start|>",), "llama4_pythonic"),
    _Family(("<|start_header_id|>", "ipython"), "llama3_json"),
    _Family((), None),
)
_READS_TOOLS = re.compile(r"\btools\b")


def parsers_for(variant: Variant, metadata: Metadata) -> Parsers:
    """Choose the parsers. The variant's options win, and "none" turns a parser off. Blocks."""
    options: Options = variant.options
    template = variant.chat_template or metadata.chat_template or ""
    family = next(f for f in _FAMILIES if all(marker in template for marker in f.markers))
    tools = options.tool_parser or family.tool_parser
    if not tools and (_READS_TOOLS.search(template) or (variant.parser and "tool" in template)):
        # vLLM refuses tools without a parser. The gateway parses the calls that hermes misses.
        tools = "hermes"
    reasoning = options.reasoning_parser or _reasoning_parser(family, template)
    return Parsers(None if tools == "none" else tools, None if reasoning == "none" else reasoning)


def _reasoning_parser(family: _Family, template: str) -> str | None:
    """Choose a parser that expects reasoning exactly when the model will write it.

    vLLM's parsers take untagged text for reasoning, so the wrong one leaves a reply no content.
    With no parser, the gateway parses any reasoning block that the model opens itself.
    """
    if family.reasoning_marker:
        return family.reasoning_parser if family.reasoning_marker in template else None
    return {
        # This parser ignores a request's switch, as the template does.
        "always": "deepseek_r1",
        "by_default": family.reasoning_parser,
        # This parser does nothing unless a request turns thinking on.
        "on_request": "deepseek_v3",
        "unknown": None,
    }[thinking_mode(template)]

"""vLLM's tool and reasoning parsers for a model, told from the markers in its template."""

from infermux.sdk import Metadata, Variant
from infermux_plugins.vllm.options import Options

_BAR = "\uff5c"
# The first whose markers are all there wins. The reasoning parser is for templates that think.
_PARSERS = (
    (("<|tool_call>",), "gemma4", "gemma4"),
    (("<|tool_call_start|>",), "lfm2", "qwen3"),
    (("keep_past_thinking",), "lfm2", "qwen3"),
    (("<|tool_list_start|>",), "lfm2", "qwen3"),
    (("<|channel|>", "<|message|>"), "openai", "openai_gptoss"),
    (("<|tool_calls_section_begin|>",), "kimi_k2", "kimi_k2"),
    ((f"{_BAR}DSML{_BAR}", "function_calls"), "deepseek_v32", "deepseek_v3"),
    ((f"{_BAR}DSML{_BAR}",), "deepseek_v4", "deepseek_v4"),
    (("tool\u2581sep", "```json"), "deepseek_v3", "deepseek_r1"),
    (("tool\u2581sep",), "deepseek_v31", "deepseek_v3"),
    (("}</arg_key><arg_value>",), "glm47", "glm47"),
    (("<arg_key>",), "glm45", "glm45"),
    (("<tool_call>", "<function="), "qwen3_coder", "qwen3"),
    (("<tool_call>",), "hermes", "qwen3"),
    (("[TOOL_CALLS]",), "mistral", "mistral"),
    (("<|python_start|>",), "llama4_pythonic", None),
    (("<|start_header_id|>", "ipython"), "llama3_json", None),
    (("</think>",), None, "deepseek_r1"),
)
_THINKS = ("</think>", "<channel|>", "<|channel|>", "[THINK]")


def parsers_for(variant: Variant, metadata: Metadata) -> tuple[str | None, str | None]:
    """The tool parser and the reasoning parser. The option "none" turns one off."""
    options: Options = variant.options
    template = variant.chat_template or metadata.chat_template or ""
    found = (row[1:] for row in _PARSERS if all(marker in template for marker in row[0]))
    tools, reasoning = next(found, (None, None))
    if not any(marker in template for marker in _THINKS):
        reasoning = None
    if variant.parser and "tool" in template:
        # It takes tools only with some parser. What that one misses, the gateway recovers.
        tools = tools or "hermes"
    tools, reasoning = options.tool_parser or tools, options.reasoning_parser or reasoning
    return None if tools == "none" else tools, None if reasoning == "none" else reasoning

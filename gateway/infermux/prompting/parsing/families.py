"""The families by name, and how a chat template gives its own away."""

import re

from infermux.core.errors import ConfigError, did_you_mean, quote
from infermux.prompting.parsing.deepseek import DSML, DeepSeek
from infermux.prompting.parsing.gemma import Gemma
from infermux.prompting.parsing.harmony import Harmony
from infermux.prompting.parsing.kimi import Kimi
from infermux.prompting.parsing.llama import Llama
from infermux.prompting.parsing.mistral import Mistral
from infermux.prompting.parsing.syntax import Syntax
from infermux.prompting.parsing.tool_call_tag import Glm, Hermes, QwenXml

_SYNTAXES: dict[str, type[Syntax]] = {
    "gemma4": Gemma,
    "hermes": Hermes,
    "qwen-xml": QwenXml,
    "llama3": Llama,
    "mistral": Mistral,
    "gpt-oss": Harmony,
    "deepseek": DeepSeek,
    "glm": Glm,
    "kimi": Kimi,
}
FAMILIES = tuple(_SYNTAXES)

# The first row whose patterns are all found wins.
_SIGNS = (
    ("gemma4", r"<\|tool_call>"),
    ("gpt-oss", r"<\|channel\|>", r"<\|message\|>"),
    ("deepseek", f"tool▁calls▁begin|{DSML}"),
    ("kimi", r"<\|tool_calls_section_begin\|>"),
    ("kimi", r"<\|open\|>", r"<\|end_of_msg\|>"),
    ("mistral", r"\[TOOL_CALLS\]"),
    ("glm", "<tool_call>", "<arg_key>"),
    ("qwen-xml", "<tool_call>", "<function=", "<parameter="),
    ("hermes", "<tool_call>", r'"name\\?":', r"(?s)\A(?!.*<tool_calls>)"),
    ("llama3", r"<\|start_header_id\|>", "ipython", r'"parameters": |<function='),
    ("llama3", r"<\|header_start\|>", "ipython"),
)


def detect_family(template: str) -> str | None:
    for family, *patterns in _SIGNS:
        if all(re.search(pattern, template) for pattern in patterns):
            return family
    return None


def syntax_of(family: str | None) -> type[Syntax]:
    if family is None:
        return Syntax
    if family not in _SYNTAXES:
        raise ConfigError(f"There is no parser {quote(family)}.", did_you_mean(family, FAMILIES))
    return _SYNTAXES[family]

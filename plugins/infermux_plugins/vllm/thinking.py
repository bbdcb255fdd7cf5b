"""Finding when a model writes a <think> block, from the prompts that its template renders."""

from typing import Literal

from infermux.sdk import InfermuxError
from infermux.sdk.unstable import ChatTemplate

# "by_default" can be turned off for a request. With "unknown", no prompt shows that it will think.
Thinking = Literal["always", "by_default", "on_request", "unknown"]

_OPEN, _CLOSE = "<think>", "</think>"
_QUESTION = "\ue000"


def thinking_mode(template: str) -> Thinking:
    """Render the template to find its mode. Many mention the tags only to strip old reasoning."""
    if _OPEN not in template and _CLOSE not in template:
        return "unknown"
    default, on, off = _reply_starts(template)
    if _is_open(off):
        return "always"
    if _is_open(default):
        return "by_default"
    # Qwen3 opens the block itself, and its template turns that off by writing an empty block.
    if _is_open(on) or (_CLOSE in off and _CLOSE not in on):
        return "by_default" if default == on else "on_request"
    return "unknown"


def _is_open(text: str) -> bool:
    return text.rfind(_OPEN) > text.rfind(_CLOSE)


def _reply_starts(template: str) -> list[str]:
    """Return the prompt's text after a user's question: by default, with thinking on, and off."""
    variables = {
        "messages": [{"role": "user", "content": _QUESTION}],
        "add_generation_prompt": True,
        "bos_token": "",
        "eos_token": "",
    }
    # The gateway sends both names, since templates read one or the other.
    switches = [{}, *({"enable_thinking": on, "thinking": on} for on in (True, False))]
    try:
        compiled = ChatTemplate(template)
        return [compiled.render(variables | each).rpartition(_QUESTION)[2] for each in switches]
    except InfermuxError:
        # If the template cannot be rendered, the end of its source is the best guide.
        return [template.partition("add_generation_prompt")[2]] * len(switches)

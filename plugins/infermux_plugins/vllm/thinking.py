"""When a model writes a <think> block, told from the prompts that its chat template makes."""

from typing import Literal

from infermux.sdk import InfermuxError
from infermux.sdk.unstable import ChatTemplate

# "by_default" can be turned off for a request. With "unknown", no prompt shows that it will think.
Thinking = Literal["always", "by_default", "on_request", "unknown"]

_OPEN, _CLOSE = "<think>", "</think>"
_QUESTION = "\ue000"


def thinking_of(template: str) -> Thinking:
    """Many templates name the tags only to drop earlier thoughts, which shows nothing."""
    if _OPEN not in template and _CLOSE not in template:
        return "unknown"
    default, on, off = _reply_starts(template)
    if _is_open(off):
        return "always"
    if _is_open(default):
        return "by_default"
    # Qwen3 opens its own thought, and its template turns that off by writing an empty one.
    if _is_open(on) or (_CLOSE in off and _CLOSE not in on):
        return "by_default" if default == on else "on_request"
    return "unknown"


def _is_open(text: str) -> bool:
    return text.rfind(_OPEN) > text.rfind(_CLOSE)


def _reply_starts(template: str) -> list[str]:
    """What follows a user's question in the prompt: by default, with thinking on, and off."""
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
        # The end of its source is then the best guide.
        return [template.partition("add_generation_prompt")[2]] * len(switches)

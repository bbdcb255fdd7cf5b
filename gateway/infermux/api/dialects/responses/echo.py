"""The request fields that a response repeats. The Open Responses spec requires all of them."""

from infermux.api.dialects import Json
from infermux.api.dialects.responses.wire import ResponsesBody

_DEFAULTS: Json = {
    **dict.fromkeys(("instructions", "previous_response_id", "max_output_tokens")),
    **dict.fromkeys(("temperature", "top_p"), 1),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "top_logprobs"), 0),
    **dict.fromkeys(("parallel_tool_calls", "store"), True),
    "metadata": {},
}
_HINTS = ("max_tool_calls", "safety_identifier", "prompt_cache_key")
# These are the same in every response, whatever the request said.
_FIXED = {"truncation": "disabled", "background": False, "service_tier": "default"}
_TOOL_DEFAULTS = dict.fromkeys(("description", "parameters", "strict"))


def echo_fields(raw: Json, body: ResponsesBody) -> Json:
    given = {key: value for key in _DEFAULTS if (value := getattr(body, key)) is not None}
    tools = [_TOOL_DEFAULTS | t if t["type"] == "function" else t for t in raw.get("tools") or ()]
    text = raw.get("text") or {}
    wanted = text.get("format") or {"type": "text"}
    if "schema" in wanted:
        wanted = {"name": "reply", "description": None, "strict": False} | wanted
    return {
        **_DEFAULTS,
        **given,
        **{key: raw.get(key) for key in _HINTS},
        **_FIXED,
        "tools": tools,
        "tool_choice": raw.get("tool_choice") or "auto",
        "text": text | {"format": wanted},
        "reasoning": dict.fromkeys(("effort", "summary")) | (raw.get("reasoning") or {}),
    }

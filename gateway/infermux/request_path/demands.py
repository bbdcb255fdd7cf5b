"""Whether a variant can meet what a request demands."""

import zlib
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from infermux.core.dialect import OperationSpec
from infermux.core.errors import ContextLengthExceeded, InvalidRequest, UnsupportedModality
from infermux.core.extras import ALL_FIELDS, demanded
from infermux.core.request import Feature, Media, Modality, Request, Text, ToolResult, ToolUse
from infermux.core.variant import Capabilities

_TEMPLATE_TOKENS = 512
_TURN_TOKENS = 16
_OPENING_LENGTH = 256
# Text longer than this, for each token of the window, is never given to a tokenizer.
MAX_CHARACTERS_PER_TOKEN = 64
_ALWAYS_TOKENIZED_BYTES = 2**21


class Demands(Struct, frozen=True):
    modalities: frozenset[Modality] = frozenset({"text"})
    features: frozenset[Feature] = frozenset()
    # None, to load a model whatever it is for.
    operation: str | None = None
    adapter: str | None = None
    # The fields of `Request.extra` that must reach the engine.
    fields: frozenset[str] = frozenset()

    @classmethod
    def of(cls, request: Request) -> "Demands":
        fields = demanded(request.extra)
        return cls(request.modalities(), request.features(), "generate", request.adapter, fields)


def unmet_demand(
    demands: Demands,
    capabilities: Capabilities,
    engine: str,
    operations: Mapping[str, OperationSpec],
) -> InvalidRequest | None:
    def label(name: str) -> str:
        return operations[name].label if name in operations else name

    if demands.operation and demands.operation not in capabilities.operations:
        return InvalidRequest(
            f"This model does not serve {label(demands.operation)} on the {engine} engine.",
            f"It serves {' and '.join(sorted(map(label, capabilities.operations)))}. "
            "If that is wrong, set its `task`.",
            param="model",
        )
    if demands.adapter and (why := capabilities.adapters.get(demands.adapter)):
        return InvalidRequest(why, param="model")
    if lacking := demands.modalities - capabilities.modalities:
        return UnsupportedModality(
            f"This model takes no {' or '.join(sorted(lacking))} input on the {engine} engine.",
            "Choose another model or, if this one does take it, list it in `modalities`.",
            param="messages",
        )
    unknown = demands.fields - capabilities.forward
    if unknown and ALL_FIELDS not in capabilities.forward:
        return InvalidRequest(
            f"The {engine} engine does not support `{min(unknown)}`.",
            "Leave it out or, if the model's server does, list it in `options.forward`.",
            param=min(unknown),
        )
    if missing := demands.features - capabilities.features:
        feature = min(missing)
        if feature == "completion":
            return InvalidRequest(
                f"The {engine} engine takes no raw prompt.", "Use /v1/chat/completions."
            )
        return InvalidRequest(
            f"The {engine} engine does not support `{feature}` for this model.",
            "Leave it out, or serve the model with another engine.",
            param=feature,
        )
    return None


def max_prompt_tokens(request: Request) -> int:
    """Overestimate the prompt's tokens, quickly. Ordinary text takes half as many."""
    if isinstance(request.prompt, str):
        return 2 + _utf8_bytes(request.prompt) // 2
    if request.prompt is not None:
        return 2 + len(request.prompt)
    return _TEMPLATE_TOKENS + _TURN_TOKENS * len(request.messages) + _chat_bytes(request) // 2


def check_size(request: Request, estimate: int, window: int | None) -> None:
    """Refuse a prompt far too long to fit, before tokenizing. `estimate` is `max_prompt_tokens`."""
    if request.infill:
        prefix, suffix, files = request.infill.prefix, request.infill.suffix, request.infill.files
        estimate += sum(map(len, (prefix, suffix, *(text for file in files for text in file)))) // 2
    if window and 2 * estimate > max(MAX_CHARACTERS_PER_TOKEN * window, _ALWAYS_TOKENIZED_BYTES):
        raise ContextLengthExceeded.of(estimate // 2, int(window))


def likely_tokens(request: Request) -> int:
    """Estimate a chat's tokens for a typical tokenizer, erring on the long side."""
    return _TURN_TOKENS // 2 * (len(request.messages) + 1) + _chat_bytes(request) * 2 // 7


def _chat_bytes(request: Request) -> int:
    total = len(msgspec.json.encode(request.tools)) if request.tools else 0
    for part in (part for message in request.messages for part in message.parts):
        for inner in part.parts if isinstance(part, ToolResult) else (part,):
            if isinstance(inner, ToolUse):
                total += len(inner.name) + _utf8_bytes(inner.arguments)
            elif not isinstance(inner, Media):
                total += _utf8_bytes(inner.text)
    return total


def _utf8_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def conversation_key(request: Request, tenant: str = "") -> int:
    """Hash a conversation's opening, which every turn repeats. Most agents send no id."""
    # Not Python's hash, which another gateway in front of the same servers would not share.
    key = zlib.crc32(tenant.encode())
    if request.infill:
        return zlib.crc32(request.infill.prefix[:_OPENING_LENGTH].encode(errors="replace"), key)
    if request.prompt is not None:
        return zlib.crc32(msgspec.json.encode(request.prompt[:_OPENING_LENGTH]), key)
    for message in request.messages:
        for part in message.parts:
            if isinstance(part, Text):
                key = zlib.crc32(part.text.encode(errors="replace"), key)
            elif isinstance(part, Media):
                key = zlib.crc32(len(part.data).to_bytes(8), key)
        if message.role != "system":
            break
    return key

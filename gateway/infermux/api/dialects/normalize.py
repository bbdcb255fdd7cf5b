"""Helpers for normalizing a body: other clients' spellings, and history of unknown types.

An agent sends its history again with every turn, so refusing one block would end the conversation
for good. The block becomes text instead. Where a normalizer takes `record: Record | None`, None
means the user's latest turn: an invalid part there is left as it is, for the parser to refuse.
"""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from infermux.api.dialects import Json
from infermux.core.dialect import parse_body
from infermux.core.errors import InvalidRequest
from infermux.core.record import Record

T = TypeVar("T")
# Fields that only the provider who wrote them can read, or that differ from turn to turn.
_OPAQUE = re.compile(r"encrypted_.*|signature|fingerprint|cache_control|(.*_)?id|caller|status")
_BASE64 = re.compile(r"(data:[^,]{0,200},)?[A-Za-z0-9+/=_-]{512,}")


def parse_leniently(raw: Json, kind: type[T], normalize: Callable[[], Json] = dict) -> T:
    """Parse a body. If that fails, retry with `normalize`'s fields, reading "0.7" as a number."""
    try:
        return parse_body(raw, kind)
    except InvalidRequest:
        return parse_body(raw | normalize(), kind, strict=False)


def is_valid(kind: Any, value: object) -> bool:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        return False
    return True


def type_of(item: object) -> str:
    kind = item.get("type") if isinstance(item, dict) else None
    return kind if isinstance(kind, str) else ""


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def strip_opaque(value: Any) -> Any:
    """Remove nulls, opaque fields and base64 data, which would only cost tokens."""
    if isinstance(value, dict):
        kept = ((k, v) for k, v in value.items() if v is not None and not _OPAQUE.fullmatch(k))
        return {key: strip_opaque(item) for key, item in kept}
    if isinstance(value, list):
        return [strip_opaque(item) for item in value]
    encoded = isinstance(value, str) and _BASE64.fullmatch(value) and len(set(value[:512])) > 8
    return "[data left out]" if encoded else value


def readable_fields(item: Json, *exclude: str) -> Json:
    """Return an item's fields that a model can read, without `type` and those in `exclude`."""
    return dict(strip_opaque({k: v for k, v in item.items() if k not in ("type", *exclude)}))


def left_out_note(item: object, record: Record) -> str:
    """Record an item as left out, and return a note for the model with its readable fields."""
    if not (kind := type_of(item)) or not isinstance(item, dict):
        return as_text(item)
    name, fields = record.leave_out(kind), readable_fields(item)
    return f"[A `{name}` was left out.{f' It had: {as_text(fields)}' if fields else ''}]"


def part_as_text(part: Any, tag: str, text_types: tuple[str, ...], record: Record | None) -> Any:
    """Turn an invalid part into a text part of type `tag`.

    A string, or a part of one of `text_types`, keeps its text. Anything else becomes a note.
    """
    if isinstance(part, str):
        return {"type": tag, "text": part}
    if type_of(part) in text_types and isinstance(part.get("text"), str):
        return {"type": tag, "text": part["text"]}
    return {"type": tag, "text": left_out_note(part, record)} if record else part

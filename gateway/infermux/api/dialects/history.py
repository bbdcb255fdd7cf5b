"""What no model here can read, in an earlier turn or a tool's result, as text that any can.

An agent sends its history again with every turn, so refusing one block would end it for good.
"""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from infermux.core.dialect import parse_body
from infermux.core.errors import InvalidRequest
from infermux.core.record import Record

T = TypeVar("T")
Json = dict[str, Any]
# Fields that only their maker can read, or that differ from turn to turn.
_OPAQUE = re.compile(r"encrypted_.*|signature|fingerprint|cache_control|(.*_)?id|caller|status")
_ENCODED = re.compile(r"(data:[^,]{0,200},)?[A-Za-z0-9+/=_-]{512,}")


def parse_mended(raw: Json, kind: type[T], mend: Callable[[], Json]) -> T:
    """Only if it must, this reads "0.7" as a number, and takes the fields that `mend` gives."""
    try:
        return parse_body(raw, kind)
    except InvalidRequest:
        return parse_body(raw | mend(), kind, strict=False)


def is_a(kind: Any, value: object) -> bool:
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


def legible(value: Any) -> Any:
    """Without what would only cost tokens."""
    if isinstance(value, dict):
        kept = ((k, v) for k, v in value.items() if v is not None and not _OPAQUE.fullmatch(k))
        return {key: legible(item) for key, item in kept}
    if isinstance(value, list):
        return [legible(item) for item in value]
    encoded = isinstance(value, str) and _ENCODED.fullmatch(value) and len(set(value[:512])) > 8
    return "[data left out]" if encoded else value


def payload(item: Json, *besides: str) -> Json:
    """What an item says, beyond what it is."""
    return dict(legible({k: v for k, v in item.items() if k not in ("type", *besides)}))


def note(item: object, record: Record) -> str:
    """Says that an item was left out, with whatever of it can be read."""
    if not (kind := type_of(item)) or not isinstance(item, dict):
        return as_text(item)
    name, said = record.leave_out(kind), payload(item)
    return f"[A `{name}` was left out.{f' It had: {as_text(said)}' if said else ''}]"

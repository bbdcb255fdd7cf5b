"""Reading a request's body, as JSON or a form, within limits."""

import asyncio
import codecs
import contextlib
import io
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import multipart
from litestar.types import Receive, Scope

from infermux.core.errors import InvalidRequest, QueueFull, RequestTooLarge, quote
from infermux.core.jsontools import deeper_than
from infermux.core.limits import Limits
from infermux.core.record import Caller
from infermux.core.shares import KeyShares
from infermux.core.units import format_size

_SMALL_BODY_BYTES = 2**18
_PARSE_IN_THREAD_BYTES = 2**20
_MAX_FORM_FIELDS = 64
_STRINGS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
# An escaped backslash, a whole surrogate pair, or (captured) half of one.
_SURROGATES = re.compile(
    rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE
)


class Disconnected(Exception):
    """The client has left."""


class BodyBudget:
    """Bounds the bodies of all the requests in progress, each of which stays in memory."""

    def __init__(self) -> None:
        self._shares = KeyShares()

    @contextlib.contextmanager
    def account(self, caller: Caller, limits: Limits) -> Iterator[Callable[[int], None]]:
        """Yield a function that sets the bytes which one request holds, or raises `QueueFull`."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self._shares.add(caller, added := size - held)
            held = size
            # A small request gets through, so that large ones cannot lock everyone out.
            is_large = added > 0 and size > _SMALL_BODY_BYTES
            if is_large and self._shares.is_over(caller, int(limits.all_bodies), size):
                whose = "this key's share of " * caller.has_rivals
                raise QueueFull(
                    f"Requests in progress already hold {whose}{format_size(limits.all_bodies)}.",
                    "Retry, or raise `limits.all_bodies`.",
                )

        try:
            yield hold
        finally:
            self._shares.add(caller, -held)

    @contextlib.contextmanager
    def charging(self, receive: Receive, caller: Caller, limits: Limits) -> Iterator[Receive]:
        size = 0

        async def charged() -> Any:
            nonlocal size
            message: Any = await receive()
            hold(size := size + len(message.get("body", b"")))
            return message

        with self.account(caller, limits) as hold:
            yield charged


def header(scope: Scope, name: bytes) -> str:
    """Return a request header. Repeated headers are joined by commas, as HTTP specifies."""
    return b", ".join([value for key, value in scope["headers"] if key == name]).decode("latin-1")


async def read_json(scope: Scope, receive: Receive, limits: Limits) -> dict[str, Any]:
    data = await read_bytes(scope, receive, limits)
    if len(data) > _PARSE_IN_THREAD_BYTES:
        return await asyncio.to_thread(parse_json, data, limits)
    return parse_json(data, limits)


async def read_form(scope: Scope, receive: Receive, limits: Limits) -> dict[str, Any]:
    """Read a multipart form. `file` is bytes, and any other field is text."""
    data = await read_bytes(scope, receive, limits)
    return await asyncio.to_thread(parse_form, data, header(scope, b"content-type"))


def parse_form(data: bytes, content_type: str) -> dict[str, Any]:
    kind, options = multipart.parse_options_header(content_type)
    boundary, size = options.get("boundary", ""), len(data)
    fields: dict[str, list[bytes]] = {}
    try:
        if kind != "multipart/form-data":
            raise ValueError("its Content-Type is another")
        # With these limits, no part is spooled to disk.
        limits = {"part_limit": _MAX_FORM_FIELDS, "spool_limit": size, "memory_limit": size}
        for part in multipart.MultipartParser(io.BytesIO(data), boundary, **limits):
            # The values of a list, which repeats its name, are joined by commas.
            earlier = fields.get(part.name, []) if part.name.endswith("[]") else []
            fields[part.name] = [*earlier, part.raw]
        whole = {name: b",".join(values) for name, values in fields.items()}
        return {name: v if name == "file" else v.decode() for name, v in whole.items()}
    except ValueError as error:
        raise InvalidRequest(
            f"The body is not a multipart form ({quote(str(error))}).",
            "Send it as `curl -F file=@clip.wav -F model=NAME` does.",
        ) from None


async def read_bytes(scope: Scope, receive: Receive, limits: Limits) -> bytes:
    declared = next((int(v) for name, v in scope["headers"] if name == b"content-length"), 0)
    chunks: list[bytes] = []
    size, more = 0, True
    while more and max(size, declared) <= limits.body:
        message = await receive()
        if message["type"] != "http.request":
            raise Disconnected
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        more = message.get("more_body", False)
    if max(size, declared) > limits.body:
        raise RequestTooLarge(
            f"The request is larger than {format_size(limits.body)}.",
            "Send less, or raise `limits.body`.",
        )
    return b"".join(chunks)


def parse_json(data: bytes, limits: Limits) -> dict[str, Any]:
    depth, most = limits.json_depth, limits.json_values
    # Millions of tiny values take seconds to build, with every other request held up.
    if (
        len(data) > most
        and _count_values(data) > most
        and _count_values(_STRINGS.sub(b"", data)) > most
    ):
        raise RequestTooLarge(
            f"The request has more than {most} JSON values.",
            "Send less, or raise `limits.json_values`.",
        )
    try:
        body = _decode(data.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise _too_deep(depth) from None
    except ValueError as error:
        raise InvalidRequest(
            f"The body is not valid JSON ({error}).", "Send one JSON object, as UTF-8."
        ) from None
    if not isinstance(body, dict):
        raise InvalidRequest("The body is not a JSON object.", 'Send {"model": ..., ...}.')
    if deeper_than(body, depth):
        raise _too_deep(depth)
    return body


def _count_values(data: bytes) -> int:
    return data.count(b",") + data.count(b"[") + data.count(b"{")


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        # JavaScript cuts strings between the halves of an emoji. The half that is left stays in an
        # agent's history, so refusing it would end the conversation for good.
        return msgspec.json.decode(_SURROGATES.sub(lambda m: rb"\ufffd" if m[1] else m[0], data))


def _too_deep(depth: int) -> InvalidRequest:
    return InvalidRequest(
        f"The body nests more than {depth} levels deep.",
        "Flatten it, or raise `limits.json_depth`.",
    )

"""What a dialect provides. Everything between decoding and encoding is shared."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

import msgspec
from litestar.types import Receive, Scope
from msgspec import Struct

from infermux.api.body import read_json
from infermux.config.schema import Limits
from infermux.core.errors import InfermuxError
from infermux.core.events import Event
from infermux.core.operations import Task
from infermux.core.request import Request
from infermux.observability.record import Record


class Writer(Protocol):
    """Encodes one reply, either whole or as a stream."""

    def whole(self, events: Sequence[Event]) -> bytes: ...

    def begin(self) -> bytes: ...

    def event(self, event: Event) -> bytes: ...

    def keep_alive(self) -> bytes:
        """Something that the dialect's clients count as progress."""

    def end(self) -> bytes: ...

    def error(self, error: InfermuxError) -> bytes:
        """The last event of a stream that failed."""


def named_event(data: dict[str, Any]) -> bytes:
    """A server-sent event that is named for its `type`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), msgspec.json.encode(data))


class Call(Struct, frozen=True):
    """A decoded request: `n` choices for each of its prompts."""

    requests: tuple[Request, ...]
    n: int
    stream: bool
    writer: Writer


class TaskCall(Struct, frozen=True):
    """A decoded request that has one answer."""

    task: Task
    # Gives the reply's body. It may block.
    render: Callable[[Any], bytes]
    content_type: str = "application/json"


class CountCall(Struct, frozen=True):
    """A request whose prompt is only to be measured."""

    request: Request
    render: Callable[[int], bytes]


class Dialect(Struct, frozen=True):
    name: str
    decode: Callable[[dict[str, Any], Limits, Record], Call | TaskCall | CountCall]
    error_body: Callable[[InfermuxError], bytes]
    read: Callable[[Scope, Receive, Limits], Awaitable[dict[str, Any]]] = read_json

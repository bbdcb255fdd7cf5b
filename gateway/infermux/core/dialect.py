"""What dialects and operations provide. Everything between decoding and encoding is shared."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar

import msgspec
from msgspec import Struct

from infermux.core.errors import InfermuxError, InvalidRequest
from infermux.core.events import Event
from infermux.core.limits import Limits
from infermux.core.operations import Task
from infermux.core.record import Caller, Record
from infermux.core.request import Request

T = TypeVar("T")


class Writer(Protocol):
    """Encodes one reply, either whole or as a stream."""

    def whole(self, events: Sequence[Event]) -> bytes: ...

    def begin(self) -> bytes: ...

    def event(self, event: Event) -> bytes: ...

    def keep_alive(self) -> bytes:
        """Return bytes that keep the dialect's clients from timing out."""

    def end(self) -> bytes: ...

    def error(self, error: InfermuxError) -> bytes:
        """Return the last event of a stream that failed."""


class GenerateCall(Struct, frozen=True):
    """A decoded request: `n` choices for each of its prompts."""

    requests: tuple[Request, ...]
    n: int
    stream: bool
    writer: Writer
    # Awaited once the writer has made the reply's last bytes, and before the client gets them.
    save: Callable[[], Awaitable[None]] | None = None


class TaskCall(Struct, frozen=True):
    """A decoded request that has one answer."""

    task: Task
    # Encodes the answer as the reply's body. May block.
    render: Callable[[Any], bytes]
    content_type: str = "application/json"


class PieceWriter(Protocol):
    """Encodes an answer as its pieces come."""

    def piece(self, answer: Any) -> bytes: ...

    def end(self) -> bytes: ...

    def error(self, error: InfermuxError) -> bytes | None:
        """Return the last bytes of a stream that failed, or None to cut the connection."""


class StreamCall(Struct, frozen=True):
    """A decoded request whose answer is sent in pieces."""

    task: Task
    writer: PieceWriter
    content_type: str


class CountCall(Struct, frozen=True):
    """A request that only counts its prompt's tokens."""

    request: Request
    render: Callable[[int], bytes]


class LoadCall(Struct, frozen=True):
    """A request that only loads its model, or unloads it."""

    model: str
    unload: bool
    render: Callable[[], bytes]


Call = GenerateCall | TaskCall | StreamCall | CountCall | LoadCall


class Endpoint(Struct, frozen=True, kw_only=True):
    """A POST route that uses a model."""

    # The `api` label of its requests, in metrics and logs.
    name: str
    path: str
    summary: str = ""
    # Decodes the body, on the event loop. It may be a coroutine function, and raises
    # `InvalidRequest` to refuse the request.
    decode: Callable[[dict[str, Any], Limits, Record], Call | Awaitable[Call]]
    # True if the body is a multipart form, and not JSON.
    form: bool = False
    # The content type of its streams, if it has any.
    stream_type: str | None = None
    # The types that /schema gives for its body and its reply.
    body: Any = dict[str, Any]
    reply: Any = dict[str, Any]


class Resource(Struct, frozen=True, kw_only=True):
    """A route that reads or deletes what a dialect has stored, and uses no model."""

    method: Literal["GET", "DELETE"]
    # The path has one parameter, `{id}`.
    path: str
    summary: str = ""
    # Takes the id, the query and the caller, and returns a JSON value. It runs on the event loop,
    # and may be a coroutine function.
    answer: Callable[[str, Mapping[str, str], Caller], Any]


class Dialect(Struct, frozen=True, kw_only=True):
    """An API that clients speak."""

    name: str
    endpoints: tuple[Endpoint, ...]
    # Encodes an error on the dialect's paths and any below them. The default is OpenAI's shape.
    error_body: Callable[[InfermuxError], bytes] | None = None
    # A path below which `error_body` applies, even where there is no endpoint.
    root: str | None = None
    resources: tuple[Resource, ...] = ()
    # Deletes the dialect's expired data. The gateway awaits it at start-up, and every hour.
    expire: Callable[[], Awaitable[None]] | None = None


class OperationSpec(Struct, frozen=True, kw_only=True):
    """Something that models can be asked to do."""

    # Used in `Capabilities.operations`, in a variant's `task`, and as the model's method name.
    name: str
    # The types of that method's argument and result.
    task: type
    answer: type
    # The operation's own routes, with errors in OpenAI's shape. Any dialect may also use it.
    endpoints: tuple[Endpoint, ...] = ()
    # The operation's name in messages. The default is its first route's path.
    title: str = ""
    # Takes a task and its answer, and returns whether the answer is complete and has only finite
    # numbers. It is not called for the pieces of a stream.
    is_sound: Callable[[Any, Any], bool] | None = None

    @property
    def label(self) -> str:
        return self.title or (self.endpoints[0].path if self.endpoints else self.name)


def parse_body(body: dict[str, Any], kind: type[T], *, strict: bool = True) -> T:
    """Convert a body to `kind`, or raise an `InvalidRequest` that names the wrong field."""
    try:
        return msgspec.convert(body, kind, strict=strict)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).rpartition(" - at `$")
        param = where.strip(".`") if problem else None
        subject = f"`{param}` is" if param else "The request is"
        raise InvalidRequest(
            f"{subject} not valid: {(problem or where)[:200]}.",
            "See /schema for what it takes.",
            param=param,
        ) from None

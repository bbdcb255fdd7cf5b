"""The step that replaces the media and the files that a client sent with checked bytes and text."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from msgspec import Struct, structs

from infermux.core.errors import InfermuxError, UnsupportedModality
from infermux.core.limits import Limits
from infermux.core.operations import Task
from infermux.core.record import Record
from infermux.core.request import Media, Modality, Request, Text
from infermux.media.cache import held_bytes
from infermux.media.loader import MOST_FILES, Loader, Parts, Source

_NAMES = {"image": "An image", "audio": "A sound", "video": "A video", "document": "A file"}
_ONLY_AS_IMAGES = {"video": "A video is", "scan": "A PDF with no text is"}
# Items are tried a few at a time, so that no more is decoded than the request may hold.
_AT_ONCE = 8


async def with_media(loader: Loader, request: Request, limits: Limits, record: Record) -> Request:
    return await _with_loaded(loader, request, _NAMES, limits, record)


async def with_files(loader: Loader, request: Request, limits: Limits, record: Record) -> Request:
    """Only videos and documents, without which a prompt's length cannot even be guessed."""
    return await _with_loaded(loader, request, ("video", "document"), limits, record)


async def _with_loaded(
    loader: Loader, request: Request, kinds: Collection[str], limits: Limits, record: Record
) -> Request:
    """An item of its history that cannot be loaded gives way to a note."""
    if not (given := [item for item in request.media() if item.modality in kinds]):
        return request
    with _loading(record):
        try:
            loaded = await loader.load_parts(
                [_source(item, record) for item in given], record.leave_out
            )
        except InfermuxError:
            demanded = sum(item.modality in kinds for item in _demanded(request))
            if not (count := len(given) - demanded):
                raise
            own = await loader.load_parts(
                [_source(item, record) for item in given[count:]], record.leave_out
            )
            loaded = [*await _those_that_load(loader, given[:count], own, limits, record), *own]
    remaining = iter(loaded)

    def parts_of(item: Media) -> Parts:
        if item.modality not in kinds:
            return (item,)
        first, *rest = parts = tuple(_salted(part, record) for part in next(remaining))
        if item.name and isinstance(first, Text):
            return Text(f"{item.name}\n{first.text}"), *rest
        return parts

    return structs.replace(request, messages=_mapped(request.messages, parts_of))


def _salted(part: Text | Media, record: Record) -> Text | Media:
    private = record.cache_salt and isinstance(part, Media)
    return structs.replace(part, cache_salt=record.cache_salt) if private else part


@contextlib.contextmanager
def _loading(record: Record) -> Iterator[None]:
    began, record.waiting_for = time.monotonic(), lambda: "media"
    try:
        yield
    finally:
        record.waiting_for = None
        record.waited("media", began, time.monotonic())


async def _those_that_load(
    loader: Loader, items: list[Media], besides: list[Parts], limits: Limits, record: Record
) -> list[Parts]:
    """The newest are kept, if there is no room for all."""

    async def attempt(item: Media) -> Parts:
        try:
            return (await loader.load_parts([_source(item, record)], record.leave_out))[0]
        except InfermuxError as error:
            return (_note(item, f"it could not be loaded ({error.code})", record),)

    found: list[Parts] = []
    places = limits.media_items - sum(map(_places, besides))
    room = limits.media_decoded - sum(map(held_bytes, besides))
    newest = items[::-1]
    for start in range(0, len(newest), _AT_ONCE):
        group = newest[start : start + _AT_ONCE]
        hopeful = min(places, room) >= 0 and start < limits.media_items + MOST_FILES
        tried = await asyncio.gather(*map(attempt, group)) if hopeful else ()
        for item, loaded in zip(group, tried or [()] * len(group), strict=True):
            places, room = (
                places - max(_places(loaded), item.modality != "document"),
                room - held_bytes(loaded),
            )
            fits = loaded and min(places, room) >= 0
            found.append(
                loaded if fits else (_note(item, "the conversation has too many", record),)
            )
    return found[::-1]


def _places(parts: Parts) -> int:
    return sum(isinstance(part, Media) for part in parts)


def explained(error: UnsupportedModality, request: Request) -> UnsupportedModality:
    """A client that sent no image is told where one came from."""
    for item in _demanded(request):
        if subject := _ONLY_AS_IMAGES.get(item.taken_from or ""):
            cause = f"{subject} given to a model as images. {error.cause}"
            return UnsupportedModality(cause, error.remedy, param=error.param)
    return error


def lighter(request: Request) -> list[frozenset[Modality]]:
    """The sets of modalities that only its history has, from the smallest."""
    if not (given := request.media()):
        return []
    kinds: set[Modality] = {item.seen_as for item in given}
    kinds -= {item.seen_as for item in _demanded(request)}
    return (
        list(dict.fromkeys(map(frozenset, (*([k] for k in sorted(kinds)), kinds)))) if kinds else []
    )


def without(request: Request, kinds: frozenset[Modality], record: Record) -> Request:
    def shown(item: Media) -> Media | Text:
        return _note(item, "this model takes none", record) if item.modality in kinds else item

    return structs.replace(request, messages=_mapped(request.messages, shown)) if kinds else request


def _demanded(request: Request) -> list[Media]:
    """Those of the user's latest turn, which may be several messages."""
    start = len(messages := request.messages)
    while start and messages[start - 1].role in ("user", "system"):
        start -= 1
    # Some agents put a tool's images in a user's message after its result.
    start += start > 0 and messages[start - 1].role == "tool"
    parts = (part for message in messages[start:] for part in message.parts)
    # A text model can still be asked about a PDF that has a picture for one of its pages.
    return [part for part in parts if isinstance(part, Media) and part.taken_from != "page"]


def _note(item: Media, why: str, record: Record) -> Text:
    record.leave_out(item.modality)
    return Text(f"[{_NAMES[item.modality]} was left out: {why}.]")


async def task_with_media(loader: Loader, task: Task, record: Record) -> tuple[Task, list[Media]]:
    """The task, and the items that it now holds, however deep in it they were."""
    sources: list[Source] = []
    _mapped(task, lambda item: sources.append(_source(item, record)))
    if not sources:
        return task, []
    with _loading(record):
        remaining = iter(loaded := await loader.load(sources, record.leave_out))
    return _mapped(task, lambda _: next(remaining)), loaded


def _mapped(value: Any, change: Callable[[Media], object]) -> Any:
    """A copy in which `change` has been applied to each item of media.

    In a sequence, it may give a tuple of parts to stand in an item's place.
    """
    if isinstance(value, str | Text):
        return value
    if isinstance(value, Media):
        return change(value)
    if isinstance(value, Struct):
        return structs.replace(value, **_mapped(structs.asdict(value), change))
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    # A list of token ids or of texts may be long.
    if type(value) in (tuple, list) and not set(map(type, value)) <= {int, str}:
        found: list[object] = []
        for item in value:
            changed = _mapped(item, change)
            found += changed if isinstance(item, Media) and type(changed) is tuple else [changed]
        return type(value)(found)
    return value


def _source(item: Media, record: Record) -> Source:
    data = item.data if item.link is None and item.base64 is None else None
    sender = record.caller.identity if record.caller.has_rivals else None
    return Source(
        item.modality, item.param, item.link, item.base64, data, record.cache_salt, sender
    )

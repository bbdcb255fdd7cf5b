"""The step that replaces the media and the files that a client sent with checked bytes and text."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Container, Iterator
from typing import Any

from msgspec import Struct, structs

from infermux.core.errors import InfermuxError, UnsupportedModality
from infermux.core.history import latest_turn_start
from infermux.core.limits import Limits
from infermux.core.operations import Task
from infermux.core.record import Record
from infermux.core.request import Media, Modality, Request, Text
from infermux.media.cache import held_bytes
from infermux.media.loader import MAX_FILES, MediaLoader, MediaSource, Parts

_NAMES = {"image": "An image", "audio": "A sound", "video": "A video", "document": "A file"}
_ONLY_AS_IMAGES = {"video": "A video is", "scan": "A PDF with no text is"}
# Items are tried a few at a time, so that no more is decoded than the request may hold.
_BATCH_SIZE = 8


async def with_media(
    loader: MediaLoader,
    request: Request,
    limits: Limits,
    record: Record,
    kinds: Container[str] = _NAMES,
) -> Request:
    """Load a request's media. An item of its history that cannot be loaded becomes a note."""
    if not (given := [item for item in request.media() if item.modality in kinds]):
        return request
    with _loading(record):
        try:
            loaded = await _load(loader, given, record)
        except InfermuxError:
            demanded = sum(item.modality in kinds for item in _in_latest_turn(request))
            if not (count := len(given) - demanded):
                raise
            latest = await _load(loader, given[count:], record)
            loaded = await _load_history(loader, given[:count], latest, limits, record) + latest
    remaining = iter(loaded)

    def parts_of(item: Media) -> Parts:
        if item.modality not in kinds:
            return (item,)
        first, *rest = parts = tuple(_salted(part, record) for part in next(remaining))
        if item.name and isinstance(first, Text):
            return Text(f"{item.name}\n{first.text}"), *rest
        return parts

    return structs.replace(request, messages=_map_media(request.messages, parts_of))


async def _load(loader: MediaLoader, items: list[Media], record: Record) -> list[Parts]:
    return await loader.load_parts([_source(item, record) for item in items], record.leave_out)


def _salted(part: Text | Media, record: Record) -> Text | Media:
    private = record.cache_salt and isinstance(part, Media)
    return structs.replace(part, cache_salt=record.cache_salt) if private else part


@contextlib.contextmanager
def _loading(record: Record) -> Iterator[None]:
    began = time.monotonic()
    try:
        with record.waiting("media"):
            yield
    finally:
        record.waited("media", began, time.monotonic())


async def _load_history(
    loader: MediaLoader, items: list[Media], latest: list[Parts], limits: Limits, record: Record
) -> list[Parts]:
    """Load the items that fit within the limits, newest first. The others become notes."""

    async def attempt(item: Media) -> Parts:
        try:
            return (await _load(loader, [item], record))[0]
        except InfermuxError as error:
            return (_note(item, f"it could not be loaded ({error.code})", record),)

    found: list[Parts] = []
    places = limits.media_items - sum(map(_count_media, latest))
    room = limits.media_decoded - sum(map(held_bytes, latest))
    newest = items[::-1]
    for start in range(0, len(newest), _BATCH_SIZE):
        group = newest[start : start + _BATCH_SIZE]
        has_room = min(places, room) >= 0 and start < limits.media_items + MAX_FILES
        tried = await asyncio.gather(*map(attempt, group)) if has_room else ()
        for item, loaded in zip(group, tried or [()] * len(group), strict=True):
            places -= max(_count_media(loaded), item.modality != "document")
            room -= held_bytes(loaded)
            if loaded and min(places, room) >= 0:
                found.append(loaded)
            else:
                found.append((_note(item, "the conversation has too many", record),))
    return found[::-1]


def _count_media(parts: Parts) -> int:
    return sum(isinstance(part, Media) for part in parts)


def explain_images(error: UnsupportedModality, request: Request) -> UnsupportedModality:
    """Add to the error that a video or a scanned PDF became images, if one did."""
    for item in _in_latest_turn(request):
        if subject := _ONLY_AS_IMAGES.get(item.taken_from or ""):
            cause = f"{subject} given to a model as images. {error.cause}"
            return UnsupportedModality(cause, error.remedy, param=error.param)
    return error


def droppable_modalities(request: Request) -> list[frozenset[Modality]]:
    """List the sets of modalities that only the history has: each alone, and then all."""
    kinds: set[Modality] = {item.seen_as for item in request.media()}
    kinds -= {item.seen_as for item in _in_latest_turn(request)}
    singles = [frozenset([kind]) for kind in sorted(kinds)]
    return [*singles, frozenset(kinds)] if len(kinds) > 1 else singles


def without(request: Request, kinds: frozenset[Modality], record: Record) -> Request:
    def shown(item: Media) -> Media | Text:
        return _note(item, "this model takes none", record) if item.modality in kinds else item

    return structs.replace(request, messages=_map_media(request.messages, shown))


def _in_latest_turn(request: Request) -> list[Media]:
    start = latest_turn_start([message.role for message in request.messages])
    parts = (part for message in request.messages[start:] for part in message.parts)
    # A text model can still be asked about a PDF that has a picture for one of its pages.
    return [part for part in parts if isinstance(part, Media) and part.taken_from != "page"]


def _note(item: Media, why: str, record: Record) -> Text:
    record.leave_out(item.modality)
    return Text(f"[{_NAMES[item.modality]} was left out: {why}.]")


async def task_with_media(
    loader: MediaLoader, task: Task, record: Record
) -> tuple[Task, list[Media]]:
    """Load the media at any depth of a task. Returns the new task, and the loaded items."""
    sources: list[MediaSource] = []
    _map_media(task, lambda item: sources.append(_source(item, record)))
    if not sources:
        return task, []
    with _loading(record):
        remaining = iter(loaded := await loader.load(sources, record.leave_out))
    return _map_media(task, lambda _: next(remaining)), loaded


def _map_media(value: Any, change: Callable[[Media], object]) -> Any:
    """Copy a value, applying `change` to each item of media.

    In a sequence, `change` may return a tuple of parts to take an item's place.
    """
    if isinstance(value, str | Text):
        return value
    if isinstance(value, Media):
        return change(value)
    if isinstance(value, Struct):
        return structs.replace(value, **_map_media(structs.asdict(value), change))
    if isinstance(value, dict):
        return {key: _map_media(item, change) for key, item in value.items()}
    # A list of token ids or of texts may be long.
    if type(value) in (tuple, list) and not set(map(type, value)) <= {int, str}:
        found: list[object] = []
        for item in value:
            changed = _map_media(item, change)
            found += changed if isinstance(item, Media) and type(changed) is tuple else [changed]
        return type(value)(found)
    return value


def _source(item: Media, record: Record) -> MediaSource:
    data = item.data if item.link is None and item.base64 is None else None
    sender = record.caller.identity if record.caller.has_rivals else None
    return MediaSource(
        item.modality, item.param, item.link, item.base64, data, record.cache_salt, sender
    )

"""The step that replaces what a client sent for an image or a sound with checked bytes."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct, structs

from infermux.core.errors import InfermuxError
from infermux.core.limits import Limits
from infermux.core.operations import Task
from infermux.core.record import Record
from infermux.core.request import Media, Modality, Request, Text
from infermux.media.loader import Loader, Source

_NAMES = {"image": "An image", "audio": "A sound"}
# Items are tried a few at a time, so that no more is decoded than the request may hold.
_AT_ONCE = 8


async def with_media(loader: Loader, request: Request, limits: Limits, record: Record) -> Request:
    """An item of its history that cannot be loaded gives way to a note."""
    if not (given := request.media()):
        return request
    loaded: Sequence[Media | Text]
    try:
        loaded = await loader.load([_source(item) for item in given])
    except InfermuxError:
        if not (count := len(given) - len(_demanded(request))):
            raise
        own = await loader.load([_source(item) for item in given[count:]])
        loaded = [*await _those_that_load(loader, given[:count], own, limits, record), *own]
    remaining = iter(loaded)
    return structs.replace(request, messages=_mapped(request.messages, lambda _: next(remaining)))


async def _those_that_load(
    loader: Loader, items: list[Media], besides: list[Media], limits: Limits, record: Record
) -> list[Media | Text]:
    """The newest are kept, if there is no room for all."""

    async def attempt(item: Media) -> Media | Text:
        try:
            return (await loader.load([_source(item)]))[0]
        except InfermuxError as error:
            return _note(item, f"it could not be loaded ({error.code})", record)

    found: list[Media | Text] = []
    places = limits.media_items - len(besides)
    room = limits.media_decoded - sum(len(item.data) for item in besides)
    newest = items[::-1]
    for start in range(0, len(newest), _AT_ONCE):
        group = newest[start : start + _AT_ONCE]
        tried = await asyncio.gather(*map(attempt, group)) if min(places, room) > 0 else ()
        for item, loaded in itertools.zip_longest(group, tried):
            places, room = places - 1, room - len(getattr(loaded, "data", b""))
            if loaded is None or min(places, room) < 0:
                found.append(_note(item, "the conversation has too many", record))
            else:
                found.append(loaded)
    return found[::-1]


def lighter(request: Request) -> list[frozenset[Modality]]:
    """The sets of modalities that only its history has, from the smallest."""
    if not (given := request.media()):
        return []
    kinds: set[Modality] = {item.modality for item in given}
    kinds -= {item.modality for item in _demanded(request)}
    return (
        list(dict.fromkeys(map(frozenset, (*([k] for k in sorted(kinds)), kinds)))) if kinds else []
    )


def without(request: Request, kinds: frozenset[Modality], record: Record) -> Request:
    def shown(item: Media) -> Media | Text:
        return _note(item, "this model takes none", record) if item.modality in kinds else item

    return structs.replace(request, messages=_mapped(request.messages, shown)) if kinds else request


def _demanded(request: Request) -> list[Media]:
    """Those of the turn that a user has just written. Some agents put a tool's in one after it."""
    *earlier, last = request.messages
    if last.role != "user" or (earlier and earlier[-1].role == "tool"):
        return []
    return [part for part in last.parts if isinstance(part, Media)]


def _note(item: Media, why: str, record: Record) -> Text:
    record.leave_out(item.modality)
    return Text(f"[{_NAMES[item.modality]} was left out: {why}.]")


async def task_with_media(loader: Loader, task: Task) -> tuple[Task, list[Media]]:
    """The task, and the items that it now holds, however deep in it they were."""
    sources: list[Source] = []
    _mapped(task, lambda item: sources.append(_source(item)))
    if not sources:
        return task, []
    remaining = iter(loaded := await loader.load(sources))
    return _mapped(task, lambda _: next(remaining)), loaded


def _mapped(value: Any, change: Callable[[Media], object]) -> Any:
    """A copy in which `change` has been applied to each item of media."""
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
        return type(value)(_mapped(item, change) for item in value)
    return value


def _source(item: Media) -> Source:
    data = item.data if item.link is None and item.base64 is None else None
    return Source(item.modality, item.param, item.link, item.base64, data)

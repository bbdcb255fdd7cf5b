"""The step that replaces what a client sent for an image or a sound with checked bytes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import structs

from infermux.core.request import Media, Request, ToolResult
from infermux.media.loader import Loader, Source


async def load(loader: Loader, given: Sequence[Media]) -> list[Media]:
    return await loader.load([_source(item) for item in given])


async def with_media(loader: Loader, request: Request) -> Request:
    if not (given := request.media()):
        return request
    loaded = iter(await load(loader, given))
    messages = (structs.replace(m, parts=_replaced(m.parts, loaded)) for m in request.messages)
    return structs.replace(request, messages=tuple(messages))


def _source(item: Media) -> Source:
    data = item.data if item.link is None and item.base64 is None else None
    return Source(item.modality, item.param, item.link, item.base64, data)


def _replaced(parts: Iterable[object], loaded: Iterator[Media]) -> tuple[Any, ...]:
    found = []
    for part in parts:
        if isinstance(part, ToolResult):
            part = structs.replace(part, parts=_replaced(part.parts, loaded))
        found.append(next(loaded) if isinstance(part, Media) else part)
    return tuple(found)

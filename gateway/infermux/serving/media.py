"""The step that replaces what a client sent for an image or a sound with checked bytes."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct, structs

from infermux.core.operations import Task
from infermux.core.request import Media, Request, Text
from infermux.media.loader import Loader, Source


async def with_media(loader: Loader, request: Request) -> Request:
    if not (given := request.media()):
        return request
    loaded = iter(await loader.load([_source(item) for item in given]))
    return structs.replace(request, messages=_mapped(request.messages, lambda _: next(loaded)))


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

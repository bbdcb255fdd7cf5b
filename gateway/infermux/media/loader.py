"""From what a request names to the checked bytes that an engine gets."""

import asyncio
import contextlib
import hashlib
import importlib
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar
from weakref import WeakValueDictionary

from msgspec import Struct

from infermux.core.errors import (
    InfermuxError,
    MediaFetchFailed,
    MediaInvalid,
    MediaNotAllowed,
    RequestTooLarge,
    ShuttingDown,
)
from infermux.core.limits import MediaLimits
from infermux.core.request import Media, Text
from infermux.media import child, files, inline
from infermux.media.cache import Cache, Decoded, Extracted, Result
from infermux.media.links import WebLink, parse_link
from infermux.media.policy import Policy
from infermux.media.settings import MediaSettings, check_decoded, check_items, check_size

if TYPE_CHECKING:
    from infermux.media.fetch import Resolver

T = TypeVar("T")
Kind = Literal["image", "audio", "video", "document"]
Parts = tuple[Text | Media, ...]
LeaveOut = Callable[[str], object]

# What `on_fetch` is called with.
OUTCOMES = ("fetched", "cached", "refused", "too_large", "failed", "cancelled")
ITEMS_AT_ONCE = 4
MOST_FILES = 1024
# For all requests together. These bound memory: a download keeps its place until it is decoded.
DOWNLOADS = 16
DECODERS = 2
# The most items that one key may have in progress, over all its requests, if there are other keys.
ITEMS_PER_KEY = 4


class Source(Struct, frozen=True):
    """An item as a client gave it: as one of `link`, `base64` and `data`."""

    modality: Kind
    # The field of the request, for messages.
    param: str
    link: str | None = None
    base64: str | None = None
    data: bytes | None = None
    # What is cached for one is not used for another.
    tenant: str = ""
    # The key that sent it, if other keys must be left their share of downloads and decoders.
    sender: bytes | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in (self.link, self.base64, self.data)) != 1:
            raise TypeError("A source takes exactly one of link, base64 and data.")


class _Key(Struct, frozen=True):
    modality: Kind
    # What was hashed. The same bytes mean one thing as a file and another as base64.
    form: Literal["link", "path", "base64", "bytes"]
    digest: bytes
    tenant: str


class _Item(Struct, frozen=True):
    key: _Key
    origin: WebLink | Path | str | bytes
    param: str


class _Rules(Struct, frozen=True):
    """One config and what was loaded under it. A request keeps the one that it began with."""

    settings: MediaSettings
    limits: MediaLimits
    policy: Policy
    cache: Cache


class Loader:
    def __init__(
        self,
        settings: MediaSettings,
        limits: MediaLimits,
        *,
        on_fetch: Callable[[str], None] | None = None,
        resolver: "Resolver | None" = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._rules = _Rules(settings, limits, Policy(settings), Cache(settings.cache))
        self._report = on_fetch or (lambda outcome: None)
        self._resolver = resolver
        self._tls = tls
        self._downloads = asyncio.Semaphore(DOWNLOADS)
        self._items_by_key: WeakValueDictionary[bytes, asyncio.Semaphore] = WeakValueDictionary()
        # Apart, so that a refusal or a cached item never waits for a decoder.
        self._checkers = ThreadPoolExecutor(2, "infermux-media-check")
        self._decoders = ThreadPoolExecutor(DECODERS, "infermux-media-decode")

    def configure(self, settings: MediaSettings, limits: MediaLimits) -> None:
        """Any change empties the cache. After a ConfigError, nothing has changed."""
        old = self._rules
        same = settings == old.settings and all(
            getattr(limits, name) == getattr(old.limits, name)
            for name in MediaLimits.__struct_fields__
        )
        cache = old.cache if same else Cache(settings.cache)
        self._rules = _Rules(settings, limits, Policy(settings), cache)

    async def aclose(self) -> None:
        self._checkers.shutdown(wait=False)
        self._decoders.shutdown(wait=False)

    async def load(self, sources: Sequence[Source], leave_out: LeaveOut = len) -> list[Media]:
        """For images and sounds, each of which stays one item."""
        loaded = await self.load_parts(sources, leave_out)
        items = [[part for part in parts if isinstance(part, Media)] for parts in loaded]
        if any(pages[1:] for pages in items):
            leave_out("image_pages")
        return [pages[0] for pages in items]

    async def load_parts(self, sources: Sequence[Source], leave_out: LeaveOut = len) -> list[Parts]:
        """What each item of one request holds, in order. The first failure stops the rest.

        `leave_out` is called with the name of whatever a file has that its parts do not.
        """
        if not sources:
            return []
        rules = self._rules
        # A file counts by its pictures, which are known only once it has been read.
        files_given = sum(source.modality == "document" for source in sources)
        check_items(len(sources) - files_given, rules.limits, "The request has")
        if files_given > MOST_FILES:
            cause = f"The request has {files_given:,} files, and the limit is {MOST_FILES:,}."
            raise RequestTooLarge(cause, "Send fewer.")
        try:
            items = await _run(self._checkers, lambda: [_check(s, rules) for s in sources])
        except MediaNotAllowed:
            self._report("refused")
            raise
        share = asyncio.Semaphore(ITEMS_PER_KEY)
        if (sender := sources[0].sender) is not None:
            share = self._items_by_key.setdefault(sender, share)
        loaded = await self._load_distinct(items, rules, share)
        found = [loaded[item.key].parts for item in items]
        count = sum(isinstance(part, Media) for parts in found for part in parts)
        if (excess := count - rules.limits.media_items) > 0:
            found, dropped = _without_last_pages(found, excess)
            check_items(count - dropped, rules.limits, "With its frames and pages, the request has")
            leave_out("pdf_images")
        for name in sorted({name for decoded in loaded.values() for name in decoded.left_out}):
            leave_out(name)
        return found

    async def _load_distinct(
        self, items: list[_Item], rules: _Rules, share: asyncio.Semaphore
    ) -> dict[_Key, Decoded | Extracted]:
        repeats: dict[_Key, list[_Item]] = {}
        for item in items:
            repeats.setdefault(item.key, []).append(item)
        waiting = iter(repeats.values())
        loaded: dict[_Key, Decoded | Extracted] = {}
        total = 0

        async def work() -> None:
            nonlocal total
            for same in waiting:
                with _blaming(same[0].param):
                    async with share:
                        decoded = await self._load_one(same[0], rules)
                    if isinstance(decoded, InfermuxError):
                        raise decoded.fresh()
                    # An engine unpacks every repeat.
                    total += decoded.size * len(same)
                    check_decoded(total, rules.limits)
                loaded[same[0].key] = decoded

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(ITEMS_AT_ONCE, len(repeats))):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return loaded

    async def _load_one(self, item: _Item, rules: _Rules) -> Result:
        origin, modality, tenant = item.origin, item.key.modality, item.key.tenant
        if isinstance(origin, str | bytes):
            return await self._decode(item.key, origin, rules)
        if decoded := rules.cache.get(item.key):
            self._report("cached")
            return decoded
        async with self._downloads:
            if isinstance(origin, WebLink):
                data = await self._download(origin, rules)
            else:
                limit = rules.limits.media_size
                data = await _run(self._decoders, lambda: files.read(origin, limit))
            content = await _run(self._checkers, lambda: _key(modality, "bytes", data, tenant))
            decoded = await self._decode(content, data, rules)
        # A file is read every time, since it may have changed.
        if isinstance(origin, WebLink) and not isinstance(decoded, InfermuxError):
            rules.cache.point(item.key, content, rules.settings.cache_time)
        return decoded

    async def _download(self, link: WebLink, rules: _Rules) -> bytes:
        from infermux.media.fetch import download

        limit = rules.limits.media_size
        try:
            data = await download(
                link, rules.policy, rules.settings, limit, self._resolver, self._tls
            )
        except (InfermuxError, asyncio.CancelledError) as error:
            self._report(_FAILURES.get(type(error), "cancelled"))
            raise
        self._report("fetched")
        return data

    async def _decode(self, key: _Key, content: str | bytes, rules: _Rules) -> Result:
        if decoded := rules.cache.get(key):
            return decoded
        abandoned = threading.Event()
        try:
            decoded = await _run(
                self._decoders, lambda: _convert(key.modality, content, rules.limits, abandoned)
            )
        except (MediaInvalid, RequestTooLarge) as error:
            decoded = error.fresh()
        finally:
            abandoned.set()
        rules.cache.put(key, decoded)
        return decoded


_FAILURES: dict[type, str] = {
    MediaNotAllowed: "refused",
    RequestTooLarge: "too_large",
    MediaFetchFailed: "failed",
}


def _without_last_pages(found: list[Parts], excess: int) -> tuple[list[Parts], int]:
    """Drop up to so many images of pages, from PDFs that have text too. Gives how many."""
    pages = [
        (number, at)
        for number, parts in enumerate(found)
        for at, part in enumerate(parts)
        if isinstance(part, Media) and part.taken_from == "page"
    ]
    dropped = set(pages[-excess:])
    kept = [
        tuple(part for at, part in enumerate(parts) if (number, at) not in dropped)
        for number, parts in enumerate(found)
    ]
    return kept, len(dropped)


def _check(source: Source, rules: _Rules) -> _Item:
    """All that can be refused without fetching or decoding."""
    modality, param, tenant = source.modality, source.param, source.tenant
    with _blaming(param):
        if source.data is not None:
            check_size(len(source.data), rules.limits.media_size)
            return _Item(_key(modality, "bytes", source.data, tenant), source.data, param)
        if source.link is None or inline.is_data_url(source.link) or inline.is_bare(source.link):
            text = source.link or source.base64 or ""
            return _Item(_Key(modality, "base64", inline.digest(text), tenant), text, param)
        link = parse_link(source.link)
        if isinstance(link, Path):
            path = rules.policy.locate(link)
            return _Item(_key(modality, "path", bytes(path), tenant), path, param)
        rules.policy.check_host(link.host)
        # Here, because importing aiohttp would stall the event loop.
        importlib.import_module("infermux.media.fetch")
        return _Item(_key(modality, "link", repr(link).encode(), tenant), link, param)


def _key(modality: Kind, form: Literal["link", "path", "bytes"], data: bytes, tenant: str) -> _Key:
    return _Key(modality, form, hashlib.sha256(data).digest(), tenant)


def _convert(
    modality: Kind, content: str | bytes, limits: MediaLimits, abandoned: threading.Event
) -> Decoded | Extracted:
    data = inline.decode(content, limits.media_size) if isinstance(content, str) else content
    if not data and modality != "document":
        raise MediaInvalid("it is empty.", f"Send the {modality} itself.")
    if modality == "image":
        from infermux.media import images

        return images.load(data, limits, abandoned)
    if modality == "video":
        return child.extract("video", data, limits, abandoned)
    if modality == "document":
        from infermux.media import documents

        return documents.decode(data, limits, abandoned)
    from infermux.media import audio

    return audio.decode(data, limits, abandoned)


async def _run(threads: Executor, work: Callable[[], T]) -> T:
    try:
        running = threads.submit(work)
    except RuntimeError:
        raise ShuttingDown("The gateway is shutting down.", "Retry.") from None
    return await asyncio.wrap_future(running)


@contextlib.contextmanager
def _blaming(param: str) -> Iterator[None]:
    """Put the request's field in front of an error's cause."""
    try:
        yield
    except (MediaNotAllowed, MediaInvalid, MediaFetchFailed, RequestTooLarge) as error:
        raise type(error)(f"`{param}`: {error.cause}", error.remedy, param=param) from None

"""Turns the media that a request names into the checked bytes that an engine gets."""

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
from infermux.media.cache import Decoded, DecodeResult, MediaCache
from infermux.media.links import WebLink, parse_link
from infermux.media.policy import MediaPolicy
from infermux.media.settings import (
    MediaSettings,
    check_decoded,
    check_items,
    check_size,
    limit_values,
)

if TYPE_CHECKING:
    from infermux.media.fetch import Resolver

T = TypeVar("T")
Kind = Literal["image", "audio", "video", "document"]
Parts = tuple[Text | Media, ...]
LeaveOut = Callable[[str], object]
_KeyForm = Literal["link", "path", "base64", "bytes"]

MAX_FILES = 1024
MAX_ITEMS_AT_ONCE = 4
# Shared by all requests. These bound memory: a download keeps its slot until it is decoded.
MAX_DOWNLOADS = 16
DECODER_THREADS = 2
# The most items in progress for one API key, over all its requests, if there are other keys.
MAX_ITEMS_PER_KEY = 4
# The outcome that `on_fetch` is given for a download that raises each error.
_OUTCOMES_BY_ERROR: dict[type, str] = {
    MediaNotAllowed: "refused",
    RequestTooLarge: "too_large",
    MediaFetchFailed: "failed",
}


class MediaSource(Struct, frozen=True):
    """One media item as a client sent it: exactly one of `link`, `base64` and `data` is set."""

    modality: Kind
    # The request field that the item came from, for error messages.
    param: str
    link: str | None = None
    base64: str | None = None
    data: bytes | None = None
    # Tenants do not share cache entries.
    tenant: str = ""
    # Identifies the sender's API key, if other keys must be left a share of downloads and decoders.
    sender: bytes | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in (self.link, self.base64, self.data)) != 1:
            raise TypeError("A source takes exactly one of link, base64 and data.")


class _CacheKey(Struct, frozen=True):
    modality: Kind
    # What was hashed. The same bytes mean one thing as a file and another as base64.
    form: _KeyForm
    digest: bytes
    tenant: str


class _CheckedItem(Struct, frozen=True):
    key: _CacheKey
    origin: WebLink | Path | str | bytes
    param: str


class _Rules(Struct, frozen=True):
    """One config, and the cache filled under it. A request keeps these through a reload."""

    settings: MediaSettings
    limits: MediaLimits
    policy: MediaPolicy
    cache: MediaCache


class MediaLoader:
    def __init__(
        self,
        settings: MediaSettings,
        limits: MediaLimits,
        *,
        on_fetch: Callable[[str], None] | None = None,
        resolver: "Resolver | None" = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._rules = _Rules(settings, limits, MediaPolicy(settings), MediaCache(settings.cache))
        self._on_fetch = on_fetch or (lambda outcome: None)
        self._resolver = resolver
        self._tls = tls
        self._downloads = asyncio.Semaphore(MAX_DOWNLOADS)
        self._slots_by_key: WeakValueDictionary[bytes, asyncio.Semaphore] = WeakValueDictionary()
        # Separate pools, so that a refusal or a cached item never waits for a decoder.
        self._checkers = ThreadPoolExecutor(2, "infermux-media-check")
        self._decoders = ThreadPoolExecutor(DECODER_THREADS, "infermux-media-decode")

    def configure(self, settings: MediaSettings, limits: MediaLimits) -> None:
        """Apply a reloaded config. Any change empties the cache. A ConfigError changes nothing."""
        old = self._rules
        same = settings == old.settings and limit_values(limits) == limit_values(old.limits)
        cache = old.cache if same else MediaCache(settings.cache)
        self._rules = _Rules(settings, limits, MediaPolicy(settings), cache)

    async def aclose(self) -> None:
        self._checkers.shutdown(wait=False)
        self._decoders.shutdown(wait=False)

    async def load(self, sources: Sequence[MediaSource], leave_out: LeaveOut = len) -> list[Media]:
        """Load images and audio as one `Media` each. A TIFF gives only its first page."""
        loaded = await self.load_parts(sources, leave_out)
        items = [[part for part in parts if isinstance(part, Media)] for parts in loaded]
        if any(pages[1:] for pages in items):
            leave_out("image_pages")
        return [pages[0] for pages in items]

    async def load_parts(
        self, sources: Sequence[MediaSource], leave_out: LeaveOut = len
    ) -> list[Parts]:
        """Load one request's items, and return the parts of each. The first failure stops the rest.

        `leave_out` is called with the name of anything that a file has and its parts lack.
        """
        if not sources:
            return []
        rules = self._rules
        # A document counts by its images, which are known only once it has been decoded.
        documents = sum(source.modality == "document" for source in sources)
        check_items(len(sources) - documents, rules.limits, "The request has")
        if documents > MAX_FILES:
            cause = f"The request has {documents:,} files, and the limit is {MAX_FILES:,}."
            raise RequestTooLarge(cause, "Send fewer.")
        try:
            items = await _run_on(self._checkers, lambda: [_check(s, rules) for s in sources])
        except MediaNotAllowed:
            self._on_fetch("refused")
            raise
        slots = asyncio.Semaphore(MAX_ITEMS_PER_KEY)
        if (sender := sources[0].sender) is not None:
            slots = self._slots_by_key.setdefault(sender, slots)
        loaded = await self._load_distinct(items, rules, slots)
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
        self, items: list[_CheckedItem], rules: _Rules, slots: asyncio.Semaphore
    ) -> dict[_CacheKey, Decoded]:
        repeats: dict[_CacheKey, list[_CheckedItem]] = {}
        for item in items:
            repeats.setdefault(item.key, []).append(item)
        waiting = iter(repeats.values())
        loaded: dict[_CacheKey, Decoded] = {}
        total_bytes = 0

        async def work() -> None:
            nonlocal total_bytes
            for copies in waiting:
                with _naming_field(copies[0].param):
                    async with slots:
                        decoded = await self._load_one(copies[0], rules)
                    if isinstance(decoded, InfermuxError):
                        raise decoded.fresh()
                    # An engine unpacks a repeated item each time.
                    total_bytes += decoded.unpacked_bytes * len(copies)
                    check_decoded(total_bytes, rules.limits)
                loaded[copies[0].key] = decoded

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(MAX_ITEMS_AT_ONCE, len(repeats))):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return loaded

    async def _load_one(self, item: _CheckedItem, rules: _Rules) -> DecodeResult:
        origin, modality, tenant = item.origin, item.key.modality, item.key.tenant
        if isinstance(origin, str | bytes):
            return await self._decode(item.key, origin, rules)
        if decoded := rules.cache.get(item.key):
            self._on_fetch("cached")
            return decoded
        async with self._downloads:
            if isinstance(origin, WebLink):
                data = await self._download(origin, rules)
            else:
                limit = rules.limits.media_size
                data = await _run_on(self._decoders, lambda: files.read(origin, limit))
            content = await _run_on(self._checkers, lambda: _key(modality, "bytes", data, tenant))
            decoded = await self._decode(content, data, rules)
        # A local file is read every time, since it may have changed.
        if isinstance(origin, WebLink) and not isinstance(decoded, InfermuxError):
            rules.cache.alias(item.key, content, rules.settings.cache_time)
        return decoded

    async def _download(self, link: WebLink, rules: _Rules) -> bytes:
        from infermux.media.fetch import download

        limit = rules.limits.media_size
        try:
            data = await download(
                link, rules.policy, rules.settings, limit, self._resolver, self._tls
            )
        except (InfermuxError, asyncio.CancelledError) as error:
            self._on_fetch(_OUTCOMES_BY_ERROR.get(type(error), "cancelled"))
            raise
        self._on_fetch("fetched")
        return data

    async def _decode(self, key: _CacheKey, content: str | bytes, rules: _Rules) -> DecodeResult:
        if decoded := rules.cache.get(key):
            return decoded
        abandoned = threading.Event()
        try:
            decoded = await _run_on(
                self._decoders, lambda: _decode_file(key.modality, content, rules.limits, abandoned)
            )
        except (MediaInvalid, RequestTooLarge) as error:
            decoded = error.fresh()
        finally:
            abandoned.set()
        rules.cache.put(key, decoded)
        return decoded


def _without_last_pages(found: list[Parts], excess: int) -> tuple[list[Parts], int]:
    """Drop up to `excess` last page images of PDFs that have text. Return the rest, and a count."""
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


def _check(source: MediaSource, rules: _Rules) -> _CheckedItem:
    """Run every check that needs no fetching or decoding, and compute the item's cache key."""
    modality, param, tenant = source.modality, source.param, source.tenant
    with _naming_field(param):
        if source.data is not None:
            check_size(len(source.data), rules.limits.media_size)
            return _CheckedItem(_key(modality, "bytes", source.data, tenant), source.data, param)
        if source.link is None or inline.is_data_url(source.link) or inline.is_bare(source.link):
            text = source.link or source.base64 or ""
            key = _CacheKey(modality, "base64", inline.digest(text), tenant)
            return _CheckedItem(key, text, param)
        link = parse_link(source.link)
        if isinstance(link, Path):
            path = rules.policy.locate(link)
            return _CheckedItem(_key(modality, "path", bytes(path), tenant), path, param)
        rules.policy.check_host(link.host)
        # Imported on this thread, because importing aiohttp would stall the event loop.
        importlib.import_module("infermux.media.fetch")
        return _CheckedItem(_key(modality, "link", repr(link).encode(), tenant), link, param)


def _key(modality: Kind, form: _KeyForm, data: bytes, tenant: str) -> _CacheKey:
    return _CacheKey(modality, form, hashlib.sha256(data).digest(), tenant)


def _decode_file(
    modality: Kind, content: str | bytes, limits: MediaLimits, abandoned: threading.Event
) -> Decoded:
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


async def _run_on(threads: Executor, work: Callable[[], T]) -> T:
    try:
        running = threads.submit(work)
    except RuntimeError:
        raise ShuttingDown("The gateway is shutting down.", "Retry.") from None
    return await asyncio.wrap_future(running)


@contextlib.contextmanager
def _naming_field(param: str) -> Iterator[None]:
    """Put the name of the request field in front of a media error's cause."""
    try:
        yield
    except (MediaNotAllowed, MediaInvalid, MediaFetchFailed, RequestTooLarge) as error:
        raise type(error)(f"`{param}`: {error.cause}", error.remedy, param=param) from None

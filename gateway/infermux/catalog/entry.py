"""The state of one variant in the catalog: its resolved weights and engine, and its failures."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import structlog
from msgspec import structs

from infermux.catalog.resolver import Resolver
from infermux.config.schema import VariantConfig
from infermux.core.backoff import Backoff, backed_off
from infermux.core.errors import Cancelled, InfermuxError, InvalidModel, quote
from infermux.core.interrupts import Interrupt, interruptible
from infermux.core.variant import Variant, VariantId
from infermux.prompting.infill import InfillTokens
from infermux.weights.sources.progress import Progress, ProgressTracker

# An inspection that fails slowly, as one in a child process does, is not repeated for a while.
_SLOW_SECONDS, _RETRY_DELAY_SECONDS = 0.5, 30
# These config keys can change without the variant being loaded again.
_LIVE_KEYS = (
    *("name", "idle_timeout", "pinned", "replicas", "preload", "defaults", "truncate", "spill"),
    "price",
)

log = structlog.get_logger()


class CatalogEntry:
    """A request holds the entries that it may use, so an entry may outlive its config table."""

    def __init__(
        self, variant_id: VariantId, resolver: Resolver, on_problem: Callable[[str], object] = len
    ) -> None:
        """`on_problem` is told why the variant's weights cannot be fetched or used."""
        self._on_problem = on_problem
        self.id = variant_id
        self.model = resolver.model
        self.resolver = resolver
        # Set once the variant is resolved: its weights are here, and an engine has accepted them.
        self.variant: Variant | None = None
        # Why the last attempt to resolve the variant failed.
        self.problem: InfermuxError | None = None
        # Set when a request fails here. Until the backoff ends, other variants are tried first.
        self.backoff: Backoff | None = None
        # True once the config no longer has the variant.
        self.retired = False
        # True if the last instance crashed or lost its device, and no other has loaded since.
        self.lost = False
        self._unreplaced_deaths = 0
        # During an update: the same variant with newer weights, which no request can reach.
        self.successor: CatalogEntry | None = None
        self._interrupt_fetch: Interrupt | None = None
        # The fill-in-the-middle tokens of the variant's server, cached after the first lookup.
        self.infill_tokens: InfillTokens | None = None
        self._retry_after = 0.0
        # The latest task that resolves the variant, by whether it may download (`fetch`).
        self._resolving: dict[bool, asyncio.Task[Variant | None]] = {}

    @property
    def config(self) -> VariantConfig:
        return self.resolver.config

    @property
    def name(self) -> str:
        return self.resolver.config.name

    @property
    def fetching(self) -> bool:
        return True in self._resolving and not self._resolving[True].done()

    @property
    def download(self) -> Progress | None:
        if self.successor:
            return self.successor.download
        progress = self.resolver.progress
        partial = self.fetching and progress.done < progress.total
        return Progress(progress.done, progress.total) if partial else None

    @property
    def is_cancelling(self) -> bool:
        return self.fetching and self.resolver.progress.cancelled

    def cancel_fetch(self) -> None:
        """End a download at once. A conversion ends at its next step."""
        if self.successor:
            self.successor.cancel_fetch()
        if not self.fetching:
            return
        (progress := self.resolver.progress).cancel()
        if progress.current() == "download" and self._interrupt_fetch:
            # The download's thread may be waiting for the hub. It keeps the cancelled tracker.
            self.resolver.progress = ProgressTracker()
            self._interrupt_fetch(Cancelled.by_admin())

    def forget_successor(self) -> None:
        self.successor = None

    def is_backing_off(self, now: float) -> bool:
        return self.backoff is not None and now < self.backoff.until

    def back_off(self, error: InfermuxError) -> None:
        self.backoff = backed_off(self.backoff, error.fresh(), time.monotonic())

    def clear_backoff(self) -> None:
        self.backoff = None

    def note_loaded(self) -> bool:
        """Return True if the new instance replaces one that died."""
        self.lost = False
        is_restart = self._unreplaced_deaths > 0
        self._unreplaced_deaths -= is_restart
        return is_restart

    def note_restored(self) -> None:
        self.lost = False

    def note_unloaded(self, reason: str | None) -> None:
        self.lost = reason in ("died", "device_lost")
        self._unreplaced_deaths += reason == "died"

    def can_reuse_for(self, other: Resolver) -> bool:
        """Whether an instance of this variant could serve the other resolver's variant too."""
        live = {key: getattr(self.config, key) for key in _LIVE_KEYS}
        alike = structs.replace(other.config, **live) == self.config
        return alike and set(other.adapters) <= set(self.resolver.adapters)

    async def resolve_local(self) -> Variant | None:
        """Resolve the variant if that takes no download or conversion. A failure sets `problem`."""
        if self.variant or time.monotonic() < self._retry_after:
            return self.variant
        with contextlib.suppress(InfermuxError):
            return await self._join_or_start(fetch=False)
        return None

    async def resolve(self) -> Variant:
        """Resolve the variant, downloading and converting its weights if needed."""
        self.resolver.progress.cancelled = False
        variant = await self._join_or_start(fetch=True)
        assert variant
        return variant

    async def _join_or_start(self, *, fetch: bool) -> Variant | None:
        """Wait for the task that resolves the variant. A cancelled caller does not cancel it."""
        if fetch not in self._resolving or self._resolving[fetch].done():
            task = asyncio.create_task(self._resolve_and_record(fetch=fetch))
            self._resolving[fetch] = task
            # Retrieve the exception, or asyncio would log it if every caller has gone.
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._resolving[fetch])

    async def _resolve_and_record(self, *, fetch: bool) -> Variant | None:
        began = time.monotonic()
        try:
            variant = await (self._fetch() if fetch else self.resolver.resolve(fetch=False))
        except Cancelled:
            raise
        except InfermuxError as error:
            if str(error) != str(self.problem):
                self._on_problem(f"{self.model}/{self.name} cannot be used: {error}")
            self.problem = error.fresh()
            if not fetch and time.monotonic() - began >= _SLOW_SECONDS:
                self._retry_after = time.monotonic() + _RETRY_DELAY_SECONDS
            raise
        except Exception as error:
            log.exception("inspection failed", model=self.model)
            cause = f"Its files could not be inspected: {quote(repr(error))}."
            self.problem = InvalidModel(cause, "Fetch them again, and see the gateway's log.")
            raise self.problem.fresh() from None
        if variant:
            if self.problem:
                self.clear_backoff()
            self.variant, self.problem, self.infill_tokens = variant, None, None
        return variant

    async def _fetch(self) -> Variant | None:
        async with interruptible() as self._interrupt_fetch:
            try:
                return await self.resolver.resolve(fetch=True)
            finally:
                self._interrupt_fetch = None

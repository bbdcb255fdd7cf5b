"""A prompt's length, without downloading, loading or evicting anything."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from infermux.catalog.entry import CatalogEntry
from infermux.core.engine import Model, TokenCounter, Variant
from infermux.core.errors import EngineFailed, InvalidModel
from infermux.core.request import Request
from infermux.request_path.demands import likely_tokens
from infermux.runtime.tokens.counting import PromptCounter
from infermux.runtime.tokens.json_tokenizer import JsonTokenizer

# Only a loaded model knows. This is what Gemma takes for an image.
MEDIA_TOKENS = 280


@runtime_checkable
class CountsApart(Protocol):
    """An isolated engine."""

    counts_tokens: bool

    async def count_apart(self, variant: Variant, request: Request) -> int: ...


class Counter:
    def __init__(self, loaded: Callable[[CatalogEntry], Model | None] = lambda _: None) -> None:
        self._loaded = loaded
        self._starting_child = asyncio.Lock()
        self._from_files = PromptCounter(JsonTokenizer)

    async def count(self, entries: Sequence[CatalogEntry], request: Request) -> int:
        """By the first variant whose tokenizer is at hand, or else by the prompt's size."""
        extra = MEDIA_TOKENS * len(request.media())
        for entry in entries:
            with contextlib.suppress(InvalidModel):
                if count := await self.measure(entry, request):
                    return extra + count
        return extra + likely_tokens(request)

    async def measure(self, entry: CatalogEntry, request: Request) -> int | None:
        if (variant := entry.variant) is None:
            return None
        if counter := own_counter(entry):
            return await counter.count_tokens(variant, request)
        engine = entry.resolver.engine_of(variant)
        if isinstance(engine, CountsApart) and engine.counts_tokens:
            return await self._apart(entry, engine, variant, request)
        return await self._from_files.count(variant, request) if variant.weights else None

    async def _apart(
        self, entry: CatalogEntry, engine: CountsApart, variant: Variant, request: Request
    ) -> int:
        """A child is started only if none is running, and the model's files will not do."""
        if count := getattr(self._loaded(entry), "count_apart", None):
            with contextlib.suppress(EngineFailed):
                return int(await count(variant, request))
        if variant.weights:
            with contextlib.suppress(InvalidModel):
                return await self._from_files.count(variant, request)
        async with self._starting_child:
            return await engine.count_apart(variant, request)


def own_counter(entry: CatalogEntry) -> TokenCounter | None:
    """Its engine, if that can count a prompt exactly as it will prefill it."""
    opener = entry.variant and entry.resolver.engine_of(entry.variant)
    return opener if isinstance(opener, TokenCounter) else None

"""Counting a prompt's tokens without downloading, loading or evicting anything."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from infermux.catalog.entry import CatalogEntry
from infermux.core.engine import Engine
from infermux.core.errors import EngineFailed, InvalidModel
from infermux.core.model import Model
from infermux.core.request import Request
from infermux.core.variant import Variant
from infermux.request_path.demands import likely_tokens
from infermux.runtime.tokens.counting import PromptCounter
from infermux.runtime.tokens.json_tokenizer import JsonTokenizer

# An estimate for one image or audio clip, since only a loaded model knows. This is Gemma's figure.
MEDIA_TOKENS = 280


class PromptLength(NamedTuple):
    tokens: int
    # True if the engine itself counted, just as it will prefill.
    is_exact: bool = False


class Counter:
    def __init__(self, loaded: Callable[[CatalogEntry], Model | None] = lambda _: None) -> None:
        self._loaded = loaded
        self._starting_child = asyncio.Lock()
        self._from_files = PromptCounter(JsonTokenizer)

    async def count(self, entries: Sequence[CatalogEntry], request: Request) -> int:
        """Count with the first variant whose tokenizer is on disk, or else estimate."""
        media_tokens = MEDIA_TOKENS * len(request.media())
        for entry in entries:
            with contextlib.suppress(InvalidModel):
                if tokens := (await self.measure(entry, request)).tokens:
                    return media_tokens + tokens
        return media_tokens + likely_tokens(request)

    async def measure(self, entry: CatalogEntry, request: Request) -> PromptLength:
        """Count with one variant's tokenizer. The length is 0 if there is no tokenizer at hand."""
        if (variant := entry.variant) is None:
            return PromptLength(0)
        engine = entry.resolver.engine_of(variant)
        if engine.hosting == "child" and engine.can_count_tokens:
            return PromptLength(await self._count_isolated(entry, engine, variant, request) or 0)
        if (tokens := await engine.count_tokens(variant, request)) is not None:
            return PromptLength(tokens, is_exact=True)
        tokens = await self._from_files.count(variant, request) if variant.weights else 0
        return PromptLength(tokens)

    async def _count_isolated(
        self, entry: CatalogEntry, engine: Engine, variant: Variant, request: Request
    ) -> int | None:
        """Ask the running child, or else read the model's files, or else start a child."""
        if model := self._loaded(entry):
            with contextlib.suppress(EngineFailed):
                return await model.count_prompt_tokens(variant, request)
        if variant.weights:
            with contextlib.suppress(InvalidModel):
                return await self._from_files.count(variant, request)
        async with self._starting_child:
            return await engine.count_tokens(variant, request)

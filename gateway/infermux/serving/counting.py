"""A prompt's length, without downloading, loading or evicting anything."""

import contextlib
from collections.abc import Sequence

from infermux.catalog.entry import CatalogEntry
from infermux.core.engine import TokenCounter
from infermux.core.errors import InvalidModel
from infermux.core.request import Request
from infermux.runtime.tokens.counting import PromptCounter
from infermux.runtime.tokens.json_tokenizer import JsonTokenizer
from infermux.serving.demands import likely_tokens

# Only a loaded model knows. This is what Gemma takes for an image.
MEDIA_TOKENS = 280


class Counter:
    def __init__(self) -> None:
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
        return await self._from_files.count(variant, request) if variant.weights else None


def own_counter(entry: CatalogEntry) -> TokenCounter | None:
    """Its engine, if that can count a prompt exactly as it will prefill it."""
    opener = entry.variant and entry.resolver.engine_of(entry.variant)
    return opener if isinstance(opener, TokenCounter) else None

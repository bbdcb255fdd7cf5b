"""A prompt's length, without downloading, loading or evicting anything."""

import contextlib
from collections.abc import Sequence

from infermux.catalog import Entry, Resolved
from infermux.core.engine import TokenCounter
from infermux.core.errors import InvalidModel
from infermux.core.request import Request
from infermux.prompting.counting import PromptCounter
from infermux.prompting.tokenizer import JsonTokenizer
from infermux.routing.demands import likely_tokens

# Only a loaded model knows. This is what Gemma takes for an image.
MEDIA_TOKENS = 280


class Counter:
    def __init__(self) -> None:
        self._from_files = PromptCounter(JsonTokenizer)

    async def count(self, entries: Sequence[Entry], request: Request) -> int:
        """By the first variant whose tokenizer is at hand, or else by the prompt's size."""
        extra = MEDIA_TOKENS * len(request.media())
        for resolved in (entry.resolved for entry in entries if entry.resolved):
            with contextlib.suppress(InvalidModel):
                if count := await self.measure(resolved, request):
                    return extra + count
        return extra + likely_tokens(request)

    async def measure(self, resolved: Resolved, request: Request) -> int | None:
        if isinstance(resolved.engine, TokenCounter):
            return await resolved.engine.count_tokens(resolved.variant, request)
        if resolved.variant.weights:
            return await self._from_files.count(resolved.variant, request)
        return None

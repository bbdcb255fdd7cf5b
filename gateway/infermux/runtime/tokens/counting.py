"""Counting a prompt's tokens for a model that isn't loaded."""

import functools
import itertools
import threading
from collections.abc import Callable

from infermux.core.request import Request
from infermux.core.variant import Variant, Weights
from infermux.prompting.parsing.lookup import Syntaxes
from infermux.prompting.prompt import Prompter
from infermux.prompting.tokenizer import Tokenizer
from infermux.runtime.threads import in_background
from infermux.system.files import edition_of
from infermux.weights.metadata import read_metadata


class PromptCounter:
    """Caches the last two tokenizers that it used. A large one takes 100 MB, outside any budget."""

    def __init__(self, load: Callable[[Weights], Tokenizer]) -> None:
        @functools.lru_cache(maxsize=2)
        def prompter(
            weights: Weights, template: str | None, parser: str | None, known: Syntaxes, _: object
        ) -> tuple[Prompter, int]:
            metadata = read_metadata(weights)
            template = template or metadata.chat_template
            return Prompter(load(weights), template, parser, known), metadata.context or 2**20

        self._prompter = prompter
        self._loading = threading.Lock()

    def forget(self) -> None:
        """Drop the cached tokenizers. Call this when a model loads, since it brings its own."""
        self._prompter.cache_clear()

    async def count(self, variant: Variant, request: Request) -> int:
        """Count tokens. An image or a sound counts as one: only a loaded model knows its size."""

        def work() -> int:
            assert variant.weights
            settings = variant.chat_template, variant.parser, variant.tool_syntaxes
            with self._loading:
                # The edition is part of the cache's key, so a changed file is read again.
                edition = edition_of(variant.weights.files[0])
                prompter, window = self._prompter(variant.weights, *settings, edition)
            counts = prompter.counts(request, 2**31 if request.exact_count else window)
            return sum(itertools.takewhile(lambda _: not abandoned.is_set(), counts))

        abandoned = threading.Event()
        try:
            return await in_background(work)
        finally:
            abandoned.set()

"""One model's forward passes, and the cache that they leave for the next prompt.

Each architecture has its own ideas about positions, masks and caches, and only `generate` knows
them all. So it drives, and a logits processor hands every step to the gateway's sampler.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from infermux.sdk import Media, common_prefix
from infermux_plugins.transformers.multimodal import Columns, MediaEncoders

# Given several tokens and a cache, a recurrent layer may silently start afresh.
_ATTENTION_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}


class Order(NamedTuple):
    # As in a `Job`: media has negative ones.
    tokens: list[int]
    media: Sequence[Media]
    max_tokens: int
    cache_salt: str = ""


class Listener(Protocol):
    def prefilling(self, cached: int) -> bool:
        """Called before each chunk of the prompt. False abandons it."""

    def choose(self, logits: NDArray[np.float32]) -> int | None:
        """The next token, or None to stop."""


class _Stop(Exception):
    """Leaves `generate` with the cache as it is. A stopping criterion may be read a step late."""


class Runner:
    def __init__(self, model: Any, encoders: MediaEncoders | None, batch: int) -> None:
        self._model, self._encoders, self._batch = model, encoders, batch
        self._cache: Any = None
        self._held: list[int] = []
        self._salt = ""
        # Optimum's models keep their cache inside OpenVINO.
        self._resumes = self._is_torch = isinstance(model, torch.nn.Module)
        if self._is_torch:
            model.register_forward_hook(self._keep_cache)

    def _keep_cache(self, module: Any, inputs: Any, output: Any) -> None:
        cache = getattr(output, "past_key_values", None)
        kinds = {type(layer).__name__ for layer in getattr(cache, "layers", ())}
        self._resumes = bool(kinds) and kinds <= _ATTENTION_LAYERS
        self._cache = cache if self._resumes else None

    def run(self, order: Order, listener: Listener) -> None:
        try:
            self._run(order, listener)
        except BaseException:
            self._cache, self._held = None, []
            raise

    def _run(self, order: Order, listener: Listener) -> None:
        tokens, columns = order.tokens, self._columns(order)
        after_media = _after_media(tokens)
        if order.cache_salt != self._salt:
            self._cache, self._salt = None, order.cache_salt
        cached = at = self._rewind(tokens, after_media)
        while at < len(tokens) and listener.prefilling(cached):
            # Many models take media only in their first pass, and some see all of an image at once.
            end = max(at + self._batch, after_media + 1)
            if not self._resumes:
                at, end = 0, len(tokens)
            inputs = {name: torch.tensor([column[:end]]) for name, column in columns.items()}
            if at < after_media:
                assert self._encoders
                inputs |= self._encoders.tensors(order.media)
            self._held, at = tokens[:end], end
            self._generate(inputs, order.max_tokens, listener if end >= len(tokens) else None)

    def _columns(self, order: Order) -> Columns:
        """The prompt's true ids, and the model's other inputs for each of them."""
        columns, at = {"input_ids": list(order.tokens)}, 0
        for media in order.media:
            assert self._encoders
            at = next(i for i in range(at, len(order.tokens)) if order.tokens[i] < 0)
            own = self._encoders.columns(media)
            for name, values in own.items():
                column = columns.setdefault(name, [0] * len(order.tokens))
                column[at : at + len(values)] = values
            at += len(own["input_ids"])
        return columns

    def _rewind(self, tokens: list[int], after_media: int) -> int:
        """Cut the cache back to what it shares with the prompt, and return that length."""
        # The last token is always evaluated again, for its logits.
        keep = common_prefix(self._held, tokens[:-1])
        # A model may remember how far its media moved the positions.
        if self._cache is None or keep < max(after_media, _after_media(self._held), 1):
            keep = 0
        elif extra := len(self._held) - keep:
            try:
                self._cache.crop(-extra)
            except (ValueError, RuntimeError):
                # A sliding window that has moved on has lost what it would need.
                keep = 0
        if not keep:
            self._cache = None
        del self._held[keep:]
        return keep

    def _generate(self, inputs: dict[str, Any], most: int, listener: Listener | None) -> None:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if self._is_torch:
            device, dtype = self._model.device, self._model.dtype
            inputs = dict(transformers.BatchFeature(inputs).to(device=device, dtype=dtype))
        if self._cache is not None:
            inputs["past_key_values"] = self._cache
        steer = transformers.LogitsProcessorList([functools.partial(self._steer, listener)])
        with contextlib.suppress(_Stop):
            self._model.generate(
                **inputs, logits_processor=steer, max_new_tokens=most + 1, do_sample=False
            )

    def _steer(self, listener: Listener | None, input_ids: Any, scores: Any) -> Any:
        token = listener.choose(scores[0].float().cpu().numpy()) if listener else None
        if token is None:
            raise _Stop
        self._held.append(token)
        forced = torch.full_like(scores, -torch.inf)
        forced[0, token] = 0
        return forced

    def close(self) -> None:
        self._model = self._cache = None


def _after_media(tokens: list[int]) -> int:
    return max((at + 1 for at, token in enumerate(tokens) if token < 0), default=0)

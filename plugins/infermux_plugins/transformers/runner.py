"""One model's forward passes, and the KV cache that they leave for the next prompt.

Each architecture handles positions, masks and caches in its own way, and only `generate` knows them
all. So `generate` runs the loop, and a logits processor hands each step to our sampler.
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


class RunRequest(NamedTuple):
    # The part of a `Job` that can be sent to a rank. Negative tokens stand for media.
    tokens: list[int]
    media: Sequence[Media]
    max_tokens: int
    cache_salt: str = ""


class StepListener(Protocol):
    def on_prefill(self, cached: int) -> bool:
        """Called before each chunk of prefill. Returns False to abandon the prompt."""

    def on_logits(self, logits: NDArray[np.float32]) -> int | None:
        """Return the next token, or None to stop."""


class _StopGenerating(Exception):
    """Leaves `generate` with the cache as it is. A stopping criterion may be read a step late."""


class ModelRunner:
    def __init__(self, model: Any, encoders: MediaEncoders | None, batch: int) -> None:
        self._model, self._encoders, self._batch = model, encoders, batch
        self._cache: Any = None
        self._tokens: list[int] = []  # What the KV cache holds.
        self._salt = ""
        # Optimum's models keep their cache inside OpenVINO.
        self._can_resume = self._is_torch = isinstance(model, torch.nn.Module)
        if self._is_torch:
            model.register_forward_hook(self._keep_cache)

    def _keep_cache(self, module: Any, inputs: Any, output: Any) -> None:
        cache = getattr(output, "past_key_values", None)
        kinds = {type(layer).__name__ for layer in getattr(cache, "layers", ())}
        self._can_resume = bool(kinds) and kinds <= _ATTENTION_LAYERS
        self._cache = cache if self._can_resume else None

    def run(self, request: RunRequest, listener: StepListener) -> None:
        try:
            self._run(request, listener)
        except BaseException:
            self._cache, self._tokens = None, []
            raise

    def _run(self, request: RunRequest, listener: StepListener) -> None:
        tokens, columns = request.tokens, self._columns(request)
        media_end = _end_of_media(tokens)
        if request.cache_salt != self._salt:
            self._cache, self._salt = None, request.cache_salt
        cached = at = self._rewind(tokens, media_end)
        while at < len(tokens) and listener.on_prefill(cached):
            # Many models take media only in their first pass, and some see all of an image at once.
            end = max(at + self._batch, media_end + 1)
            if not self._can_resume:
                at, end = 0, len(tokens)
            inputs = {name: torch.tensor([column[:end]]) for name, column in columns.items()}
            if at < media_end:
                assert self._encoders
                inputs |= self._encoders.tensors(request.media)
            self._tokens, at = tokens[:end], end
            self._generate(inputs, request.max_tokens, listener if end >= len(tokens) else None)

    def _columns(self, request: RunRequest) -> Columns:
        """Return the prompt's real token ids, and the model's other inputs for each token."""
        columns, at = {"input_ids": list(request.tokens)}, 0
        for media in request.media:
            assert self._encoders
            at = next(i for i in range(at, len(request.tokens)) if request.tokens[i] < 0)
            own = self._encoders.columns(media)
            for name, values in own.items():
                column = columns.setdefault(name, [0] * len(request.tokens))
                column[at : at + len(values)] = values
            at += len(own["input_ids"])
        return columns

    def _rewind(self, tokens: list[int], media_end: int) -> int:
        """Cut the cache back to what it shares with the prompt, and return that length."""
        # The last token is always evaluated again, for its logits.
        keep = common_prefix(self._tokens, tokens[:-1])
        # A model may remember how far its media moved the positions.
        if self._cache is None or keep < max(media_end, _end_of_media(self._tokens), 1):
            keep = 0
        elif extra := len(self._tokens) - keep:
            try:
                self._cache.crop(-extra)
            except (ValueError, RuntimeError):
                # A sliding window that has moved on has lost what it would need.
                keep = 0
        if not keep:
            self._cache = None
        del self._tokens[keep:]
        return keep

    def _generate(self, inputs: dict[str, Any], limit: int, listener: StepListener | None) -> None:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if self._is_torch:
            device, dtype = self._model.device, self._model.dtype
            inputs = dict(transformers.BatchFeature(inputs).to(device=device, dtype=dtype))
        if self._cache is not None:
            inputs["past_key_values"] = self._cache
        force = transformers.LogitsProcessorList([functools.partial(self._force_token, listener)])
        with contextlib.suppress(_StopGenerating):
            self._model.generate(
                **inputs, logits_processor=force, max_new_tokens=limit + 1, do_sample=False
            )

    def _force_token(self, listener: StepListener | None, input_ids: Any, scores: Any) -> Any:
        token = listener.on_logits(scores[0].float().cpu().numpy()) if listener else None
        if token is None:
            raise _StopGenerating
        self._tokens.append(token)
        forced = torch.full_like(scores, -torch.inf)
        forced[0, token] = 0
        return forced

    def close(self) -> None:
        self._model = self._cache = None


def _end_of_media(tokens: list[int]) -> int:
    return max((at + 1 for at, token in enumerate(tokens) if token < 0), default=0)

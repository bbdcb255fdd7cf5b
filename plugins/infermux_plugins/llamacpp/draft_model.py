"""Drafting with a smaller model of the same family."""

import numpy as np
from numpy.typing import NDArray

from infermux.sdk import InvalidModel, Span, common_prefix
from infermux_plugins.llamacpp.native import Llama

# Drafting stops where the best token leads the next by less than this, in logits.
_MIN_LOGIT_LEAD = 1.0
# When its KV cache must start again, the draft model is given only this many recent tokens.
_RESTART_TOKENS = 2048


def confident_token(logits: NDArray[np.float32]) -> int | None:
    best = int(logits.argmax())
    return best if np.count_nonzero(logits > logits[best] - _MIN_LOGIT_LEAD) == 1 else None


class DraftModel:
    def __init__(self, small: Llama, large: Llama) -> None:
        self._llama = small
        # The tokens in the draft model's KV cache, and their count at the last recurrent backup.
        self._tokens: list[int] = []
        self._backed_up = 0
        # How many tokens at the start of the prompt were left out.
        self._skipped = 0
        ours, theirs = small.tokenizer, large.tokenizer
        # The last prompt's first token, whose tag tells one tenant's from another's.
        self._first_token = -1
        self._start_token = ours.vocabulary.bos or ours.encode("\n")[-1]
        # Models of one family pad their vocabulary to different sizes.
        self._vocab_size = min(ours.vocabulary.size, theirs.vocabulary.size)
        sample = range(0, self._vocab_size * 9 // 10, 97)
        if any(ours.piece(token) != theirs.piece(token) for token in sample):
            small.close()
            cause = "The draft model has another vocabulary."
            raise InvalidModel(cause, "Set `draft` to a smaller model of the same family.")

    def propose(self, sequence: int, tokens: list[int], most: int) -> list[int]:
        if tokens[0] != self._first_token:
            self._first_token, self._skipped = tokens[0], 0
            self._rewind([])
        if tokens[0] >= self._vocab_size:
            # The first token is `tagged`, and drafts hardly depend on what it was.
            tokens = [self._start_token, *tokens[1:]]
        llama, keep = self._llama, self._rewind(tokens[self._skipped :])
        if not keep or len(tokens) - self._skipped - keep > 2 * _RESTART_TOKENS:
            self._skipped, keep = max(len(tokens) - _RESTART_TOKENS, 0), self._rewind([])
        tokens = tokens[self._skipped :]
        # Prefill a long prompt over several steps, so that no step is slow.
        pending = tokens[keep : keep + llama.batch_size]
        drafts: list[int] = []
        while len(drafts) < most and 0 <= min(pending) <= max(pending) < self._vocab_size:
            if not (rows := llama.decode([Span(0, len(self._tokens), pending, 1)])):
                break
            self._tokens += pending
            if llama.recurrent and len(self._tokens) == len(tokens):
                llama.back_up(0)
                self._backed_up = len(tokens)
            token = confident_token(rows[0][0][: self._vocab_size])
            if len(self._tokens) < len(tokens) or token is None:
                break
            drafts += (pending := [token])
        return drafts

    def _rewind(self, tokens: list[int]) -> int:
        llama, keep = self._llama, common_prefix(self._tokens, tokens[:-1])
        if keep and llama.can_resume(0, len(self._tokens), keep):
            llama.truncate(0, keep)
        elif 0 < self._backed_up <= keep:
            llama.roll_back(0, keep := self._backed_up)
        else:
            llama.truncate(0, keep := 0)
            self._backed_up = 0
        del self._tokens[keep:]
        return keep

    def use_threads(self, count: int) -> None:
        self._llama.use_threads(count)

    def close(self) -> None:
        self._llama.close()

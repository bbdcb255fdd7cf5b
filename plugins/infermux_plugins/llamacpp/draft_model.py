"""Drafting with a smaller model of the same family."""

import numpy as np
from numpy.typing import NDArray

from infermux.sdk import InvalidModel, Span, common_prefix
from infermux_plugins.llamacpp.native import Llama

# Drafting stops where the best token leads the next by less than this, in logits.
_SURE = 1.0
# When it has to start again, it is given only so many of a prompt's last tokens.
_RECENT = 2048


def sure_token(logits: NDArray[np.float32]) -> int | None:
    best = int(logits.argmax())
    return best if np.count_nonzero(logits > logits[best] - _SURE) == 1 else None


class DraftModel:
    def __init__(self, small: Llama, large: Llama) -> None:
        self._llama = small
        # What its cache holds, and how much of that it had when a recurrent state was set aside.
        self._tokens: list[int] = []
        self._backed_up = 0
        # The tokens at the start of the prompt that it has not been given.
        self._skipped = 0
        ours, theirs = small.tokenizer, large.tokenizer
        # The last prompt's first token, which tells whose it was.
        self._first = -1
        self._opening = ours.vocabulary.bos or ours.encode("\n")[-1]
        # Makers pad one vocabulary to different sizes.
        self._size = min(ours.vocabulary.size, theirs.vocabulary.size)
        sample = range(0, self._size * 9 // 10, 97)
        if any(ours.piece(token) != theirs.piece(token) for token in sample):
            small.close()
            cause = "The draft model has another vocabulary."
            raise InvalidModel(cause, "Set `draft` to a smaller model of the same family.")

    def propose(self, sequence: int, tokens: list[int], most: int) -> list[int]:
        if tokens[0] != self._first:
            self._first, self._skipped = tokens[0], 0
            self._rewind([])
        if tokens[0] >= self._size:
            # It is `tagged`, and drafts hardly depend on what it was.
            tokens = [self._opening, *tokens[1:]]
        llama, keep = self._llama, self._rewind(tokens[self._skipped :])
        if not keep or len(tokens) - self._skipped - keep > 2 * _RECENT:
            self._skipped, keep = max(len(tokens) - _RECENT, 0), self._rewind([])
        tokens = tokens[self._skipped :]
        # A long prompt is caught up with over several steps, so that none is slow.
        pending = tokens[keep : keep + llama.batch_size]
        drafts: list[int] = []
        while len(drafts) < most and 0 <= min(pending) <= max(pending) < self._size:
            if not (rows := llama.decode([Span(0, len(self._tokens), pending, 1)])):
                break
            self._tokens += pending
            if llama.recurrent and len(self._tokens) == len(tokens):
                llama.back_up(0)
                self._backed_up = len(tokens)
            token = sure_token(rows[0][0][: self._size])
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

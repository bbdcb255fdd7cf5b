"""Speculative decoding: drafting a reply's next tokens, which the model verifies in one step.

A draft stands only where the model's own sampling picks the same token, so no draft can change what
is written.
"""

from typing import Protocol

from infermux.sdk import InvalidModel, common_prefix
from infermux_plugins.llamacpp.native import Llama, Span

# The lengths of match to look for. A longer one is likelier to go on.
_MATCHES = (12, 6, 3)
_FIRST_LENGTH, _LONGEST_DRAFT, _LONGEST_PAUSE = 4, 15, 32
_LAST_CHARACTER = 0x10FFFF
# A draft model stops drafting where its best token leads the next by less than this, in logits.
_SURE = 1.0


class Proposer(Protocol):
    def propose(self, tokens: list[int], most: int) -> list[int]: ...


class PromptLookup:
    """Drafts what followed the latest place in the context that ended as the reply does."""

    def __init__(self) -> None:
        # A character for each token, so that the search is Python's own.
        self._text = ""

    def propose(self, tokens: list[int], most: int) -> list[int]:
        added = tokens[len(self._text) :]
        text = self._text = self._text + "".join(chr(t % _LAST_CHARACTER) for t in added)
        for length in _MATCHES:
            if (at := text.rfind(text[-length:], 0, -1)) >= 0:
                found = tokens[at + length : at + length + min(most, 2 * length)]
                return found if min(found, default=0) >= 0 else []
        return []


class DraftModel:
    """Drafts with a smaller model, which follows one reply at a time."""

    def __init__(self, small: Llama, large: Llama) -> None:
        self._llama = small
        self._tokens: list[int] = []
        ours, theirs = small.tokenizer, large.tokenizer
        # Makers pad one vocabulary to different sizes.
        self._size = min(ours.vocabulary.size, theirs.vocabulary.size)
        sample = range(0, self._size * 9 // 10, 97)
        if small.recurrent or any(ours.piece(token) != theirs.piece(token) for token in sample):
            small.close()
            cause = "The draft model has another vocabulary, or cannot be rewound."
            raise InvalidModel(cause, "Set `draft` to a smaller transformer of the same family.")

    def propose(self, tokens: list[int], most: int) -> list[int]:
        llama, keep = self._llama, min(common_prefix(self._tokens, tokens), len(tokens) - 1)
        if keep and not llama.can_resume(0, len(self._tokens), keep):
            keep = 0
        llama.truncate(0, keep)
        del self._tokens[keep:]
        # A long prompt is caught up with over several steps, so that none is slow.
        pending = tokens[keep : keep + llama.batch_size]
        drafts: list[int] = []
        while len(drafts) < most and 0 <= min(pending) <= max(pending) < self._size:
            if not (rows := llama.decode([Span(0, len(self._tokens), pending, 1)])):
                break
            self._tokens += pending
            logits = rows[0][0][: self._size]
            pending = [int(logits.argmax())]
            if len(self._tokens) < len(tokens) or (logits > logits[pending[0]] - _SURE).sum() > 1:
                break
            drafts += pending
        return drafts

    def use_threads(self, count: int) -> None:
        self._llama.use_threads(count)

    def close(self) -> None:
        self._llama.close()


class Drafter:
    """One reply's drafts. They grow while they are accepted, and pause while they are rejected."""

    def __init__(self, model: Proposer | None) -> None:
        self._proposers = [PromptLookup(), *([model] if model else [])]
        self._length = _FIRST_LENGTH
        self._pause = self._waiting = 0

    def draft(self, tokens: list[int], room: int) -> list[int]:
        if self._waiting or room < 1:
            self._waiting = max(self._waiting - 1, 0)
            return []
        drafts = (proposer.propose(tokens, min(self._length, room)) for proposer in self._proposers)
        return next(filter(None, drafts), [])

    def judged(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self._length = min(max(self._length, 2 * drafted + 1), _LONGEST_DRAFT)
        else:
            self._length = max((self._length + accepted) // 2, 2)
        # On a CPU, verifying a token costs about a third of decoding one.
        paid = 3 * accepted >= drafted
        self._pause = self._waiting = 0 if paid else min(2 * self._pause + 1, _LONGEST_PAUSE)

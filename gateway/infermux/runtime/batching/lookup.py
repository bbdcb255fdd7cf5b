"""Finding draft tokens with no model: what followed the reply's last tokens somewhere else.

Tokens are kept as strings, a character for each, so that `str.rfind` does the search.
"""

from collections.abc import Iterable
from typing import NamedTuple

MAX_DRAFT_TOKENS = 23
# The lengths of match that are looked for, shortest first.
NGRAM_SIZES = (3, 6, 12)
# The most tokens of earlier replies that a model keeps for all its tenants, at 4 bytes each.
MAX_REMEMBERED_TOKENS = 65_536
# The memory that they may take: adding a reply copies the tenant's text.
DRAFT_INDEX_BYTES = 2 * 4 * MAX_REMEMBERED_TOKENS
# Stands for media, for a tagged token, and for the end of a reply. No draft goes past it.
_BARRIER = chr(0x10FFFF)


class Match(NamedTuple):
    ngram_size: int = 0
    continuation: tuple[int, ...] = ()


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(chr(token) if 0 <= token < 0x10FFFF else _BARRIER for token in tokens)


def _latest_match(text: str, recent: str) -> Match:
    """Find the longest ending of `recent` in `text`, where at least one token follows it."""
    ngram_size, end = 0, len(text) - 1
    for size in NGRAM_SIZES:
        # A longer match ends no later than the latest shorter one.
        if size > len(recent) or (at := text.rfind(recent[-size:], 0, end)) < 0:
            break
        ngram_size, end = size, at + size
    following = text[end : end + MAX_DRAFT_TOKENS].partition(_BARRIER)[0] if ngram_size else ""
    return Match(ngram_size, tuple(map(ord, following))) if following else Match()


class PromptLookup:
    """Searches one job's own prompt and reply."""

    def __init__(self) -> None:
        self._text = ""

    def find(self, tokens: list[int]) -> Match:
        self._text += _as_text(tokens[len(self._text) :])
        return _latest_match(self._text, self._text)


class FixedRuns:
    """Searches runs of tokens that are known before the reply begins."""

    def __init__(self, runs: Iterable[Iterable[int]]) -> None:
        self._text = _BARRIER.join(map(_as_text, runs))

    def find(self, tokens: list[int]) -> Match:
        return _latest_match(self._text, _as_text(tokens[-NGRAM_SIZES[-1] :]))


class EarlierReplies:
    """A model's latest replies, kept apart by cache salt, and only in memory."""

    def __init__(self) -> None:
        # The salt that was used least recently comes first.
        self._by_salt: dict[str, str] = {}
        self._num_tokens = 0

    def add(self, salt: str, reply: list[int]) -> None:
        added = _as_text(reply) + _BARRIER
        self._by_salt[salt] = self._by_salt.pop(salt, "") + added
        self._num_tokens += len(added)
        while (excess := self._num_tokens - MAX_REMEMBERED_TOKENS) > 0:
            oldest, text = next(iter(self._by_salt.items()))
            self._num_tokens -= min(excess, len(text))
            if excess < len(text):
                self._by_salt[oldest] = text[excess:]
            else:
                del self._by_salt[oldest]

    def find(self, salt: str, tokens: list[int]) -> Match:
        return _latest_match(self._by_salt.get(salt, ""), _as_text(tokens[-NGRAM_SIZES[-1] :]))

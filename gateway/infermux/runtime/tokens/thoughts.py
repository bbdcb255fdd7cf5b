"""Closing a thought that has reached its limit, by choosing the model's next tokens for it."""

import codecs
from collections import deque
from collections.abc import Callable

from infermux.core.thinking import THOUGHT_MARKER_TOKENS, TRAILING_OFF
from infermux.prompting.parsing import OutputParser
from infermux.prompting.tokenizer import Tokenizer


class ThoughtCloser:
    """Watches one reply on the engine's thread. `parser` is its own, and `encode` tokenizes markup.

    Nothing is parsed until the reply nears `limit`, which most replies never do.
    """

    def __init__(
        self,
        limit: int,
        parser: OutputParser,
        tokenizer: Tokenizer,
        encode: Callable[[str], list[int]],
    ) -> None:
        self._parser, self._tokenizer, self._encode = parser, tokenizer, encode
        self._tokens_left = limit - THOUGHT_MARKER_TOKENS
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unparsed: list[int] = []
        self._parsed_text: list[str] = []
        self._has_closed = False
        # The tokens that the reply must have next.
        self.forced: deque[int] = deque()

    def record(self, token: int) -> None:
        """Take the reply's next token, which is the first of `forced` if there are any."""
        self._unparsed.append(token)
        self._tokens_left -= 1
        if self.forced:
            self.forced.popleft()
        if not self.forced:
            self.close_if_due()

    def close_if_due(self) -> None:
        """Fill `forced` if the reply is thinking at its limit. Also called before any token."""
        if self._tokens_left > 0:
            return
        text = self._utf8.decode(b"".join(map(self._tokenizer.piece, self._unparsed)))
        self._unparsed.clear()
        self._parsed_text.append(text)
        self._parser.feed(text)
        unfinished_character, _ = self._utf8.getstate()
        if self._parser.can_close_thought and not unfinished_character:
            # At first the model may choose between an answer and a call. If it only begins another
            # thought, its answer is begun for it.
            close = self._parser.answering if self._has_closed else self._parser.closing_thought
            written = "".join(self._parsed_text)
            ending = "" if written[-1:] in ("", ".", "\n", ">") else TRAILING_OFF
            # Models differ in the line breaks that they write after the marker.
            self.forced += self._encode(ending + close(written + ending).rstrip("\n"))
            self._has_closed = True

"""From tokens to the text that a client sees."""

import codecs
from collections import deque

from infermux.core.events import Logprob, TextDelta
from infermux.prompting.stops import StopScanner
from infermux.prompting.tokenizer import Tokenizer
from infermux.runtime.tokens.job import Token


class TextStream:
    """Detokenizes incrementally. A token's logprob is sent with its first character, if any is."""

    def __init__(self, tokenizer: Tokenizer, stops: tuple[str, ...]) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pending_logprobs: deque[tuple[int, Logprob]] = deque()
        self._decoded_chars = self._shown_chars = 0
        self.stops = StopScanner(stops)

    def decode(self, token: Token) -> str:
        """Return the characters that this token completes."""
        if token.id in self._tokenizer.vocabulary.ends:
            return ""
        piece = self._tokenizer.piece(token.id) if token.text is None else token.text.encode()
        if token.logprob is not None:
            top = tuple(Logprob(self._tokenizer.piece(rival), value) for rival, value in token.top)
            self._pending_logprobs.append((self._decoded_chars, Logprob(piece, token.logprob, top)))
        text = self._decoder.decode(piece)
        self._decoded_chars += len(text)
        return text

    def rest(self) -> str:
        """Flush any incomplete UTF-8 character, when no more tokens will come."""
        return self._decoder.decode(b"", True)

    def skip(self) -> None:
        """Mark all that was decoded so far as markup, and drop its logprobs."""
        self._pending_logprobs.clear()
        self._shown_chars = self._decoded_chars

    def show(self, text: str, *, last: bool = False) -> list[TextDelta]:
        """Return the part of `text` that can be sent, holding back a possible stop string."""
        text = self.stops.feed(text) + (self.stops.finish() if last else "")
        self._shown_chars += len(text)
        logprobs = []
        while self._pending_logprobs and self._pending_logprobs[0][0] < self._shown_chars:
            logprobs.append(self._pending_logprobs.popleft()[1])
        return [TextDelta(text, tuple(logprobs))] if text else []

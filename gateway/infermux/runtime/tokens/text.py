"""From tokens to the text that a client sees."""

import codecs
from collections import deque

from infermux.core.events import Logprob, TextDelta
from infermux.prompting.stops import StopScanner
from infermux.prompting.tokenizer import Tokenizer
from infermux.runtime.tokens.job import Token


class TextStream:
    """A token's logprob goes out with the first of its text, or not at all."""

    def __init__(self, tokenizer: Tokenizer, stops: tuple[str, ...]) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._waiting: deque[tuple[int, Logprob]] = deque()
        self._decoded = self._shown = 0
        self.stops = StopScanner(stops)

    def decode(self, token: Token) -> str:
        """The characters that this token completes."""
        if token.id in self._tokenizer.vocabulary.ends:
            return ""
        piece = self._tokenizer.piece(token.id) if token.text is None else token.text.encode()
        if token.logprob is not None:
            top = tuple(Logprob(self._tokenizer.piece(rival), value) for rival, value in token.top)
            self._waiting.append((self._decoded, Logprob(piece, token.logprob, top)))
        text = self._decoder.decode(piece)
        self._decoded += len(text)
        return text

    def rest(self) -> str:
        """Half a character, when no more tokens will come."""
        return self._decoder.decode(b"", True)

    def skip(self) -> None:
        """Note that what was decoded so far was not text for the client."""
        self._waiting.clear()
        self._shown = self._decoded

    def show(self, text: str, *, last: bool = False) -> list[TextDelta]:
        """What is safe to send of `text`, given the stop strings."""
        text = self.stops.feed(text) + (self.stops.finish() if last else "")
        self._shown += len(text)
        logprobs = []
        while self._waiting and self._waiting[0][0] < self._shown:
            logprobs.append(self._waiting.popleft()[1])
        return [TextDelta(text, tuple(logprobs))] if text else []

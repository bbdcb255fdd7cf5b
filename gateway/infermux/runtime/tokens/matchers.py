"""Constrained decoding: llguidance matchers for JSON schemas, with any tokenizer."""

import threading
from typing import TYPE_CHECKING, Any

from infermux.prompting.grammar import invalid_schema, json_grammar
from infermux.prompting.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Matchers:
    """Compiles a schema into a matcher. Blocks, and is thread-safe."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._grammar_tokenizer: Any = None
        self._lock = threading.Lock()

    def __call__(self, schema: dict[str, Any]) -> "LLMatcher":
        from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

        grammar = json_grammar(schema)
        with self._lock:
            if self._grammar_tokenizer is None:
                wrapped = TokenizerWrapper(_GuidanceTokenizer(self._tokenizer))
                ends = sorted(self._tokenizer.vocabulary.ends)
                self._grammar_tokenizer = LLTokenizer(wrapped, eos_token=ends or None)
        matcher = LLMatcher(self._grammar_tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise invalid_schema(matcher.get_error())
        return matcher


class _GuidanceTokenizer:
    """Adapts a `Tokenizer` to the interface that llguidance wraps."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary, self._encode = tokenizer.vocabulary, tokenizer.encode
        self.tokens = [tokenizer.piece(token) for token in range(vocabulary.size)]
        self.bos_token_id = vocabulary.bos
        self.eos_token_id = min(vocabulary.ends, default=0)
        control = {marker.encode() for marker in vocabulary.control}
        self.special_token_ids = [
            token
            for token, piece in enumerate(self.tokens)
            if piece in control or token in vocabulary.ends
        ]
        self._newline = self._encode("\n")

    def __call__(self, text: str) -> list[int]:
        # SentencePiece puts a space before any text, so let a newline take it.
        tokens, skip = self._encode("\n" + text), len(self._newline)
        return tokens[skip:] if tokens[:skip] == self._newline else self._encode(text)

"""A bundle's tokenizer: its tokenizer.json, or else SentencePiece through the runtime."""

from typing import Any

from infermux.sdk import InvalidModel, JsonTokenizer, Tokenizer, Vocabulary, Weights
from infermux_plugins.litert.bundle import Bundle

_UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 2, 3, 4, 6
# The runtime looks for these in a prompt's text, whether or not they are tokens.
_MEDIA_MARKERS = frozenset(
    f"<{marker}>"
    for modality in ("image", "audio")
    for marker in (f"start_of_{modality}", f"{modality}_soft_token", f"|{modality}|")
)
_TURN_MARKERS = frozenset({"<|turn>", "<turn|>", "<start_of_turn>", "<end_of_turn>"})


class BundleTokenizer:
    def __init__(self, engine: Any, weights: Weights, bundle: Bundle) -> None:
        pieces = bundle.pieces()
        self._inner: Tokenizer = (
            _SentencePiece(engine, pieces) if pieces else JsonTokenizer(weights)
        )
        self.piece = self._inner.piece
        own, bos = self._inner.vocabulary, engine.bos_token_id
        ends = [tokens[0] for tokens in engine.eos_token_ids if len(tokens) == 1]
        if not all(0 <= token < own.size for token in (bos or 0, *ends)):
            cause = f"{weights.path} starts or stops on a token that its tokenizer lacks."
            raise InvalidModel(cause, "Export it again.")
        channels = {marker.strip() for pair in bundle.channels.values() for marker in pair}
        # Not even an assistant's message may spell these, whatever the bundle calls them.
        control = own.control | _MEDIA_MARKERS | (own.added & _TURN_MARKERS)
        self.vocabulary = Vocabulary(
            size=own.size,
            control=control,
            added=(own.added | channels) - control,
            bos=bos,
            eos=next(iter(ends), None),
            add_bos=bos is not None,
            ends=frozenset(ends),
        )
        # The BOS token's text, which the runtime itself puts before every conversation.
        self.opening = "" if bos is None else self.spell(bos)

    def spell(self, token: int) -> str:
        return self.piece(token).decode(errors="replace")

    def encode(self, text: str) -> list[int]:
        if self.vocabulary.bos is not None and text.startswith(self.opening):
            return [self.vocabulary.bos, *self._inner.encode(text.removeprefix(self.opening))]
        return self._inner.encode(text)


class _SentencePiece:
    def __init__(self, engine: Any, pieces: list[Any]) -> None:
        self._engine, self._pieces = engine, pieces
        self.vocabulary = Vocabulary(
            size=len(pieces),
            control=frozenset(piece.text for piece in pieces if piece.kind in (_UNKNOWN, _CONTROL)),
            added=frozenset(piece.text for piece in pieces if piece.kind == _USER_DEFINED),
            bos=None,
            eos=None,
            add_bos=False,
            ends=frozenset(),
        )

    def encode(self, text: str) -> list[int]:
        # `tokenize` takes a C string, so a NUL is replaced by another one-token character.
        return list(self._engine.tokenize(text.replace("\0", "\1"))) if text else []

    def piece(self, token: int) -> bytes:
        text, kind = self._pieces[token]
        return bytes.fromhex(text[3:5]) if kind == _BYTE else text.replace("\u2581", " ").encode()

"""A tokenizer over a tokenizer.json."""

import re
from collections.abc import Iterable

from infermux.core.errors import InvalidModel
from infermux.core.variant import Weights
from infermux.prompting.tokenizer import Vocabulary, byte_alphabet
from infermux.weights.formats.side_files import compile_tokenizer
from infermux.weights.metadata import format_of

# Files often name only one end token, and leave out the one that their chat template uses.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<end_of_turn>", "<turn|>")


def _break_markers(text: str, markers: Iterable[str]) -> str:
    """Put a space inside each of `markers` in `text`, so that it is tokenized as plain text."""
    for marker in markers:
        if len(marker) > 1 and marker in text:
            text = text.replace(marker, f"{marker[0]} {marker[1:]}")
    return text


class JsonTokenizer:
    """A model's tokenizer.json, or `text` in its place. Loading blocks.

    A format may keep one inside its file, as some GGUFs do (see `has_tokenizer_json`).
    """

    def __init__(self, weights: Weights, text: str | None = None) -> None:
        reader = format_of(weights)
        try:
            spec = reader.tokenizer(weights)
            file = reader.side_folder(weights) / "tokenizer.json"
            tokenizer, added = compile_tokenizer(spec.text or text or file.read_text("utf-8"))
        except InvalidModel:
            raise
        except Exception as error:
            # Before 1.0, the library raises a bare Exception.
            raise InvalidModel(
                f"The tokenizer of {weights.path} cannot be read ({error}).",
                "Fetch the model again. A folder needs its tokenizer.json.",
            ) from None
        self._tokenizer = tokenizer
        self._added: dict[int, str] = {index: token.content for index, token in added.items()}
        self._bytes = {character: byte for byte, character in enumerate(byte_alphabet())}
        self._byte_level = tokenizer.token_to_id("<0x0A>") is None

        starts = [self._id(spec.bos), *(token for token in spec.doubtful_bos if token in added)]
        ends = [self._id(spec.eos), *(token for token in spec.doubtful_ends if token in added)]
        bos, eos = (next((t for t in found if t is not None), None) for found in (starts, ends))
        add_bos = tokenizer.encode("").ids[:1] == [bos] if spec.add_bos is None else spec.add_bos
        control = {token.content for token in added.values() if token.special}
        turn_ends = (self._id(name) for name in _TURN_ENDS if name in control)
        self.vocabulary = Vocabulary(
            size=tokenizer.get_vocab_size(),
            control=frozenset(control),
            added=frozenset(self._added.values()) - control,
            bos=bos,
            eos=eos,
            add_bos=add_bos and bos is not None,
            ends=frozenset(token for token in (*ends, *spec.ends, *turn_ends) if token is not None),
        )

    def _id(self, token: int | str | None) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token) if isinstance(token, str) else token
        return found

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def encode_input(self, text: str, second: str | None = None) -> tuple[list[int], list[int]]:
        """Return the tokens and token types of an encoder's whole input: one text, or a pair."""
        markers = self.vocabulary.control
        texts = [_break_markers(part, markers) for part in (text, second) if part is not None]
        # Only `encode_batch` takes a pair in the same way before and after tokenizers 1.0.
        (encoded,) = self._tokenizer.encode_batch([texts[0] if second is None else tuple(texts)])
        return encoded.ids, encoded.type_ids

    def piece(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        text: str = self._tokenizer.id_to_token(token) or ""
        if not self._byte_level:
            byte = re.fullmatch(r"<0x([0-9A-F]{2})>", text)
            return bytes.fromhex(byte[1]) if byte else text.replace("\u2581", " ").encode()
        try:
            return bytes(self._bytes[character] for character in text)
        except KeyError:
            return text.encode()

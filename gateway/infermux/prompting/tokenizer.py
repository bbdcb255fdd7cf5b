"""What the prompt and reply code needs from a tokenizer, and one over a tokenizer.json."""

import re
from collections.abc import Iterable
from typing import Protocol

import msgspec

from infermux.core.engine import Weights
from infermux.core.errors import InvalidModel
from infermux.models.formats import read_json
from infermux.models.gguf_header import read_header
from infermux.models.vocabulary import has_tokenizer_json, tokenizer_json

# Files often name only one end token, and leave out the one that their chat template uses.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<end_of_turn>", "<turn|>")


class Vocabulary(msgspec.Struct, frozen=True, kw_only=True):
    size: int
    # Tokens such as turn markers, which no ordinary text should ever become.
    control: frozenset[str]
    # Other tokens that are matched whole, such as `<think>`.
    added: frozenset[str]
    bos: int | None
    eos: int | None
    add_bos: bool
    # Every token that ends a reply.
    ends: frozenset[int]


class Tokenizer(Protocol):
    """Its methods are called from several threads."""

    vocabulary: Vocabulary

    def encode(self, text: str) -> list[int]:
        """Tokens for text, with special tokens recognised and none added."""

    def piece(self, token: int) -> bytes:
        """The bytes of one token, special or not."""


def byte_alphabet() -> list[str]:
    """The character that byte-level BPE writes for each byte."""
    spare = iter(range(256, 512))
    return [
        chr(byte if 32 < byte < 127 or (byte > 160 and byte != 173) else next(spare))
        for byte in range(256)
    ]


def _broken(text: str, markers: Iterable[str]) -> str:
    """`text` with a space inside any of `markers`, so that it stays text."""
    for marker in markers:
        if len(marker) > 1 and marker in text:
            text = text.replace(marker, f"{marker[0]} {marker[1:]}")
    return text


class JsonTokenizer:
    """The tokenizer of a model folder, or of a GGUF that `has_tokenizer_json`. Loading blocks."""

    def __init__(self, weights: Weights) -> None:
        import tokenizers

        header = read_header(weights.path) if weights.format == "gguf" else None
        if header and not has_tokenizer_json(header):
            raise InvalidModel(f"Only llama.cpp reads the tokenizer of {weights.path}.")
        try:
            if header:
                text = msgspec.json.encode(tokenizer_json(header)).decode()
                editable = tokenizers.Tokenizer.from_str(text)
            else:
                editable = tokenizers.Tokenizer.from_file(weights.path / "tokenizer.json")
            editable.truncation = editable.padding = None
            self._tokenizer = tokenizer = editable.compile()
        except (ValueError, TypeError, IndexError, OSError) as error:
            raise InvalidModel(
                f"The tokenizer of {weights.path} cannot be read ({error}).",
                "Fetch the model again. A folder needs its tokenizer.json.",
            ) from None
        self._added = {index: token.content for index, token in tokenizer.added_tokens.items()}
        self._bytes = {character: byte for byte, character in enumerate(byte_alphabet())}
        self._byte_level = tokenizer.token_to_id("<0x0A>") is None

        ends: Iterable[int | None]
        if header:
            bos, eos, *ends = (
                header.get(f"tokenizer.ggml.{role}_token_id")
                for role in ("bos", "eos", "eot", "eom")
            )
            usual = header.get("tokenizer.ggml.pre") in ("llama-bpe", "tekken")
            add_bos = bool(header.get("tokenizer.ggml.add_bos_token", usual))
        else:
            config = read_json(weights.path / "tokenizer_config.json")
            bos, eos = (self._named(config.get(key)) for key in ("bos_token", "eos_token"))
            listed = read_json(weights.path / "generation_config.json").get("eos_token_id")
            ends = listed if isinstance(listed, list) else [listed]
            add_bos = bool(config.get("add_bos_token")) or tokenizer.encode("").ids[:1] == [bos]
        control = {token.content for token in tokenizer.added_tokens.values() if token.special}
        turn_ends = (self._named(name) for name in _TURN_ENDS if name in control)
        self.vocabulary = Vocabulary(
            size=tokenizer.get_vocab_size(),
            control=frozenset(control),
            added=frozenset(self._added.values()) - control,
            bos=bos,
            eos=eos,
            add_bos=add_bos and bos is not None,
            ends=frozenset(token for token in (eos, *ends, *turn_ends) if token is not None),
        )

    def _named(self, token: object) -> int | None:
        content = token.get("content") if isinstance(token, dict) else token
        return self._tokenizer.token_to_id(content) if isinstance(content, str) else None

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode_input(self, text: str, second: str | None = None) -> tuple[list[int], list[int]]:
        """An encoder's whole input, of one text or two: its tokens, and their types."""
        markers = self.vocabulary.control
        texts = [_broken(part, markers) for part in (text, second) if part is not None]
        encoded = self._tokenizer.encode(texts[0] if second is None else texts)
        return encoded.ids, encoded.type_ids

    def piece(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        text = self._tokenizer.id_to_token(token) or ""
        if not self._byte_level:
            byte = re.fullmatch(r"<0x([0-9A-F]{2})>", text)
            return bytes.fromhex(byte[1]) if byte else text.replace("\u2581", " ").encode()
        try:
            return bytes(self._bytes[character] for character in text)
        except KeyError:
            return text.encode()

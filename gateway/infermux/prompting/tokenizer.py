"""What the prompt and reply code needs from a tokenizer, and one over a tokenizer.json."""

import re
from collections.abc import Iterable
from typing import Any, Protocol

import msgspec

from infermux.core.engine import Weights
from infermux.core.errors import InvalidModel
from infermux.models.formats import read_json
from infermux.models.gguf_header import read_header
from infermux.models.litertlm import read_bundle
from infermux.models.on_device import side_folder
from infermux.models.pte import read_program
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


def _compile(text: str) -> tuple[Any, dict[int, Any]]:
    """A tokenizer that neither pads nor truncates, and its added tokens."""
    import tokenizers

    editable: Any = tokenizers.Tokenizer.from_str(text)
    if hasattr(editable, "compile"):
        editable.truncation = editable.padding = None
        compiled = editable.compile()
        return compiled, compiled.added_tokens
    # Transformers holds the library below 1.0.
    editable.no_truncation()
    editable.no_padding()
    return editable, editable.get_added_tokens_decoder()


class JsonTokenizer:
    """A model's tokenizer.json, or `text` in its place. Loading blocks.

    Some GGUFs (see `has_tokenizer_json`) and some .litertlm bundles have one too.
    """

    def __init__(self, weights: Weights, text: str | None = None) -> None:
        header = read_header(weights.path) if weights.format == "gguf" else None
        if header and not has_tokenizer_json(header):
            raise InvalidModel(f"Only llama.cpp reads the tokenizer of {weights.path}.")
        bundled, folder = weights.format == "litertlm", side_folder(weights)
        if bundled and not (text := read_bundle(weights.path).tokenizer_json()):
            raise InvalidModel(f"Only LiteRT-LM reads the tokenizer of {weights.path}.")
        try:
            if header:
                text = msgspec.json.encode(tokenizer_json(header)).decode()
            tokenizer, added = _compile(text or (folder / "tokenizer.json").read_text("utf-8"))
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

        ends: Iterable[int | None]
        if header:
            bos, eos, *ends = (
                header.get(f"tokenizer.ggml.{role}_token_id")
                for role in ("bos", "eos", "eot", "eom")
            )
            usual = header.get("tokenizer.ggml.pre") in ("llama-bpe", "tekken")
            add_bos = bool(header.get("tokenizer.ggml.add_bos_token", usual))
        elif bundled:
            # Its runtime adds the first token, and stops at the last.
            bos, eos, ends, add_bos = None, None, (), False
        else:
            config = read_json(folder / "tokenizer_config.json")
            bos, eos = (self._named(config.get(key)) for key in ("bos_token", "eos_token"))
            listed = (
                read_json(folder / "generation_config.json") or read_json(folder / "config.json")
            ).get("eos_token_id")
            ends = listed if isinstance(listed, list) else [listed]
            if weights.format == "pte" and not config:
                # Exporters' defaults may be another model's, so only a marker is believed.
                constants = read_program(weights.path).constants
                firsts, lasts = (
                    [token for token in constants.get(name, ()) if token in added]
                    for name in ("get_bos_id", "get_eos_ids")
                )
                bos, eos, ends = next(iter(firsts), None), next(iter(lasts), None), [*ends, *lasts]
            add_bos = bool(config.get("add_bos_token")) or tokenizer.encode("").ids[:1] == [bos]
        control = {token.content for token in added.values() if token.special}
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
        found: int | None = (
            self._tokenizer.token_to_id(content) if isinstance(content, str) else None
        )
        return found

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def encode_input(self, text: str, second: str | None = None) -> tuple[list[int], list[int]]:
        """An encoder's whole input, of one text or two: its tokens, and their types."""
        markers = self.vocabulary.control
        texts = [_broken(part, markers) for part in (text, second) if part is not None]
        # Only a batch takes a pair in the same way before and after the library's 1.0.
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

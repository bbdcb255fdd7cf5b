"""What the prompt and reply code needs from a tokenizer."""

from typing import Protocol

import msgspec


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
    """A model's tokenizer. Its methods are called from several threads."""

    vocabulary: Vocabulary

    def encode(self, text: str) -> list[int]:
        """Tokenize text. Special tokens in it are recognised, and none is added."""

    def piece(self, token: int) -> bytes:
        """Return the bytes of one token, special or not."""


def byte_alphabet() -> list[str]:
    """Return the character that byte-level BPE writes for each byte."""
    spare = iter(range(256, 512))
    return [
        chr(byte if 32 < byte < 127 or (byte > 160 and byte != 173) else next(spare))
        for byte in range(256)
    ]

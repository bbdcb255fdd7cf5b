"""A server's /tokenize and /detokenize. llama-server and vLLM name their fields differently."""

from typing import Any

import msgspec
from msgspec import Struct

from infermux.core.errors import InvalidRequest
from infermux.core.operations import Tokenize


class _Piece(Struct):
    id: int
    # A list of bytes if the token is only part of a character.
    piece: str | list[int]


class _Tokens(Struct):
    tokens: list[int | _Piece]


class _Text(Struct):
    content: str | None = None
    prompt: str | None = None


def no_tokenizer(what: str = "/tokenize") -> InvalidRequest:
    return InvalidRequest(
        f"This model's server has no {what}, which this request needs.",
        "Serve the model with llama-server, vLLM or an engine of the gateway's own.",
        param="model",
    )


def tokenize_fields(task: Tokenize, index: int) -> dict[str, Any]:
    text, add_special = task.texts[index], task.add_special and not index
    return {
        **dict.fromkeys(("content", "prompt"), text),
        **dict.fromkeys(("add_special", "add_special_tokens"), add_special),
        "parse_special": task.parse_special,
        "with_pieces": task.with_pieces,
    }


def read_tokens(reply: bytes, task: Tokenize) -> tuple[list[int], list[bytes]]:
    try:
        found = msgspec.json.decode(reply, type=_Tokens).tokens
        given = [item.piece for item in found if isinstance(item, _Piece)]
        pieces = [piece.encode() if isinstance(piece, str) else bytes(piece) for piece in given]
    except ValueError:
        raise no_tokenizer() from None
    if task.with_pieces and len(pieces) < len(found):
        raise no_tokenizer("`with_pieces`")
    return [item if isinstance(item, int) else item.id for item in found], pieces


def read_text(reply: bytes) -> str:
    try:
        found = msgspec.json.decode(reply, type=_Text)
    except ValueError:
        raise no_tokenizer() from None
    if (text := found.prompt if found.content is None else found.content) is None:
        raise no_tokenizer()
    return text

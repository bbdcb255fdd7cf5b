"""/tokenize and /detokenize."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from infermux.core.dialect import TaskCall, parse_body
from infermux.core.errors import InvalidRequest, RequestTooLarge
from infermux.core.limits import Limits
from infermux.core.operations import Detokenize, Tokenize, Tokenized
from infermux.core.record import Record


class TokenizeBody(Struct):
    content: str | None = None
    # vLLM's name for `content`.
    prompt: str | None = None
    model: str | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Struct):
    tokens: list[Annotated[int, Meta(ge=0, le=2**31 - 1)]]
    model: str | None = None


class Piece(Struct):
    id: int
    # The token's text, or its bytes if they are not whole UTF-8 characters.
    piece: str | list[int]


class TokenList(Struct):
    tokens: list[int | Piece]


class Content(Struct):
    content: str


def decode_tokenize(raw: dict[str, Any], limits: Limits, record: Record) -> TaskCall:
    body = parse_body(raw, TokenizeBody)
    if (text := body.prompt if body.content is None else body.content) is None:
        raise InvalidRequest("The request has no `content`.", "Send a text.", param="content")
    if len(text) > limits.tokenized_characters:
        cause = f"`content` has more than {limits.tokenized_characters:,} characters."
        remedy = "Split it, or raise `limits.tokenized_characters`."
        raise RequestTooLarge(cause, remedy, param="content")

    def render(answer: Tokenized) -> bytes:
        if not body.with_pieces:
            return msgspec.json.encode(TokenList([*answer.ids[0]]))
        pieces = map(Piece, answer.ids[0], map(_text_or_bytes, answer.pieces[0]))
        return msgspec.json.encode(TokenList([*pieces]))

    task = Tokenize(
        model=body.model or "",
        texts=(text,),
        add_special=body.add_special,
        parse_special=body.parse_special,
        with_pieces=body.with_pieces,
    )
    return TaskCall(task, render)


def decode_detokenize(raw: dict[str, Any], limits: Limits, record: Record) -> TaskCall:
    body = parse_body(raw, DetokenizeBody)
    task = Detokenize(model=body.model or "", tokens=tuple(body.tokens))
    return TaskCall(task, lambda text: msgspec.json.encode(Content(text)))


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)

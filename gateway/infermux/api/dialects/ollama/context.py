"""/api/generate's `context`: the conversation so far, as numbers that the client sends back.

Ollama's numbers are token ids. Ours hold the messages as JSON, three bytes to a number, so that any
engine can continue the conversation.
"""

from collections.abc import Iterable

import msgspec

from infermux.core.request import Media, Message, Part, Role, Text

_WIDTH = 3
# This bit is above any token id, and so tells our numbers from Ollama's.
_MARK = 1 << 8 * _WIDTH
_LOST_IMAGE = "[An image was left out: `context` holds only text.]\n"


def encode_context(messages: Iterable[Message]) -> list[int]:
    turns = [(m.role, "".join(map(_text_of, m.parts))) for m in messages]
    data = msgspec.json.encode(turns)
    data += b" " * (-len(data) % _WIDTH)
    return [_MARK | int.from_bytes(data[at : at + _WIDTH]) for at in range(0, len(data), _WIDTH)]


def _text_of(part: Part) -> str:
    """Return a part's text. An image would be millions of numbers, so it becomes a note."""
    return part.text if isinstance(part, Text) else _LOST_IMAGE * isinstance(part, Media)


def has_lost_image(message: Message) -> bool:
    return any(isinstance(part, Text) and _LOST_IMAGE in part.text for part in message.parts)


def decode_context(context: list[int]) -> list[Message] | None:
    """Return the messages in a context, or None if infermux did not make it."""
    try:
        data = b"".join((number ^ _MARK).to_bytes(_WIDTH) for number in context)
        turns = msgspec.json.decode(data, type=list[tuple[Role, str]])
    except (OverflowError, ValueError):
        return None
    return [Message(role, (Text(text),)) for role, text in turns]

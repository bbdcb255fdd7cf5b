"""/api/generate's `context`: the conversation so far, as numbers that the client sends back.

Ollama's are token ids. Ours spell the messages, three bytes to a number, so any engine can go on.
"""

from collections.abc import Iterable

import msgspec

from infermux.core.request import Media, Message, Part, Role, Text

_WIDTH = 3
# Above any token id, which tells ours from Ollama's.
_MARK = 1 << 8 * _WIDTH
_LOST_IMAGE = "[An image was left out: `context` holds only text.]\n"


def packed(messages: Iterable[Message]) -> list[int]:
    turns = [(m.role, "".join(map(_text_of, m.parts))) for m in messages]
    data = msgspec.json.encode(turns)
    data += b" " * (-len(data) % _WIDTH)
    return [_MARK | int.from_bytes(data[at : at + _WIDTH]) for at in range(0, len(data), _WIDTH)]


def _text_of(part: Part) -> str:
    """An image would be millions of numbers, so a note takes its place."""
    return part.text if isinstance(part, Text) else _LOST_IMAGE * isinstance(part, Media)


def has_lost_image(message: Message) -> bool:
    return any(isinstance(part, Text) and _LOST_IMAGE in part.text for part in message.parts)


def unpacked(context: list[int]) -> list[Message] | None:
    """None for one that this gateway did not make."""
    try:
        data = b"".join((number ^ _MARK).to_bytes(_WIDTH) for number in context)
        turns = msgspec.json.decode(data, type=list[tuple[Role, str]])
    except (OverflowError, ValueError):
        return None
    return [Message(role, (Text(text),)) for role, text in turns]

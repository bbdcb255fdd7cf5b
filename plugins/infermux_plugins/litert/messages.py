"""A rendered prompt as a LiteRT-LM message, and its replies as the text that the model wrote.

Only LiteRT-LM's conversations take media, schemas and penalties. So the gateway's own prompt goes
through one, under a template that adds nothing. The runtime is never told of any tool.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from infermux.sdk import MEDIA_MARK, InvalidModel, Media, encoder_pixels

RAW_TEMPLATE = (
    "{%- for message in messages -%}{%- if message.role == 'user' -%}"
    "{{- message.content[0].text -}}"
    "{%- endif -%}{%- endfor -%}"
)
_BEFORE, _AFTER = "qzbefore", "qzafter"


def media_marker(engine: Any, modality: str) -> str:
    """Return the text that the bundle's own template writes for an image or a sound."""
    before, after = ({"type": "text", "text": text} for text in (_BEFORE, _AFTER))
    with engine.create_conversation(automatic_tool_calling=False) as conversation:
        probe = {"role": "user", "content": [before, {"type": modality, "blob": ""}, after]}
        text: str = conversation.render_message_to_string(probe)
    marker = text.partition(_BEFORE)[2].partition(_AFTER)[0]
    if not marker.strip():
        cause = f"The bundle's chat template has no place for {modality} input."
        raise InvalidModel(cause, "Leave that out of the variant's `modalities`.")
    return marker


def message(text: str, media: Sequence[Media], markers: Mapping[str, str]) -> dict[str, Any]:
    first, *rest = text.split(MEDIA_MARK)
    pairs = zip(media, rest, strict=True)
    text = first + "".join(markers[item.modality] + after for item, after in pairs)
    blobs = [{"type": item.modality, "blob": _blob(item)} for item in media]
    return {"role": "user", "content": [{"type": "text", "text": text}, *blobs]}


def _blob(media: Media) -> str:
    data = media.data
    if media.modality == "image":
        Image.fromarray(encoder_pixels(media)).save(file := io.BytesIO(), "PNG", compress_level=1)
        data = file.getvalue()
    return base64.b64encode(data).decode()


class ChannelMarkers:
    """Restores the markers that the runtime strips from around a channel, such as reasoning."""

    def __init__(self, markers: Mapping[str, tuple[str, str]], prompt: str) -> None:
        self._markers = markers
        opened = (n for n, (a, b) in markers.items() if prompt.rfind(a) > prompt.rfind(b))
        self._open = next(opened, None)

    def text_of(self, chunk: Any) -> str:
        written = ""
        for name, text in (*chunk.channels.items(), (None, str(chunk))):
            if text and name != self._open:
                written += self._markers[self._open][1] if self._open else ""
                written += self._markers[name][0] if name else ""
                self._open = name
            written += text
        return written

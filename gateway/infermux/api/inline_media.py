"""Images and audio that arrive inside a request. The gateway fetches no URL."""

import base64
import re
from typing import Literal

from infermux.core.errors import MediaInvalid, MediaNotAllowed
from infermux.core.request import Media

_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)?(?:;[^;,]{0,100}){0,8};base64,", re.I | re.A)


def from_url(modality: Literal["image", "audio"], url: str, param: str) -> Media:
    if not (match := _DATA_URL.match(url)):
        raise MediaNotAllowed(
            f"`{param}` links to its {modality}, and the gateway fetches no URL.",
            "Send it as a base64 data URL.",
            param=param,
        )
    return from_base64(modality, match[1] or "application/octet-stream", url[match.end() :], param)


def from_base64(modality: Literal["image", "audio"], mime: str, text: str, param: str) -> Media:
    text = "".join(text.split()).rstrip("=")
    try:
        data = base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        data = b""
    if not data:
        raise MediaInvalid(
            f"The {modality} in `{param}` is empty or not base64.", "Encode it again.", param=param
        )
    return Media(modality, data, mime)

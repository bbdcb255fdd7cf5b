"""Converts any supported audio to 16 kHz mono 16-bit WAV."""

import io
import threading
import wave

from infermux.core.errors import MediaInvalid, RequestTooLarge
from infermux.core.limits import MediaLimits
from infermux.core.request import Media
from infermux.media import child, transcoder
from infermux.media.cache import Decoded
from infermux.media.settings import check_decoded

# Codecs pad audio to whole frames, and a recording of exactly the allowed length should pass.
_PADDING_SECONDS = 0.25
_BYTES_PER_SECOND = transcoder.RATE * 2
_CHUNK_BYTES = 2**20


def decode(data: bytes, limits: MediaLimits, abandoned: threading.Event) -> Decoded:
    max_seconds = min(limits.audio_duration, limits.media_decoded / _BYTES_PER_SECOND)
    max_seconds += _PADDING_SECONDS
    status, samples = child.run([transcoder.__file__, str(max_seconds)], data, abandoned)
    if status == transcoder.EXIT_TOO_LONG:
        check_decoded(max_seconds * _BYTES_PER_SECOND, limits)
        raise RequestTooLarge(
            f"the audio is longer than {limits.audio_duration:g} s.",
            "Split it, or raise `limits.audio_duration`.",
        )
    if status or not samples:
        raise MediaInvalid(
            "it is damaged, holds no sound, or is not audio in a supported format.",
            "Send WAV, MP3, FLAC, Ogg, M4A, WebM, AMR or CAF.",
        )
    file = io.BytesIO()
    with wave.open(file, "wb") as output:
        output.setparams((1, 2, transcoder.RATE, 0, "NONE", ""))
        # One large copy would hold the GIL for too long.
        for start in range(0, len(samples), _CHUNK_BYTES):
            output.writeframesraw(samples[start : start + _CHUNK_BYTES])
    return Decoded((Media("audio", file.getvalue(), "audio/wav"),), len(samples))

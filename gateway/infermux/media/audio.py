"""Any supported sound to 16 kHz mono 16-bit WAV."""

import io
import threading
import wave

from infermux.core.errors import MediaInvalid, RequestTooLarge
from infermux.core.limits import MediaLimits
from infermux.core.request import Media
from infermux.media import child, transcoder
from infermux.media.cache import Decoded
from infermux.media.settings import check_decoded

# Encoders pad a sound to whole frames, and one of just the allowed length should pass.
PADDING_SECONDS = 0.25
_BYTES_A_SECOND = transcoder.RATE * 2
_PIECE = 2**20


def decode(data: bytes, limits: MediaLimits, abandoned: threading.Event) -> Decoded:
    longest = min(limits.audio_duration, limits.media_decoded / _BYTES_A_SECOND) + PADDING_SECONDS
    status, samples = child.run([transcoder.__file__, str(longest)], data, abandoned)
    if status == transcoder.TOO_LONG:
        check_decoded(longest * _BYTES_A_SECOND, limits)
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
        # One large copy would hold the interpreter's lock.
        for start in range(0, len(samples), _PIECE):
            output.writeframesraw(samples[start : start + _PIECE])
    return Decoded(Media("audio", file.getvalue(), "audio/wav"), len(samples))

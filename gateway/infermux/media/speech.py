"""A voice's samples as a file in one of OpenAI's formats, a piece at a time. This blocks."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from infermux.core.operations import Speech, SpeechFormat

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# OpenAI's, which a client of raw samples takes for granted.
RATE = 24_000
# Each format's container, codec, and bits a second.
_FORMATS = {
    "mp3": ("mp3", "libmp3lame", 64_000),
    "opus": ("ogg", "libopus", 48_000),
    "aac": ("adts", "aac", 64_000),
    "flac": ("flac", "flac", 0),
    "wav": ("wav", "pcm_s16le", 0),
    "pcm": ("s16le", "pcm_s16le", 0),
}
_AT_ONCE = {"fflags": "+bitexact", "flush_packets": "1", "page_duration": "100000"}


class _Pipe(io.BytesIO):
    """FFmpeg cannot go back to a header that has been sent."""

    def seekable(self) -> bool:
        return False

    def drain(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data


def encode_speech(
    parts: "Iterable[NDArray[np.float32]]",
    rate: int,
    kind: SpeechFormat,
    *,
    speed: float = 1,
    whole: bool = False,
) -> Iterator[Speech]:
    """A piece for each part, which is mono and from -1 to 1.

    If it is to be `whole`, it comes as one piece, and its header has its length.
    """
    import av

    container, codec, bit_rate = _FORMATS[kind]
    file = io.BytesIO() if whole else _Pipe()
    with av.open(file, "w", container, options=_AT_ONCE) as output:
        stream: Any = output.add_stream(codec, RATE, layout="mono")
        stream.bit_rate = bit_rate
        output.start_encoding()
        for part in parts:
            frame = av.AudioFrame.from_ndarray(part[None], format="flt", layout="mono")
            frame.sample_rate = rate
            for paced in [frame] if speed == 1 else _at_speed(frame, speed):
                output.mux(stream.encode(paced))
            if isinstance(file, _Pipe):
                yield Speech(file.drain())
        output.mux(stream.encode(None))
    yield Speech(file.getvalue())


def _at_speed(frame: Any, speed: float) -> Iterator[Any]:
    """At the same pitch. Asked to hurry, a voice itself reaches under twice its speed."""
    import av

    graph = av.filter.Graph()
    # One filter goes no slower than half.
    filters = [graph.add("atempo", str(speed**0.5)) for _ in range(2)]
    source = graph.add_abuffer(format="flt", sample_rate=frame.sample_rate, layout="mono")
    graph.link_nodes(source, *filters, graph.add("abuffersink")).configure()
    graph.push(frame)
    graph.push(None)
    with contextlib.suppress(EOFError):
        while True:
            paced = graph.pull()
            paced.pts = None
            yield paced


def wav_as(data: bytes, kind: SpeechFormat) -> Speech:
    """Raises ValueError for a file that cannot be read."""
    import av

    from infermux.media.transcoder import resample

    try:
        with av.open(io.BytesIO(data), "r", "wav") as file:
            parts = (frame.to_ndarray()[0] for frame in resample(file.decode(audio=0), "flt", RATE))
            (speech,) = encode_speech(parts, RATE, kind, whole=True)
    except (av.FFmpegError, IndexError) as error:
        raise ValueError(error) from None
    return speech

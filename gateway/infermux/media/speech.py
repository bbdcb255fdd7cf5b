"""Encodes speech samples in one of OpenAI's audio formats, whole or as a stream. It blocks."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from infermux.core.operations import Speech, SpeechFormat

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# OpenAI's sample rate, which a client that asks for raw samples assumes.
_SAMPLE_RATE = 24_000
# Each format's container, codec and bit rate.
_FORMATS = {
    "mp3": ("mp3", "libmp3lame", 64_000),
    "opus": ("ogg", "libopus", 48_000),
    "aac": ("adts", "aac", 64_000),
    "flac": ("flac", "flac", 0),
    "wav": ("wav", "pcm_s16le", 0),
    "pcm": ("s16le", "pcm_s16le", 0),
}
_STREAMING_OPTIONS = {"fflags": "+bitexact", "flush_packets": "1", "page_duration": "100000"}


class _Pipe(io.BytesIO):
    """An unseekable buffer, so that FFmpeg does not go back to a header that has been sent."""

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
    """Encode `parts`, which are mono samples from -1 to 1, and yield a piece for each.

    With `whole`, yield the file as one piece, whose header has its length.
    """
    import av

    container, codec, bit_rate = _FORMATS[kind]
    file = io.BytesIO() if whole else _Pipe()
    with av.open(file, "w", container, options=_STREAMING_OPTIONS) as output:
        stream: Any = output.add_stream(codec, _SAMPLE_RATE, layout="mono")
        stream.bit_rate = bit_rate
        output.start_encoding()
        for part in parts:
            frame = av.AudioFrame.from_ndarray(part[None], format="flt", layout="mono")
            frame.sample_rate = rate
            for paced in [frame] if speed == 1 else _change_speed(frame, speed):
                output.mux(stream.encode(paced))
            if isinstance(file, _Pipe):
                yield Speech(file.drain())
        output.mux(stream.encode(None))
    yield Speech(file.getvalue())


def _change_speed(frame: Any, speed: float) -> Iterator[Any]:
    """Change the speed but not the pitch. A voice model cannot reach twice its speed by itself."""
    import av

    graph = av.filter.Graph()
    # One atempo filter cannot go below half speed, so two are chained.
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
    """Convert a WAV file to another format. Raise ValueError if it cannot be read."""
    import av

    from infermux.media.transcoder import resample

    try:
        with av.open(io.BytesIO(data), "r", "wav") as file:
            frames = resample(file.decode(audio=0), "flt", _SAMPLE_RATE)
            parts = (frame.to_ndarray()[0] for frame in frames)
            (speech,) = encode_speech(parts, _SAMPLE_RATE, kind, whole=True)
    except (av.FFmpegError, IndexError) as error:
        raise ValueError(error) from None
    return speech

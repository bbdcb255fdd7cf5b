"""The child program that runs FFmpeg: an audio file on stdin, 16 kHz mono samples on stdout.

FFmpeg trusts the tables in a file, so a few kilobytes of M4A can make it fill gigabytes before it
returns a sample. Only a process can have a memory limit. This one imports little, to start quickly.
"""

import io
import itertools
import sys
from collections.abc import Iterable, Iterator

import av
from av.container import InputContainer

from infermux.system.processes import limit_self

RATE = 16_000
_SOURCE_RATES = range(1000, 384_001)
# The memory limit, on top of the file's size.
MEMORY_BYTES = 256 * 2**20
EXIT_TOO_LONG = 3
# Two channels cancel out if their sum is less than this fraction of their difference.
_CANCEL_RATIO = 0.5

_CODECS = (
    *("aac", "alac", "flac", "mp2", "mp3", "mp3float", "opus", "libopus", "vorbis"),
    *("adpcm_ima_wav", "adpcm_ms", "gsm_ms", "amrnb", "amrwb", "adpcm_ima_qt", "ilbc"),
    *sorted(name for name in av.codecs_available if name.startswith("pcm_")),
)
# FFmpeg also reads playlists and scripts, which name other URLs and files. So it gets no demuxer
# for those, and no protocol. It also gets no video decoder, which it would run to probe a file.
_OPTIONS = {
    "format_whitelist": "wav,mp3,flac,ogg,mov,matroska,aac,amr,caf",
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join(_CODECS),
}
# FFmpeg may guess the duration of these formats from their first frames.
_GUESSED_DURATION = ("mp3", "aac", "wav", "amr")


class TooLong(Exception):
    pass


def transcode(data: bytes, max_seconds: float) -> Iterator[memoryview]:
    """Yield 16-bit samples. Any error but TooLong means that the file cannot be read."""
    with av.open(io.BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore") as container:
        frames = _decode_frames(container, max_seconds)
        for channels, run in itertools.groupby(frames, lambda frame: frame.layout.nb_channels):
            if channels == 2:
                yield from _downmix(resample(run, "fltp", RATE, "stereo", frame_size=RATE))
            else:
                for frame in resample(run, "s16", RATE):
                    yield memoryview(frame.planes[0])[: frame.samples * 2]


def resample(
    frames: Iterable[av.AudioFrame],
    sample_format: str,
    rate: int,
    layout: str = "mono",
    frame_size: int | None = None,
) -> Iterator[av.AudioFrame]:
    """Convert frames to this sample format (such as "s16"), rate and channel layout."""
    # Concatenated files can change their rate or channels part-way.
    for _, run in itertools.groupby(frames, lambda f: (f.format.name, f.layout.name, f.rate)):
        resampler = av.AudioResampler(sample_format, layout, rate, frame_size, threads=1)
        for frame in run:
            yield from resampler.resample(frame)
        yield from resampler.resample(None)


def _downmix(frames: Iterable[av.AudioFrame]) -> Iterator[memoryview]:
    """Mix stereo down to mono. A miswired microphone inverts a channel, making the sum silent."""
    import numpy as np

    for frame in frames:
        left, right = np.nan_to_num(frame.to_ndarray())
        mid, side = (left + right) / 2, (left - right) / 2
        mono = side if np.abs(mid).sum() < _CANCEL_RATIO * np.abs(side).sum() else mid
        yield (mono * 32768).round().clip(-32768, 32767).astype("<i2").data.cast("B")


def _decode_frames(container: InputContainer, max_seconds: float) -> Iterator[av.AudioFrame]:
    streams = [s for s in container.streams.audio if s.codec_context and s.name in _CODECS]
    if not streams:
        raise ValueError("no audio in a supported codec")
    declared = (container.duration or 0) / av.time_base
    if declared > max_seconds and container.format.name not in _GUESSED_DURATION:
        raise TooLong
    # The stack of each thread would count against the memory limit.
    streams[0].codec_context.thread_count = 1
    seconds = 0.0
    for packet in container.demux(streams[0]):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            # Skip the packet, as players do. A tag inside an MP3, or a truncated end, raises this.
            continue
        for frame in frames:
            if frame.sample_rate not in _SOURCE_RATES:
                raise ValueError("unsupported sample rate")
            # A header may lie or say nothing, so the samples are counted too.
            seconds += frame.samples / frame.sample_rate
            if seconds > max_seconds:
                raise TooLong
            frame.pts = None
            yield frame


def main(max_seconds: float) -> int:
    data = sys.stdin.buffer.read()
    limit_self(memory=MEMORY_BYTES + len(data), cpu_seconds=30 + int(max_seconds / 30))
    try:
        sys.stdout.buffer.writelines(transcode(data, max_seconds))
    except TooLong:
        return EXIT_TOO_LONG
    return 0


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1])))

"""The program that runs FFmpeg: a sound file on its input, raw 16 kHz mono samples on its output.

FFmpeg believes the tables in a file, so a few kilobytes of M4A can make it fill gigabytes before
it returns a sample. Only a process can be given a limit on that. This one imports nothing of ours,
so that it starts quickly.
"""

import io
import itertools
import sys
from collections.abc import Iterable, Iterator

import av
from av.container import InputContainer

from infermux.system.processes import limit_self

RATE = 16_000
SOURCE_RATES = range(1000, 384_001)
# Beyond the file itself.
MEMORY = 256 * 2**20
# The exit status for a sound that is over the limit.
TOO_LONG = 3
# Two channels cancel out if their sum is less than this share of their difference.
_CANCELLED = 0.5

_CODECS = (
    *("aac", "alac", "flac", "mp2", "mp3", "mp3float", "opus", "libopus", "vorbis"),
    *("adpcm_ima_wav", "adpcm_ms", "gsm_ms", "amrnb", "amrwb", "adpcm_ima_qt", "ilbc"),
    *sorted(name for name in av.codecs_available if name.startswith("pcm_")),
)
# FFmpeg also reads playlists and scripts, which name other URLs and files. It gets no such
# reader, and no protocol to open anything with. Nor does it decode video or cover art to probe.
_OPTIONS = {
    "format_whitelist": "wav,mp3,flac,ogg,mov,matroska,aac,amr,caf",
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join(_CODECS),
}
# FFmpeg may guess the length of these from their first frames.
_GUESSED_LENGTH = ("mp3", "aac", "wav", "amr")


class TooLong(Exception):
    pass


def transcode(data: bytes, longest: float) -> Iterator[memoryview]:
    """16-bit samples. Any error but TooLong means that the file cannot be read."""
    with av.open(io.BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore") as container:
        frames = _frames(container, longest)
        for channels, run in itertools.groupby(frames, lambda frame: frame.layout.nb_channels):
            if channels == 2:
                yield from _mixed(resample(run, "fltp", RATE, "stereo", frame_size=RATE))
            else:
                for frame in resample(run, "s16", RATE):
                    yield memoryview(frame.planes[0])[: frame.samples * 2]


def resample(
    frames: Iterable[av.AudioFrame],
    kind: str,
    rate: int,
    layout: str = "mono",
    frame_size: int | None = None,
) -> Iterator[av.AudioFrame]:
    """Frames with samples of this kind, such as "s16", at this rate."""
    # Joined files change their rate or channels part-way.
    for _, run in itertools.groupby(frames, lambda f: (f.format.name, f.layout.name, f.rate)):
        resampler = av.AudioResampler(kind, layout, rate, frame_size, threads=1)
        for frame in run:
            yield from resampler.resample(frame)
        yield from resampler.resample(None)


def _mixed(frames: Iterable[av.AudioFrame]) -> Iterator[memoryview]:
    """Stereo as mono. A miswired microphone inverts one channel, and their sum is then silent."""
    import numpy as np

    for frame in frames:
        left, right = np.nan_to_num(frame.to_ndarray())
        both, apart = (left + right) / 2, (left - right) / 2
        mono = apart if np.abs(both).sum() < _CANCELLED * np.abs(apart).sum() else both
        yield (mono * 32768).round().clip(-32768, 32767).astype("<i2").data.cast("B")


def _frames(container: InputContainer, longest: float) -> Iterator[av.AudioFrame]:
    streams = [s for s in container.streams.audio if s.codec_context and s.name in _CODECS]
    if not streams:
        raise ValueError("no audio in a supported codec")
    declared = (container.duration or 0) / av.time_base
    if declared > longest and container.format.name not in _GUESSED_LENGTH:
        raise TooLong
    # The stack of each thread would count against the memory limit.
    streams[0].codec_context.thread_count = 1
    seconds = 0.0
    for packet in container.demux(streams[0]):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            # As players do. A tag in the middle of an MP3, or a cut-off end, looks like this.
            continue
        for frame in frames:
            if frame.sample_rate not in SOURCE_RATES:
                raise ValueError("unsupported sample rate")
            # A header may lie or say nothing, so the samples are counted too.
            seconds += frame.samples / frame.sample_rate
            if seconds > longest:
                raise TooLong
            frame.pts = None
            yield frame


def main(longest: float) -> int:
    data = sys.stdin.buffer.read()
    limit_self(memory=MEMORY + len(data), cpu_seconds=30 + int(longest / 30))
    try:
        sys.stdout.buffer.writelines(transcode(data, longest))
    except TooLong:
        return TOO_LONG
    return 0


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1])))

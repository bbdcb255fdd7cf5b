"""The child program that samples a video's frames at even intervals, each with its timestamp."""

import bisect
import io
import sys
from collections.abc import Iterator
from typing import Any

import av

from infermux.core.errors import MediaInvalid, RequestTooLarge
from infermux.core.limits import MediaLimits
from infermux.core.request import Media, Text
from infermux.media import child
from infermux.media.cache import Decoded

_MAX_SIDE_PIXELS = 768
_CODECS = (
    "h264",
    "hevc",
    "vp8",
    "vp9",
    "libdav1d",
    "av1",
    "mpeg4",
    "mjpeg",
    "gif",
    "prores",
    "h263",
)
# As for audio, FFmpeg gets no demuxer for playlists, and no protocol to open anything with.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,gif",
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join(_CODECS),
}


def read(data: bytes, limits: MediaLimits) -> Decoded:
    try:
        with av.open(io.BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore") as file:
            return _sample_frames(file, limits)
    except (av.FFmpegError, ValueError):
        raise MediaInvalid(
            "it is damaged, or not a video in a supported format.",
            "Send MP4, MOV, WebM, MKV, AVI or GIF.",
        ) from None


def _sample_frames(file: Any, limits: MediaLimits) -> Decoded:
    stream = file.streams.best("video")
    if not (stream and stream.codec_context and stream.codec_context.name in _CODECS):
        raise ValueError("no video in a supported codec")
    _check_pixels(stream.codec_context, limits)
    # The stack of each thread would count against the memory limit.
    stream.codec_context.thread_count = 1
    # A browser's recording has no duration in its header, so the packets' timestamps give it.
    packets = sorted(
        (packet.dts if packet.pts is None else packet.pts, packet.duration or 0, packet.is_keyframe)
        for packet in file.demux(stream)
        if packet.size and not packet.is_discard and (packet.pts, packet.dts) != (None, None)
    )
    (start, _, _), (last, last_duration, _) = min(packets), max(packets)
    timestamps, length = [pts for pts, _, _ in packets], last + last_duration - start
    seconds = float(length * stream.time_base)
    # Take one frame a second, up to the limit, each from the middle of its interval.
    count = min(max(round(seconds), 2), limits.video_frames)
    shown = (bisect.bisect(timestamps, start + length * (at + 0.5) / count) for at in range(count))
    wanted = sorted({timestamps[max(at - 1, 0)] for at in shown})
    keyframes = [pts for pts, _, is_key in packets if is_key] or [start]

    sound_note = ", without its sound" if file.streams.audio else ""
    parts: list[Text | Media] = [Text(f"[A video of {seconds:.1f} s, as frames{sound_note}]")]
    total_bytes = 0
    for pts, frame in zip(wanted, _frames_at(file, stream, wanted, keyframes), strict=True):
        _check_pixels(frame, limits)
        image, jpeg = _to_upright_image(frame, stream.sample_aspect_ratio or 1), io.BytesIO()
        image.save(jpeg, "JPEG", quality=90)
        parts.append(Text(f"[At {float((pts - start) * stream.time_base):.1f} s]"))
        parts.append(Media("image", jpeg.getvalue(), "image/jpeg", taken_from="video"))
        total_bytes += 3 * image.width * image.height
    return Decoded(tuple(parts), total_bytes, ("video_sound",) if sound_note else ())


def _frames_at(file: Any, stream: Any, wanted: list[int], keyframes: list[int]) -> Iterator[Any]:
    """Yield the frame at each `wanted` timestamp, seeking by keyframe and decoding none twice."""
    frames: Iterator[Any] = iter(())
    frame = reached = None
    for pts in wanted:
        keyframe = keyframes[max(bisect.bisect(keyframes, pts) - 1, 0)]
        if reached is None or keyframe > reached:
            file.seek(keyframe, stream=stream)
            frames = file.decode(stream)
        for frame in frames:
            if (reached := frame.pts) is None or reached >= pts:
                break
        if frame is None:
            raise ValueError("no frame")
        yield frame


def _to_upright_image(frame: Any, pixel_aspect_ratio: float) -> Any:
    width, height = frame.width * pixel_aspect_ratio, frame.height
    scale = min(_MAX_SIDE_PIXELS / max(width, height), 1)
    width, height = (max(round(side * scale), 1) for side in (width, height))
    image = frame.reformat(width, height, "rgb24", interpolation="AREA", threads=1).to_image()
    return image.rotate(frame.rotation, expand=True)


def _check_pixels(sized: Any, limits: MediaLimits) -> None:
    if sized.width * sized.height > limits.image_pixels:
        raise RequestTooLarge(
            f"the video's frames have more than {limits.image_pixels:,} pixels.",
            "Scale it down, or raise `limits.image_pixels`.",
        )


if __name__ == "__main__":
    sys.exit(child.serve(read))

"""The `[limits]` config table."""

from typing import Annotated

from msgspec import Meta, Struct

from infermux.core.units import Duration, Size

Count = Annotated[int, Meta(ge=1)]


class MediaLimits(Struct, frozen=True, kw_only=True):
    media_items: Annotated[int, Meta(ge=0)] = 256
    media_size: Size = Size(25 * 2**20)
    media_decoded: Size = Size(2 * 2**30)
    # Pillow has a ceiling of its own, just above this.
    image_pixels: Annotated[int, Meta(ge=1, le=178_000_000)] = 50_000_000
    audio_duration: Duration = Duration(3600)
    document_pages: Count = 500
    video_frames: Annotated[int, Meta(ge=2)] = 16


class Limits(MediaLimits, frozen=True, kw_only=True):
    body: Size = Size(64 * 2**20)
    json_depth: Annotated[int, Meta(ge=8, le=256)] = 128
    json_values: Count = 1_000_000
    messages: Count = 20_000
    choices: Count = 128
    inputs: Count = 2048
    speech_characters: Count = 50_000
    tokenized_characters: Count = 2_000_000
    images: Count = 10
    image_steps: Count = 150
    generated_pixels: Count = 2**21
    waiting: Count = 512
    all_bodies: Size = Size(2**30)
    connections: Count = 4096
    client_timeout: Duration = Duration(60)
    # This limit applies to each API key separately.
    stored_responses: Size = Size(64 * 2**20)

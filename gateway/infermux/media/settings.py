"""The `[media]` config table, and checks of the media keys of `[limits]`."""

from typing import Annotated

from msgspec import Meta, Struct

from infermux.core.errors import RequestTooLarge
from infermux.core.limits import MediaLimits
from infermux.core.units import Duration, Size, format_size


class MediaSettings(Struct, frozen=True, kw_only=True):
    allowed_domains: tuple[str, ...] = ()
    allowed_networks: tuple[str, ...] = ()
    allowed_local_paths: tuple[str, ...] = ()
    max_redirects: Annotated[int, Meta(ge=0, le=20)] = 3
    fetch_timeout: Duration = Duration(30)
    cache: Size = Size(256 * 2**20)
    cache_time: Duration = Duration(600)


def limit_values(limits: MediaLimits) -> dict[str, float]:
    """Return the media keys of `limits`, which may be the whole `[limits]` table."""
    return {name: getattr(limits, name) for name in MediaLimits.__struct_fields__}


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestTooLarge(
            f"it is larger than {format_size(limit)}.",
            "Send a smaller file, or raise `limits.media_size`.",
        )


def check_decoded(size: float, limits: MediaLimits) -> None:
    if size > limits.media_decoded:
        raise RequestTooLarge(
            f"the request's media decodes to more than {format_size(limits.media_decoded)}.",
            "Send fewer or smaller items, or raise `limits.media_decoded`.",
        )


def check_items(count: int, limits: MediaLimits, subject: str) -> None:
    if count > limits.media_items:
        raise RequestTooLarge(
            f"{subject} {count} images and sounds, and at most {limits.media_items} are allowed.",
            "Send fewer, or raise `limits.media_items`.",
        )

"""What a `source` names: a server, a local path or a hub repository."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from msgspec import Struct

from infermux.core.errors import InvalidModel, quote
from infermux.weights.formats.finder import Formats, or_installed

_NAME = r"[A-Za-z0-9_][\w.-]{0,95}"
_HUB_ID = re.compile(
    rf"(?:(?:https?://)?(?:huggingface|hf)\.co/|hf://)?(?P<repo>{_NAME}/{_NAME})/?"
    r"(?::(?P<tag>[\w.-]+))?(?:@(?P<revision>\w[\w./-]*))?(?::(?P<late_tag>[\w.-]+))?",
    re.ASCII,
)


class HubSource(Struct, frozen=True):
    repo: str
    tag: str | None = None
    revision: str | None = None


class UrlSource(Struct, frozen=True):
    url: str


Source = HubSource | UrlSource | Path


def parse_source(text: str, base: Path, known: Formats = ()) -> Source:
    """Read a source. A path that exists, starting at `base`, wins over a hub id."""
    hub = _HUB_ID.fullmatch(text)
    if "://" in text and not hub:
        return _url(text)
    try:
        path = base / Path(text).expanduser()
        if not hub or path.exists():
            return path
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidModel(f"{quote(text)} is not a usable path ({error}).") from None
    # "models/a.gguf" is a mistyped path far more often than a repository, unless it has a tag.
    suffixes = (s for each in or_installed(known) for s in (each.suffix, *each.lookalikes) if s)
    if text.endswith(tuple(suffixes)) and not hub["tag"] and path.parent.is_dir():
        return path
    return HubSource(hub["repo"], hub["tag"] or hub["late_tag"], hub["revision"])


def _url(text: str) -> UrlSource:
    try:
        httpx.URL(text)
        url = urlsplit(text)
        usable = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except (ValueError, httpx.InvalidURL):
        usable = False
    if not usable or url.username or url.query or url.fragment or not text.isprintable():
        # The text is not repeated, because it may hold a password.
        raise InvalidModel(
            "The source is not a plain http or https URL.",
            'Write it like "http://host:8000/v1", and put any key in `options.api_key`.',
        )
    if url.hostname in ("huggingface.co", "hf.co"):
        raise InvalidModel(
            f"{quote(text)} is a page on the hub.", 'Write "org/name" or "org/name:Q4_K_M".'
        )
    return UrlSource(text)


def short_name(source: Source, known: Formats = ()) -> str:
    """The name that a model gets when it is served without a config."""
    if isinstance(source, HubSource):
        return source.repo.partition("/")[2] + (f":{source.tag}" if source.tag else "")
    if isinstance(source, UrlSource):
        return urlsplit(source.url).netloc
    name = source.name if source.name not in ("", "..") else source.resolve().name
    suffixes = "|".join(map(re.escape, model_suffixes(known)))
    return re.sub(rf"(-\d{{5}}-of-\d{{5}})?({suffixes})$", "", name, flags=re.IGNORECASE)


def model_suffixes(known: Formats = ()) -> tuple[str, ...]:
    """How the files end that are each a whole model."""
    return tuple(each.suffix for each in or_installed(known) if each.suffix and not each.is_folder)

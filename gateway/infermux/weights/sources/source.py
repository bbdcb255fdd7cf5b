"""Parsing a `source`, which names a server, a local path or a hub repository."""

import os
import re
from pathlib import Path, PurePosixPath
from urllib import parse
from urllib.parse import urlsplit

import httpx
from msgspec import Struct

from infermux.core.errors import InvalidModel, quote
from infermux.weights.formats.finder import Formats, or_installed
from infermux.weights.formats.names import SHARD

_NAME = r"[A-Za-z0-9_][\w.-]{0,95}"
_HUB_ID = re.compile(
    rf"(?P<repo>{_NAME}/{_NAME})/?"
    r"(?::(?P<tag>[\w.-]+))?(?:@(?P<revision>\w[\w./-]*))?(?::(?P<late_tag>[\w.-]+))?",
    re.ASCII,
)
_HUB_LINK = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co\.?(?::443)?(?![^/?#])"
    r"(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.IGNORECASE,
)
# A revision is one path segment, except for the hub's own refs, such as refs/pr/1.
_WITHIN_REPO = re.compile(
    r"(?P<repo>[^/]+/[^/]+)/(?P<view>tree|commit|blob|resolve|raw)"
    r"/(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)(?:/(?P<path>.+))?"
)
# First path segments that are not a model's owner, and what to call each in an error.
_NON_MODEL_SECTIONS = {
    "datasets": "a dataset",
    "spaces": "a Space",
    "collections": "a collection",
} | dict.fromkeys(
    ("api", "blog", "buckets", "docs", "organizations", "papers", "settings"), "a page on the hub"
)
# A file name prefix that does not identify the model, as in "model-Q4_0" or "Q4_0".
_GENERIC_PREFIX = re.compile(r"(ggml-|openvino_)?model\b[-.]?|(ggml-)?model_|(?=(i?q|b?f)\d)", re.I)


class HubSource(Struct, frozen=True):
    repo: str
    tag: str | None = None
    revision: str | None = None
    # The file that a link names, or the folder, which then ends with a slash.
    path: str | None = None


class UrlSource(Struct, frozen=True):
    url: str


Source = HubSource | UrlSource | Path


def parse_source(text: str, base: Path, known: Formats = ()) -> Source:
    """Parse a source. An existing path, relative to `base`, takes precedence over a hub id."""
    link, hub = _HUB_LINK.fullmatch(text.strip()), _HUB_ID.fullmatch(text)
    if link and ("://" in text or not os.path.exists(base / text)):  # noqa: PTH110
        return _parse_hub_link(link["path"].strip("/"), link["query"] or "")
    if text.startswith("hf://"):
        return _parse_hub_link(text.removeprefix("hf://").strip("/"), "")
    if "://" in text:
        return _parse_url(text)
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


def _parse_hub_link(address: str, query: str) -> HubSource:
    """Parse a link to the hub, given its path (`address`) and its query string."""
    remedy = 'Give the link of a model or of one of its files, or write "org/name:Q4_K_M".'
    if what := _NON_MODEL_SECTIONS.get(address.partition("/")[0].lower()):
        raise InvalidModel(f"The link to {quote(address)} is {what}, not a model.", remedy)
    within = _WITHIN_REPO.fullmatch(address)
    hub = _HUB_ID.fullmatch(
        parse.unquote(f"{within['repo']}@{within['revision']}" if within else address)
    )
    path = parse.unquote(within["path"] or "") if within else ""
    if path and within and within["view"] == "tree":
        path += "/"
    # The hub adds this parameter while a repository's page shows the details of one file.
    if shown := re.search(r"(?:^|&)show_file_info=([^&]+)", query):
        path = parse.unquote(shown[1])
    tag = hub and (hub["tag"] or hub["late_tag"])
    if not hub or (path and tag) or ".." in f"{path}/{hub['revision']}".split("/"):
        cause = f"The link to {quote(address)} is a page on the hub, not a model."
        raise InvalidModel(cause, remedy)
    if path.endswith(".onnx.json"):
        path = path.removesuffix(".json")
    # "latest" is Ollama's word for no tag.
    return HubSource(
        hub["repo"],
        None if tag == "latest" else tag,
        None if hub["revision"] == "main" else hub["revision"],
        path or None,
    )


def stands_for_folder(path: str) -> bool:
    """Whether a link to `path` means the model in its folder, and not that one file."""
    return path.endswith(("/", ".json", ".safetensors"))


def is_link(text: str) -> bool:
    """Whether a hub source is written as a browser shows it, and not as hf.co/org/name:TAG."""
    return not _HUB_ID.fullmatch(re.sub(r"^(huggingface|hf)\.co/", "", text))


def normalize_source(text: str, base: Path) -> str:
    """Return a source as it should be saved in a config. A repository's link becomes its id."""
    source = parse_source(text, base)
    if not isinstance(source, HubSource) or not is_link(text):
        return text
    if source.path:
        view = "tree" if source.path.endswith("/") else "blob"
        place = f"{parse.quote(source.revision or 'main', safe='')}/{parse.quote(source.path)}"
        return f"hf.co/{source.repo}/{view}/{place}"
    tag, revision = source.tag and f":{source.tag}", source.revision and f"@{source.revision}"
    hub_id = f"{source.repo}{tag or ''}{revision or ''}"
    # Keep the link if a local folder has the same name as the id, and would shadow it.
    return hub_id if parse_source(hub_id, base) == source else text


def _parse_url(text: str) -> UrlSource:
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
    if (url.hostname or "").removeprefix("www.") in ("huggingface.co", "hf.co"):
        raise InvalidModel(
            f"{quote(text)} is a page on the hub.", 'Write "org/name" or "org/name:Q4_K_M".'
        )
    return UrlSource(text)


def short_name(source: Source, known: Formats = ()) -> str:
    """Return the name that a model gets when it is served without a config."""
    if isinstance(source, HubSource) and source.path:
        return _name_from_link(source, source.path)
    if isinstance(source, HubSource):
        return source.repo.partition("/")[2] + (f":{source.tag}" if source.tag else "")
    if isinstance(source, UrlSource):
        return urlsplit(source.url).netloc
    name = source.name if source.name not in ("", "..") else source.resolve().name
    suffixes = "|".join(map(re.escape, model_suffixes(known)))
    return re.sub(rf"(-\d{{5}}-of-\d{{5}})?({suffixes})$", "", name, flags=re.IGNORECASE)


def _name_from_link(source: HubSource, path: str) -> str:
    """Name a model after its file, or after its repository if that is generic (model.gguf)."""
    if stands_for_folder(path):
        label = PurePosixPath(path.rpartition("/")[0]).name
    else:
        label = PurePosixPath(SHARD.sub("", path)).stem
        if not (generic := _GENERIC_PREFIX.match(label)):
            return label
        label = label[generic.end() :]
    return short_name(HubSource(source.repo, label))


def model_suffixes(known: Formats = ()) -> tuple[str, ...]:
    """Return the file suffixes of the formats that keep a whole model in one file."""
    return tuple(each.suffix for each in or_installed(known) if each.suffix and not each.is_folder)

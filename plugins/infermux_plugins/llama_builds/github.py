"""llama.cpp's releases on GitHub: which there are, and where their files lie. All block."""

import os
import re
import time
from collections.abc import Callable
from typing import TypeVar

import httpx
import msgspec

from infermux.sdk import quote
from infermux.sdk.unstable import ConfigError, SourceUnavailable, client_for
from infermux_plugins.llama_builds.pins import TAG, Asset, Release, pinned_release

T = TypeVar("T")
_GITHUB, _GITHUB_API = "https://github.com", "https://api.github.com"
_REPOSITORY = "ggml-org/llama.cpp"
# Each release lists dozens of files, and the latest few may still be getting theirs.
_RELEASES_PER_PAGE, _MOST_PAGES = 10, 10
_OFFLINE = "Check the network, or give a copy of the release's archive as --from."


class _Asset(msgspec.Struct):
    name: str
    state: str = "uploaded"
    digest: str | None = None


class _Release(msgspec.Struct):
    tag_name: str
    assets: list[_Asset]
    draft: bool = False

    def with_checksums(self) -> Release:
        """Only the files that are whole, and that GitHub has a SHA-256 of."""
        digests = ((a, re.fullmatch(r"sha256:([0-9a-f]{64})", a.digest or "")) for a in self.assets)
        whole = (Asset(a.name, found[1]) for a, found in digests if found and a.state == "uploaded")
        return Release(self.tag_name, tuple(whole))


def _site() -> str:
    return os.environ.get("INFERMUX_GITHUB_URL", "").rstrip("/") or _GITHUB


def downloads_url() -> str:
    """A release's file is at TAG/NAME below this."""
    return f"{_site()}/{_REPOSITORY}/releases/download"


def source_url(tag: str) -> str:
    return f"{_site()}/{_REPOSITORY}/archive/refs/tags/{tag}.tar.gz"


def api_headers(url: str) -> dict[str, str]:
    """The user's token goes only to GitHub itself."""
    token = os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN")
    signed = token and url.startswith(f"{_GITHUB_API}/")
    return {"authorization": f"Bearer {token}"} if signed else {}


def find_release(version: str | None, suits: Callable[[Release], bool]) -> Release:
    """`version` is what the user gave. "latest" is the latest build that `suits` accepts."""
    if version and version.lower() == "latest":
        return _latest(suits)
    if (tag := build_tag(version)) == TAG:
        return pinned_release()
    response = _get(_api_url(f"releases/tags/{tag}"), missing=tag)
    return _decoded(response, _Release).with_checksums()


def build_tag(version: str | None) -> str:
    """The bNNNN that a version stands for. A vX.Y.Z release holds only the name of its build."""
    version = (version or TAG).strip().lower()
    if re.fullmatch(r"v?\d+\.\d+\.\d+", version):
        named = f"v{version.removeprefix('v')}"
        version = _get(f"{downloads_url()}/{named}/nightly-tag.txt", missing=named).text.strip()
    if not re.fullmatch(r"b?[0-9]+", version):
        cause = f"{quote(version)} is not a version of llama.cpp."
        raise ConfigError(cause, f"Give `latest`, or a tag such as {TAG} or v1.0.0.")
    return f"b{version.removeprefix('b')}"


def _latest(suits: Callable[[Release], bool]) -> Release:
    """What GitHub calls the latest is a vX.Y.Z, since every build is marked as a prerelease."""
    for page in range(1, _MOST_PAGES + 1):
        response = _get(_api_url(f"releases?per_page={_RELEASES_PER_PAGE}&page={page}"))
        listed = _decoded(response, list[_Release])
        builds = [r for r in listed if re.fullmatch(r"b[0-9]+", r.tag_name) and not r.draft]
        for build in sorted(builds, key=lambda build: -int(build.tag_name[1:])):
            if suits(release := build.with_checksums()):
                return release
        if "next" not in response.links:
            break
    cause = "None of llama.cpp's latest releases has an archive for this machine."
    raise SourceUnavailable(cause, "Name one with --version, or build it with --from source.")


def _api_url(path: str) -> str:
    """Any site but GitHub's own has its API where GitHub Enterprise does."""
    api = _GITHUB_API if _site() == _GITHUB else f"{_site()}/api/v3"
    return f"{api}/repos/{_REPOSITORY}/{path}"


def _get(url: str, missing: str = "") -> httpx.Response:
    """`missing` is the release that does not exist if the answer is 404."""
    try:
        with client_for(url) as client:
            response = client.get(url, headers=api_headers(url))
    except httpx.HTTPError as error:
        cause = f"llama.cpp's releases cannot be reached: {quote(str(error) or repr(error))}."
        raise SourceUnavailable(cause, _OFFLINE) from None
    if response.is_success:
        return response
    if response.status_code == httpx.codes.NOT_FOUND and missing:
        raise ConfigError(f"llama.cpp has no release {missing}.", "Give another --version.")
    if (seconds := _seconds_limited(response)) is not None:
        raise SourceUnavailable(
            f"GitHub has had too many requests from here, and allows more in {seconds // 60 + 1}"
            " minutes.",
            "Retry then, or set GITHUB_TOKEN, which has a higher limit.",
        )
    remedy = "Correct GITHUB_TOKEN." if response.status_code == 401 else _OFFLINE
    raise SourceUnavailable(f"llama.cpp's releases answered HTTP {response.status_code}.", remedy)


def _seconds_limited(response: httpx.Response) -> int | None:
    headers = response.headers
    if (after := headers.get("retry-after", "")).isdecimal():
        return int(after)
    reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(int(reset) - int(time.time()), 0)
    return None


def _decoded(response: httpx.Response, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(response.content, type=shape)
    except ValueError as error:
        cause = f"The list of llama.cpp's releases is not as GitHub writes it ({error})."
        raise SourceUnavailable(cause, _OFFLINE) from None

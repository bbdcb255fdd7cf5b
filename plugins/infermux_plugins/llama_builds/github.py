"""Finding llama.cpp's releases on GitHub, and the URLs of their files. These block."""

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
# Each release lists dozens of files, and the newest few may still be uploading theirs.
_RELEASES_PER_PAGE = 10
_MAX_PAGES = 10
_OFFLINE_REMEDY = "Check the network, or give a copy of the release's archive as --from."


class _Asset(msgspec.Struct):
    name: str
    state: str = "uploaded"
    digest: str | None = None


class _Release(msgspec.Struct):
    tag_name: str
    assets: list[_Asset]
    draft: bool = False

    def with_checksums(self) -> Release:
        """Keep only the files that are fully uploaded, and for which GitHub has a SHA-256."""
        digests = ((a, re.fullmatch(r"sha256:([0-9a-f]{64})", a.digest or "")) for a in self.assets)
        whole = (Asset(a.name, found[1]) for a, found in digests if found and a.state == "uploaded")
        return Release(self.tag_name, tuple(whole))


def _base_url() -> str:
    return os.environ.get("INFERMUX_GITHUB_URL", "").rstrip("/") or _GITHUB


def downloads_url() -> str:
    """Return the URL under which a release's file is at TAG/NAME."""
    return f"{_base_url()}/{_REPOSITORY}/releases/download"


def source_url(tag: str) -> str:
    return f"{_base_url()}/{_REPOSITORY}/archive/refs/tags/{tag}.tar.gz"


def api_headers(url: str) -> dict[str, str]:
    """Return the user's token as a header, but only for a URL of GitHub's own API."""
    token = os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN")
    signed = token and url.startswith(f"{_GITHUB_API}/")
    return {"authorization": f"Bearer {token}"} if signed else {}


def find_release(version: str | None, suits: Callable[[Release], bool]) -> Release:
    """Find the release for --version. "latest" is the newest build that `suits` accepts."""
    if version and version.lower() == "latest":
        return _latest(suits)
    if (tag := build_tag(version)) == TAG:
        return pinned_release()
    response = _get(_api_url(f"releases/tags/{tag}"), missing=tag)
    return _decode(response, _Release).with_checksums()


def build_tag(version: str | None) -> str:
    """Resolve a version to its bNNNN tag. A vX.Y.Z release holds only the name of its build."""
    version = (version or TAG).strip().lower()
    if re.fullmatch(r"v?\d+\.\d+\.\d+", version):
        named = f"v{version.removeprefix('v')}"
        version = _get(f"{downloads_url()}/{named}/nightly-tag.txt", missing=named).text.strip()
    if not re.fullmatch(r"b?[0-9]+", version):
        cause = f"{quote(version)} is not a version of llama.cpp."
        raise ConfigError(cause, f"Give `latest`, or a tag such as {TAG} or v1.0.0.")
    return f"b{version.removeprefix('b')}"


def _latest(suits: Callable[[Release], bool]) -> Release:
    """Find the newest suitable build. Builds are prereleases, which GitHub's "latest" skips."""
    for page in range(1, _MAX_PAGES + 1):
        response = _get(_api_url(f"releases?per_page={_RELEASES_PER_PAGE}&page={page}"))
        listed = _decode(response, list[_Release])
        builds = [r for r in listed if re.fullmatch(r"b[0-9]+", r.tag_name) and not r.draft]
        for build in sorted(builds, key=lambda build: -int(build.tag_name[1:])):
            if suits(release := build.with_checksums()):
                return release
        if "next" not in response.links:
            break
    cause = "None of llama.cpp's latest releases has an archive for this machine."
    raise SourceUnavailable(cause, "Name one with --version, or build it with --from source.")


def _api_url(path: str) -> str:
    """Build an API URL. Any site other than github.com is taken to be GitHub Enterprise."""
    api = _GITHUB_API if _base_url() == _GITHUB else f"{_base_url()}/api/v3"
    return f"{api}/repos/{_REPOSITORY}/{path}"


def _get(url: str, missing: str = "") -> httpx.Response:
    """GET a URL. A 404 is reported as the release `missing` not existing, if that is given."""
    try:
        with client_for(url) as client:
            response = client.get(url, headers=api_headers(url))
    except httpx.HTTPError as error:
        cause = f"llama.cpp's releases cannot be reached: {quote(str(error) or repr(error))}."
        raise SourceUnavailable(cause, _OFFLINE_REMEDY) from None
    if response.is_success:
        return response
    if response.status_code == httpx.codes.NOT_FOUND and missing:
        raise ConfigError(f"llama.cpp has no release {missing}.", "Give another --version.")
    if (seconds := _rate_limit_wait_seconds(response)) is not None:
        raise SourceUnavailable(
            f"GitHub has had too many requests from here, and allows more in {seconds // 60 + 1}"
            " minutes.",
            "Retry then, or set GITHUB_TOKEN, which has a higher limit.",
        )
    remedy = "Correct GITHUB_TOKEN." if response.status_code == 401 else _OFFLINE_REMEDY
    raise SourceUnavailable(f"llama.cpp's releases answered HTTP {response.status_code}.", remedy)


def _rate_limit_wait_seconds(response: httpx.Response) -> int | None:
    headers = response.headers
    if (after := headers.get("retry-after", "")).isdecimal():
        return int(after)
    reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(int(reset) - int(time.time()), 0)
    return None


def _decode(response: httpx.Response, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(response.content, type=shape)
    except ValueError as error:
        cause = f"The list of llama.cpp's releases is not as GitHub writes it ({error})."
        raise SourceUnavailable(cause, _OFFLINE_REMEDY) from None

"""Downloading large files into the hub cache, with resumption and a SHA-256 check.

huggingface_hub discards a partial file, and checks only the size of a complete one.
"""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path

import filelock

from infermux.core.errors import DownloadFailed, InfermuxError
from infermux.system import files
from infermux.weights.disk import file_size
from infermux.weights.sources.progress import ProgressTracker
from infermux.weights.sources.retries import http_status, retry_if_rate_limited, retry_until_stalled

# The hub serves files of this size or more only through its own protocol, not over plain HTTP.
MAX_HTTP_BYTES = 50 * 10**9
_MAX_STALLED_ATTEMPTS = 4
_TIMEOUT_SECONDS = 60


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_digest(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{64}", text))


def _partial_path(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.infermux.incomplete")


def fetched_bytes(blob: Path) -> int:
    return file_size(blob) or file_size(_partial_path(blob))


def _lock(blob: Path) -> filelock.BaseFileLock:
    blob.parent.mkdir(parents=True, exist_ok=True)
    # huggingface_hub takes the same lock when it downloads this blob.
    locks = blob.parents[2] / ".locks" / blob.parents[1].name
    locks.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(locks / f"{blob.name}.lock")


def fetch_prefix(
    url: str,
    partial: Path,
    size: int,
    on_progress: Callable[[int], object] = int,
    tracker: ProgressTracker | None = None,
    *,
    up_to: int,
) -> None:
    """Append to `partial` until it has at least the first `up_to` of a file's `size` bytes."""
    append = functools.partial(
        _append, url, partial, size, on_progress, tracker or ProgressTracker(), up_to
    )

    def resume() -> None:
        while (before := file_size(partial)) < min(up_to, size):
            retry_if_rate_limited(append)
            if file_size(partial) <= before:
                return

    retry_until_stalled(resume, partial, _is_transient, _MAX_STALLED_ATTEMPTS)


def _is_transient(error: BaseException) -> bool:
    # The status comes first, because huggingface_hub's HTTP errors are OSErrors too.
    if status := http_status(error):
        return status >= 500
    return isinstance(error, Exception) and not isinstance(error, InfermuxError | OSError)


def seed_download(blob: Path, start: Path, count: int) -> None:
    """Reuse the first `count` bytes of `start` for a blob's download, unless that has more."""
    with _lock(blob), start.open("rb") as source:
        if fetched_bytes(blob) < count:
            _partial_path(blob).write_bytes(source.read(count))


def fetch_blob(
    url: str, blob: Path, size: int, on_progress: Callable[[int], object], tracker: ProgressTracker
) -> None:
    """Download `blob`, whose name is its SHA-256. `on_progress` gets each change in its size."""
    partial = _partial_path(blob)
    with _lock(blob):
        if blob.exists():
            return
        fetch_prefix(url, partial, size, on_progress, tracker, up_to=size)
        tracker.check()
        partial.touch()
        if sha256_of(partial) != blob.name:
            partial.unlink()
            raise damaged_download(url)
        files.replace(partial, blob)


def damaged_download(name: str) -> DownloadFailed:
    return DownloadFailed(f"{name} arrived damaged: its checksum is wrong.", "Retry.")


def _append(
    url: str,
    partial: Path,
    size: int,
    on_progress: Callable[[int], object],
    tracker: ProgressTracker,
    up_to: int,
) -> None:
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    tracker.check()
    start = file_size(partial)
    byte_range = f"{start}-{up_to - 1 if size >= MAX_HTTP_BYTES else ''}"
    headers = build_hf_headers() | {"range": f"bytes={byte_range}", "accept-encoding": "identity"}
    # This is the httpx2 client that hub.py configures. `hf_raise_for_status` needs its responses.
    with (
        get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as response,
        tracker.reading(response.extensions["network_stream"].get_extra_info("socket")),
    ):
        hf_raise_for_status(response)
        if response.status_code != 206:
            on_progress(-start)
        with partial.open("ab" if response.status_code == 206 else "wb") as file:
            for chunk in response.iter_bytes():
                on_progress(file.write(chunk))
                if file.tell() > size or up_to <= file.tell() < size:
                    return

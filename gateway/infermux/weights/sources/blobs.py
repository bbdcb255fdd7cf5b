"""Large files of the hub cache, fetched so that a download resumes, and checked as they arrive.

The hub's own client throws a partial file away, and checks only the size of a whole one.
"""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path

import filelock

from infermux.core.errors import DownloadFailed, InfermuxError
from infermux.system import files
from infermux.weights.sources.patience import patiently, status_of

# The hub serves anything larger only through its own protocol.
LARGEST = 50 * 10**9
_ATTEMPTS = 4
_SILENCE_SECONDS = 60


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_digest(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{64}", text))


def partial_of(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.infermux.incomplete")


def fetched_bytes(blob: Path) -> int:
    return _size(blob) or _size(partial_of(blob))


def _lock(blob: Path) -> filelock.BaseFileLock:
    blob.parent.mkdir(parents=True, exist_ok=True)
    # Where the hub's client takes its own lock on the same file.
    locks = blob.parents[2] / ".locks" / blob.parents[1].name
    locks.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(locks / f"{blob.name}.lock")


def fetch_start(
    url: str, partial: Path, size: int, advance: Callable[[int], object] = int, *, up_to: int
) -> None:
    """Add to `partial` until it has at least the first `up_to` of a file's `size` bytes."""
    failures = 0
    while (before := _size(partial)) < min(up_to, size):
        try:
            patiently(functools.partial(_append, url, partial, size, advance, up_to))
        except InfermuxError:
            raise
        except Exception as error:
            # The hub client's HTTP errors are OSErrors too, as the disk's are.
            status = status_of(error)
            failures = 0 if _size(partial) > before else failures + 1
            lasting = status < 500 if status else isinstance(error, OSError)
            if lasting or failures == _ATTEMPTS:
                raise
        else:
            if _size(partial) <= before:
                break


def begin_with(blob: Path, start: Path, count: int) -> None:
    """Have a download go on from the first `count` bytes of `start`, unless it is further on."""
    with _lock(blob), start.open("rb") as source:
        if fetched_bytes(blob) < count:
            partial_of(blob).write_bytes(source.read(count))


def fetch_blob(url: str, blob: Path, size: int, advance: Callable[[int], object]) -> None:
    """Make `blob`, whose name is its SHA-256. `advance` is told of each change in its size."""
    partial = partial_of(blob)
    with _lock(blob):
        if blob.exists():
            return
        fetch_start(url, partial, size, advance, up_to=size)
        partial.touch()
        if sha256_of(partial) != blob.name:
            partial.unlink()
            raise DownloadFailed(f"{url} arrived damaged: its checksum is wrong.", "Retry.")
        files.replace(partial, blob)


def _size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0


def _append(
    url: str, partial: Path, size: int, advance: Callable[[int], object], up_to: int
) -> None:
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    start = _size(partial)
    start_to_end = f"{start}-{up_to - 1 if size >= LARGEST else ''}"
    headers = build_hf_headers() | {"range": f"bytes={start_to_end}", "accept-encoding": "identity"}
    options = {"follow_redirects": True, "timeout": _SILENCE_SECONDS}
    with get_session().stream("GET", url, headers=headers, **options) as response:  # type: ignore[arg-type]
        hf_raise_for_status(response)
        if response.status_code != 206:
            advance(-start)
        with partial.open("ab" if response.status_code == 206 else "wb") as file:
            for chunk in response.iter_bytes():
                advance(file.write(chunk))
                if file.tell() > size or up_to <= file.tell() < size:
                    return

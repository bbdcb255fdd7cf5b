"""Large files of the hub cache, fetched so that a download resumes, and checked as they arrive.

The hub's own client throws a partial file away, and checks only the size of a whole one.
"""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

import filelock

from infermux.core.errors import DownloadFailed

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
    return next((file.stat().st_size for file in (blob, partial_of(blob)) if file.is_file()), 0)


def fetch_blob(url: str, blob: Path, size: int, advance: Callable[[int], object]) -> None:
    """Make `blob`, whose name is its SHA-256. `advance` is told of each change in its size."""
    partial = partial_of(blob)
    blob.parent.mkdir(parents=True, exist_ok=True)
    # Where the hub's client takes its own lock on the same file.
    locks = blob.parents[2] / ".locks" / blob.parents[1].name
    locks.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(locks / f"{blob.name}.lock"):
        if blob.exists():
            return
        failures = 0
        while (before := fetched_bytes(blob)) < size:
            try:
                _append(url, partial, before, size, advance)
            except Exception as error:
                # The hub client's HTTP errors are OSErrors too, as the disk's are.
                status = getattr(getattr(error, "response", None), "status_code", None)
                failures = 0 if fetched_bytes(blob) > before else failures + 1
                lasting = status < 500 if status else isinstance(error, OSError)
                if lasting or failures == _ATTEMPTS:
                    raise
            else:
                if fetched_bytes(blob) <= before:
                    break
        partial.touch()
        if sha256_of(partial) != blob.name:
            partial.unlink()
            raise DownloadFailed(f"{url} arrived damaged: its checksum is wrong.", "Retry.")
        partial.replace(blob)


def _append(
    url: str, partial: Path, start: int, size: int, advance: Callable[[int], object]
) -> None:
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"range": f"bytes={start}-", "accept-encoding": "identity"}
    options = {"follow_redirects": True, "timeout": _SILENCE_SECONDS}
    with get_session().stream("GET", url, headers=headers, **options) as response:  # type: ignore[arg-type]
        hf_raise_for_status(response)
        if response.status_code != 206:
            advance(-start)
        with partial.open("ab" if response.status_code == 206 else "wb") as file:
            for chunk in response.iter_bytes():
                advance(file.write(chunk))
                if file.tell() > size:
                    return

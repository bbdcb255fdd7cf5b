"""The short-lived files through which llama-server saves and restores a slot."""

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def file_on_disk(folder: Path) -> Iterator[Path]:
    # The server may have finished writing a file for a request that was cancelled.
    for stale in folder.glob("*.slot"):
        stale.unlink()
    file = folder / f"{secrets.token_hex(8)}.slot"
    try:
        yield file
    finally:
        file.unlink(missing_ok=True)


@contextlib.contextmanager
def file_in_memory(folder: Path) -> Iterator[Path]:
    """Yield a link to an in-memory file, for a request that has `store: false`."""
    if sys.platform == "linux":
        link = folder / f"{secrets.token_hex(8)}.link"
        with os.fdopen(os.memfd_create("slot"), "rb") as memory:
            link.symlink_to(f"/proc/{os.getpid()}/fd/{memory.fileno()}")
            try:
                yield link
            except BaseException:
                # The server may still write to this name, and would then make a real file.
                link.unlink()
                link.symlink_to(os.devnull)
                raise
            link.unlink()
    else:
        raise OSError("Only Linux has files that are on no disk.")

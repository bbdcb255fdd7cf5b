"""Reads the local files that requests name."""

import os
import stat
from pathlib import Path

from infermux.core.errors import MediaFetchFailed, quote
from infermux.media.settings import check_size
from infermux.system.files import open_without_links


def read(path: Path, limit: int) -> bytes:
    """Read a regular file of up to `limit` bytes. `path` must have its symlinks resolved."""
    try:
        with open(path, "rb", opener=open_without_links) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise OSError(0, "not a regular file")
            check_size(status.st_size, limit)
            return file.read(status.st_size)
    except OSError as error:
        raise MediaFetchFailed(
            f"the file {quote(path.name)} cannot be read: {error.strerror}.",
            "Check its path and permissions.",
        ) from None

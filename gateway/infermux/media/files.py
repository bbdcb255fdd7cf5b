"""Local files."""

import os
import stat
from pathlib import Path

from infermux.core.errors import MediaFetchFailed, quote
from infermux.media.settings import check_size

_FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW | getattr(os, "O_PATH", os.O_RDONLY)
# Opening a named pipe would otherwise wait for a writer.
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def read(path: Path, limit: int) -> bytes:
    """The regular file at a path whose links have been resolved."""
    try:
        with open(path, "rb", opener=_open_without_links) as file:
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


def _open_without_links(path: str, _flags: int) -> int:
    """A link that has replaced any part of the path since it was checked is not followed."""
    folder = os.open("/", _FOLDER)
    try:
        for name in Path(path).parts[1:-1]:
            outer, folder = folder, os.open(name, _FOLDER, dir_fd=folder)
            os.close(outer)
        return os.open(Path(path).name, _FILE, dir_fd=folder)
    finally:
        os.close(folder)

"""Writing large files atomically, and reporting a full or read-only disk."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from infermux.core.errors import DiskError
from infermux.core.units import format_size
from infermux.system import files

_OR_MOVE_CACHES = "or move the caches with HF_HOME and INFERMUX_HOME."


def file_size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0


def nearest_existing(folder: Path) -> Path:
    # os.path.exists returns False inside an unreadable folder, where Path.exists raises.
    return next(filter(os.path.exists, (folder, *folder.parents)))


def require_space(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(nearest_existing(folder)).free):
        raise DiskError(
            f"The disk is full: {folder} needs {format_size(size)} and has {format_size(free)}.",
            f"Free some space, {_OR_MOVE_CACHES}",
        )


@contextlib.contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    """Turn a failure to write under `folder` into a `DiskError` with a remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskError(
                f"The disk is full at {folder}.", f"Free some space, {_OR_MOVE_CACHES}"
            ) from None
        if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise DiskError(
                f"{folder} cannot be written ({error.strerror}).",
                f"Make it writable, {_OR_MOVE_CACHES}",
            ) from None
        raise


def make_once(target: Path, write: Callable[[Path], None]) -> None:
    """Create a file or folder atomically by calling `write`, unless it exists."""
    if target.exists():
        return
    with disk_errors(target.parent):
        target.parent.mkdir(parents=True, exist_ok=True)
        # A fixed name lets the next attempt replace what a killed process left.
        partial = target.with_name(target.name + ".partial")
        with filelock.FileLock(target.with_name(target.name + ".lock")):
            if target.exists():
                return
            try:
                remove(partial)
                write(partial)
                for made in filter(Path.is_file, (partial, *partial.rglob("*"))):
                    with made.open("r+b") as file:
                        os.fsync(file.fileno())
                files.replace(partial, target)
            finally:
                remove(partial)


@contextlib.contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """Provide an empty folder on the target's disk, replacing any that a killed process left."""
    folder = target.absolute().with_name(target.name + ".scratch")
    remove(folder)
    folder.mkdir()
    try:
        yield folder
    finally:
        remove(folder)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)

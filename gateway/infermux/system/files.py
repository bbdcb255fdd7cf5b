"""File operations that differ by platform: mapping, replacing, linking and access control."""

import contextlib
import mmap
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

# Whether a file can be changed while another process has it mapped, which may crash that process.
MAPPED_FILES_CAN_CHANGE = sys.platform != "win32"
# The suffix of a file that `atomic_write` is still writing.
PARTIAL_SUFFIX = ".partial"

if sys.platform == "win32":
    from infermux.system import win32, windows_text

    # Seconds between tries to replace a file that a virus scanner or another gateway has open.
    _RETRY_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2)

    def anonymous_pages(size: int) -> memoryview:
        return memoryview(mmap.mmap(-1, size))

    def reserve(descriptor: int, size: int) -> None:
        os.ftruncate(descriptor, size)

    def resize_sparsely(path: Path, size: int) -> None:
        """Resize a file without `truncate`, which would write every zero when growing it."""
        with path.open("r+b") as file:
            if size <= file.seek(0, os.SEEK_END):
                file.truncate(size)
                return
            win32.make_sparse(file.fileno())
            file.seek(size - 1)
            file.write(b"\0")

    def replace(new: Path, target: Path) -> None:
        for pause in _RETRY_SECONDS:
            with contextlib.suppress(PermissionError):
                new.replace(target)
                return
            time.sleep(pause)
        new.replace(target)

    def link(name: Path, file: Path) -> None:
        """Try a hard link (same drive only), then a symbolic link (needs rights), then a copy."""
        for make in (name.hardlink_to, name.symlink_to):
            with contextlib.suppress(OSError):
                make(file.resolve())
            if name.exists():
                return
            name.unlink(missing_ok=True)
        shutil.copyfile(file, name)

    @contextlib.contextmanager
    def locked_folder(folder: Path) -> Iterator[None]:
        import filelock

        with filelock.FileLock(folder / ".infermux.lock"):
            yield

    def make_private(folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        win32.restrict_to_user(folder)

    def copy_access(old: Path, new: Path) -> None:
        win32.set_access_list(new, win32.access_list(old))

    def from_url(url_path: str) -> Path:
        return Path(windows_text.local_path(url_path))

    def open_without_links(path: str, flags: int) -> int:
        descriptor = os.open(path, flags)
        try:
            if win32.path_of(descriptor) != Path(path):
                raise OSError(0, "a link has taken its place")
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

else:
    _FOLDER_FLAGS = os.O_DIRECTORY | os.O_NOFOLLOW | getattr(os, "O_PATH", os.O_RDONLY)
    # Opening a named pipe would otherwise wait for a writer.
    _FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

    def anonymous_pages(size: int) -> memoryview:
        """Allocate memory that, unlike a bytearray's, returns to the system once dropped."""
        return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))

    def reserve(descriptor: int, size: int) -> None:
        """Allocate disk space, since writing a mapped page on a full disk kills the process."""
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
            return
        while size:
            size -= os.write(descriptor, bytes(min(size, 2**22)))

    def resize_sparsely(path: Path, size: int) -> None:
        """Resize a file. The bytes that it gains take no room on disk."""
        os.truncate(path, size)

    def replace(new: Path, target: Path) -> None:
        """Rename `new` over `target`, atomically."""
        new.replace(target)

    def link(name: Path, file: Path) -> None:
        """Make `name` another path from which to read `file`."""
        name.symlink_to(file)

    @contextlib.contextmanager
    def locked_folder(folder: Path) -> Iterator[None]:
        """Hold a lock on a folder against every process, whatever its user or INFERMUX_HOME."""
        import fcntl

        descriptor = os.open(folder, os.O_RDONLY)
        try:
            # A network share may not lock a folder.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def make_private(folder: Path) -> None:
        """Make a folder that only its user can enter."""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def copy_access(old: Path, new: Path) -> None:
        shutil.copymode(old, new)
        with contextlib.suppress(PermissionError):
            shutil.chown(new, old.stat().st_uid, old.stat().st_gid)

    def from_url(url_path: str) -> Path:
        """Convert a file URL's path. On Windows, raises `ValueError` if it is unsafe to open."""
        return Path(url_path)

    def open_without_links(path: str, flags: int) -> int:
        """Open a file, failing if any part of its path has become a link since it was checked."""
        folder = os.open("/", _FOLDER_FLAGS)
        try:
            for name in Path(path).parts[1:-1]:
                outer, folder = folder, os.open(name, _FOLDER_FLAGS, dir_fd=folder)
                os.close(outer)
            return os.open(Path(path).name, _FILE_FLAGS, dir_fd=folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def atomic_write(target: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield an empty file beside `target`. It replaces `target`, unless the block raises.

    Only its owner can read a `private` file.
    """
    partial = target.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    partial.touch(0o600 if private else 0o666, exist_ok=False)
    try:
        yield partial
        replace(partial, target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def edition_of(file: Path) -> tuple[int, ...]:
    """A value that changes when the file does. On Windows, `st_ctime` is only its creation."""
    stat = file.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def inaccessible_device_files() -> dict[Path, str]:
    """Map each accelerator device file that this user cannot open to a command that fixes it."""
    nodes = (*Path("/dev/dri").glob("renderD*"), *Path("/dev/accel").glob("*"), Path("/dev/kfd"))
    return {
        node: f"sudo usermod -aG {node.stat().st_gid} $USER"
        for node in nodes
        if node.exists() and not os.access(node, os.R_OK | os.W_OK)
    }

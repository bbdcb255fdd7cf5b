"""Files, as far as the platforms differ: mapping, replacing, linking and keeping them private."""

import contextlib
import mmap
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

# Whether a program may change a file under another that has it mapped, and so crash that.
MAPPED_FILES_CAN_CHANGE = sys.platform != "win32"
# How the name of a file ends while `atomic_write` is writing it.
PARTIAL_SUFFIX = ".partial"

if sys.platform == "win32":
    from infermux.system import win32, windows_text

    # A virus scanner, or another gateway, has a file open for a moment.
    _PAUSES = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2)

    def anonymous_pages(size: int) -> memoryview:
        return memoryview(mmap.mmap(-1, size))

    def reserve(descriptor: int, size: int) -> None:
        os.ftruncate(descriptor, size)

    def resize_sparsely(path: Path, size: int) -> None:
        """Truncating to a larger size would write every one of the zeros."""
        with path.open("r+b") as file:
            if size <= file.seek(0, os.SEEK_END):
                file.truncate(size)
                return
            win32.make_sparse(file.fileno())
            file.seek(size - 1)
            file.write(b"\0")

    def replace(new: Path, target: Path) -> None:
        for pause in _PAUSES:
            with contextlib.suppress(PermissionError):
                new.replace(target)
                return
            time.sleep(pause)
        new.replace(target)

    def link(name: Path, file: Path) -> None:
        """Few users may make a symbolic link, and a hard one cannot cross drives."""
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
    _FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW | getattr(os, "O_PATH", os.O_RDONLY)
    # Opening a named pipe would otherwise wait for a writer.
    _FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

    def anonymous_pages(size: int) -> memoryview:
        """Unlike a bytearray's, these go back to the system as soon as they are dropped."""
        return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))

    def reserve(descriptor: int, size: int) -> None:
        """Writing to a mapped page that the disk has no room for would kill the process."""
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
            return
        while size:
            size -= os.write(descriptor, bytes(min(size, 2**22)))

    def resize_sparsely(path: Path, size: int) -> None:
        """What it gains takes no room on disk."""
        os.truncate(path, size)

    def replace(new: Path, target: Path) -> None:
        """Put `new` in the place of `target`, in one step."""
        new.replace(target)

    def link(name: Path, file: Path) -> None:
        """Give a file another name, for reading it by."""
        name.symlink_to(file)

    @contextlib.contextmanager
    def locked_folder(folder: Path) -> Iterator[None]:
        """Wait for a lock that every process shares, whatever its user or its INFERMUX_HOME."""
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
        """The file that a file URL's path names. Raises `ValueError` if it is not safe to look."""
        return Path(url_path)

    def open_without_links(path: str, flags: int) -> int:
        """A link that has replaced any part of the path since it was checked is not followed."""
        folder = os.open("/", _FOLDER)
        try:
            for name in Path(path).parts[1:-1]:
                outer, folder = folder, os.open(name, _FOLDER, dir_fd=folder)
                os.close(outer)
            return os.open(Path(path).name, _FILE, dir_fd=folder)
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
    """Changes whenever its content does. On Windows, `st_ctime` is only when it was made."""
    stat = file.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def closed_device_files() -> dict[Path, str]:
    """The accelerators' files that this user may not open, each with the command that allows it."""
    nodes = (*Path("/dev/dri").glob("renderD*"), *Path("/dev/accel").glob("*"), Path("/dev/kfd"))
    return {
        node: f"sudo usermod -aG {node.stat().st_gid} $USER"
        for node in nodes
        if node.exists() and not os.access(node, os.R_OK | os.W_OK)
    }

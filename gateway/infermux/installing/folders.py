"""Creating, activating and removing an engine's installations atomically. These block."""

import contextlib
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock
import msgspec
from msgspec import structs

from infermux.core.builds import Build, Installation, engine_folder, installation, record_of
from infermux.core.errors import DiskError, DownloadFailed, InfermuxError
from infermux.core.paths import cache_dir, data_dir
from infermux.installing import archives, conda, pip
from infermux.system import files
from infermux.weights.disk import disk_errors, require_space

_INSTALLATION_GLOB = "[0-9a-f]" * 8


def fetch(build: Build, say: Callable[[str], object], channel: str | None) -> Installation:
    """Put a build's files in a new folder. No engine uses it until `activate` is called."""
    new, downloads = Installation(build, secrets.token_hex(4)), _downloads_folder(build.engine)
    require_space(new.folder, build.size)
    if build.conda:
        conda.install(build.conda, new.folder, downloads, channel)
    elif build.pip:
        pip.install(build.pip, build.pip_sources, new.folder)
    new.folder.mkdir(exist_ok=True)
    for archive in build.archives:
        try:
            archives.install(archive, new.folder, downloads)
        except DownloadFailed as error:
            if not archive.if_missing:
                raise
            say(f"{error.cause} {archive.if_missing}")
    return new


def activate(new: Installation, engines: Iterable[str]) -> None:
    """Switch these engines to the installation, each one atomically."""
    without_urls = tuple(structs.replace(archive, location="") for archive in new.build.archives)
    stored = structs.replace(new, build=structs.replace(new.build, archives=without_urls))
    for engine in engines:
        engine_folder(engine).mkdir(exist_ok=True)
        with files.atomic_write(record_of(engine)) as partial:
            partial.write_bytes(msgspec.json.encode(stored))
    shutil.rmtree(_downloads_folder(new.build.engine), ignore_errors=True)


def remove(owner: str, sharers: Iterable[str] = ()) -> bool:
    """Remove the builds in `owner`'s folder, which `sharers` use too. False if there are none."""
    if not engine_folder(owner).exists():
        return False
    with locked(owner):
        found = [engine for engine in {owner, *sharers} if record_of(engine).exists()]
        for engine in found:
            record_of(engine).unlink()
            if engine != owner:
                with contextlib.suppress(OSError):
                    engine_folder(engine).rmdir()
        shutil.rmtree(_downloads_folder(owner), ignore_errors=True)
    if left := next(filter(Path.is_dir, engine_folder(owner).glob(_INSTALLATION_GLOB)), None):
        cause = f"{owner} is no longer used, but {left} could not be deleted."
        raise DiskError(cause, "Unload its models, check the permissions, and run this again.")
    return bool(found)


def _downloads_folder(engine: str) -> Path:
    """Return the download cache. It survives a failure, so a retry fetches only what is missing."""
    return cache_dir("packages", engine)


@contextlib.contextmanager
def locked(engine: str) -> Iterator[None]:
    """Hold the engine's install lock, and delete its unused installations before and after."""
    top = engine_folder(engine)
    with disk_errors(top.parent):
        top.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(top.with_name(f"{engine}.lock"), blocking=False).acquire()
        except filelock.Timeout:
            cause = f"Another command is installing or removing {engine}."
            raise InfermuxError(cause, "Wait for it to end.") from None
        with lock:
            _delete_unused(engine)
            try:
                top.mkdir(exist_ok=True)
                yield
            finally:
                _delete_unused(engine)


def _delete_unused(owner: str) -> None:
    """Delete the builds that no engine uses. Whatever else the user has put there stays."""
    top, records = engine_folder(owner), data_dir("engines").glob(f"*/{record_of(owner).name}")
    recorded = {record.parent.name: installation(record.parent.name) for record in records}
    in_use = {found.folder for found in recorded.values() if found}
    # An unreadable record may be from a later infermux, whose installation must stay.
    for path in top.glob(_INSTALLATION_GLOB) if recorded.get(owner, True) else ():
        if path.is_dir() and path not in in_use:
            # Windows cannot delete a running program. A later call will.
            shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        top.rmdir()

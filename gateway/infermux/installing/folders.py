"""Making and removing an engine's folder, so that it is seen whole or not at all. All block."""

import contextlib
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock
import msgspec

from infermux.core.builds import Build, Installation, engine_folder, installation, record_of
from infermux.core.errors import DiskError, DownloadFailed, EngineFailed, InfermuxError
from infermux.core.paths import cache_dir
from infermux.installing import conda, pip
from infermux.runtime.process.oneshot import output_of
from infermux.system import files
from infermux.weights.disk import disk_errors, require_space

_FOLDERS = "[0-9a-f]" * 8


def install(
    builds: Sequence[Build], say: Callable[[str], object], channel: str | None = None
) -> Installation:
    """The first of `builds` that can be had and that works. Until then an earlier one stays."""
    with _locked(builds[0].engine):
        for build in builds:
            if (present := installation(build.engine)) and present.build == build:
                with contextlib.suppress(EngineFailed):
                    check(present)
                    say(f"{build.label} is already installed.")
                    return present
            say(f"Installing {build.label} ...")
            try:
                return _install(build, channel)
            except (conda.NoSuchBuild, EngineFailed) as error:
                if build is builds[-1]:
                    raise
                say(f"{error.cause} Trying the next build.")
    raise DownloadFailed("There is no build to install.")


def remove(engine: str) -> bool:
    """False if it was not installed."""
    if not engine_folder(engine).exists():
        return False
    with _locked(engine):
        found = record_of(engine).exists()
        record_of(engine).unlink(missing_ok=True)
        shutil.rmtree(_downloads(engine), ignore_errors=True)
    if left := next(filter(Path.is_dir, engine_folder(engine).glob(_FOLDERS)), None):
        cause = f"{engine} is no longer used, but {left} could not be deleted."
        raise DiskError(cause, "Unload its models, check the permissions, and run this again.")
    return found


def _install(build: Build, channel: str | None) -> Installation:
    new = Installation(build, secrets.token_hex(4))
    require_space(new.folder, build.size)
    if build.conda:
        conda.install(build.conda, new.folder, _downloads(build.engine), channel)
    else:
        pip.install(build.pip, build.pip_sources, new.folder)
    check(new)
    (record := new.folder / "record.json").write_bytes(msgspec.json.encode(new))
    files.replace(record, record_of(build.engine))
    shutil.rmtree(_downloads(build.engine), ignore_errors=True)
    return new


def check(new: Installation) -> None:
    """Raises if it does not work on this machine."""
    if new.build.check:
        program, *arguments = new.build.check
        output_of([str(new.program(program)), *arguments], {})


def _downloads(engine: str) -> Path:
    """Kept after a failure, so that the next attempt fetches only what is missing."""
    return cache_dir("packages", engine)


@contextlib.contextmanager
def _locked(engine: str) -> Iterator[None]:
    """Before and after, what a killed, failed or replaced installation left is removed."""
    top = engine_folder(engine)
    with disk_errors(top.parent):
        top.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(top.with_name(f"{engine}.lock"), blocking=False).acquire()
        except filelock.Timeout:
            cause = f"Another command is installing or removing {engine}."
            raise InfermuxError(cause, "Wait for it to end.") from None
        with lock:
            _sweep(engine)
            try:
                top.mkdir(exist_ok=True)
                yield
            finally:
                _sweep(engine)


def _sweep(engine: str) -> None:
    """Whatever else the user has put there stays."""
    top, current = engine_folder(engine), installation(engine)
    # A record that cannot be read may be a later release's, and its folder in use.
    for path in top.glob(_FOLDERS) if current or not record_of(engine).exists() else ():
        if path.is_dir() and not (current and path == current.folder):
            # Windows removes no program that is running. The next sweep will.
            shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        top.rmdir()

"""Engines that infermux installs itself: what to fetch, and what has been installed."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec import Struct

from infermux.core.devices import Device
from infermux.core.paths import data_dir
from infermux.system import descriptors
from infermux.system.processes import PROGRAM_SUFFIX, conda_program, venv_program

# Version 2 added `Installation.report`, and the fields of `Build` from `version` on.
VERSION = 2
# Set for a process that runs in the Python that a variant names, whose own packages must be used.
OWN_PYTHON = "INFERMUX_OWN_PYTHON"


class Archive(Struct, frozen=True, kw_only=True):
    """A .tar.gz or a .zip that is unpacked into an installation."""

    name: str
    # A URL or a path. It is not stored, since a mirror's URL may hold a password.
    location: str
    sha256: str | None
    size_bytes: int = 0
    # The folder of the installation that gets its files, without the archive's own top folder.
    into: str = "bin"
    # Set for an optional archive: the message to show if the build is installed without it.
    if_missing: str = ""


class Build(Struct, frozen=True, kw_only=True):
    """One form of an engine: conda-forge packages, Python packages, archives, or a folder."""

    # The engine whose folder holds the build, and what messages call the build.
    engine: str
    label: str
    # The kinds of device that the build can use.
    kinds: tuple[str, ...]
    conda: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    # Pure Python dependencies of `pip`'s packages that are published without a wheel.
    pip_sources: tuple[str, ...] = ()
    # The build's rough size on disk, in bytes.
    size: int = 0
    # A command among the build's programs that succeeds if the build works on this machine.
    check: tuple[str, ...] = ()
    version: str = ""
    # Where the build comes from: "release", "mirror", "archive", "source" or "folder".
    source: str = ""
    archives: tuple[Archive, ...] = ()
    # The user's own folder of programs, which is used in place, without a copy.
    own_folder: str = ""
    # What the user gives up by getting this build. It is shown before the download.
    drawback: str = ""
    # True if the build is to be tried only when the one that the user asked for fails.
    is_fallback: bool = False

    @property
    def origin(self) -> str:
        return self.own_folder or self.source or ("conda-forge" if self.conda else "pip")

    def has_same_files(self, other: "Build") -> bool:
        def contents(build: Build) -> object:
            checksums = [archive.sha256 for archive in build.archives if archive.sha256]
            return [*build.conda, *build.pip, *checksums] or build.label

        return not self.own_folder and contents(self) == contents(other)


class BuildRequest(Struct, frozen=True, kw_only=True):
    """The flags of `infermux engines install`. With none of them, the engine chooses."""

    source: str | None = None
    version: str | None = None
    sha256: str | None = None


class BuildReport(Struct, frozen=True, kw_only=True):
    """What running a build showed."""

    version: str = ""
    # A later build has a higher number. It is 0 if the build does not say.
    number: int = 0
    source: str = ""
    backends: tuple[str, ...] = ()
    # The vector instructions that the build uses, and the important ones of this CPU that it lacks.
    instructions: tuple[str, ...] = ()
    missing_instructions: tuple[str, ...] = ()
    # The kinds of card that the build detected.
    card_kinds: tuple[str, ...] = ()
    # The engines that the build can serve.
    engines: tuple[str, ...] = ()
    # True if a part could not be fetched, with which the build would serve more engines.
    is_incomplete: bool = False
    # Sentences for the user, such as why it cannot serve one of its engines.
    notes: tuple[str, ...] = ()
    # For the engine's own use: the commit that it was built from, and a stamp of its library.
    commit: str = ""
    stamp: str = ""

    @property
    def slowness(self) -> tuple[str, ...]:
        """One sentence if the build is slow on this CPU, and otherwise none."""
        lacking = " or ".join(self.missing_instructions)
        return (f"It does not use this CPU's {lacking}, so it is slow on the CPU.",) * bool(lacking)


class Installation(Struct, frozen=True):
    build: Build
    # The name of the installation's folder, which is fixed: no environment can be moved.
    name: str
    version: int = VERSION
    # For a `BuildMaker`'s build: what its test showed when it was installed.
    report: BuildReport | None = None

    @property
    def folder(self) -> Path:
        return engine_folder(self.build.engine) / self.name

    def program(self, name: str) -> Path:
        if not self.build.source:
            return (conda_program if self.build.conda else venv_program)(self.folder, name)
        return Path(self.build.own_folder or self.folder / "bin", name + PROGRAM_SUFFIX)


class BuildMaker(Protocol):
    """Installs an engine that has several sources and versions, and tests its builds.

    Only the `engines` and `doctor` commands call these methods, and they may block.
    """

    # The engines that one of its builds can serve. The first one's folder holds the build.
    shared_by: tuple[str, ...]

    def builds_for(self, devices: Sequence[Device], wanted: BuildRequest) -> Sequence[Build]:
        """The builds to try, best first. Unlike `builds`, this may use the network."""

    def updates(self, present: Installation) -> Sequence[BuildRequest]:
        """What `engines update` is to install, in order."""

    def prepare(self, new: Installation, say: Callable[[str], object]) -> None:
        """Finish an installation whose packages and archives are in its folder."""

    def examine(self, found: Installation, devices: Sequence[Device]) -> BuildReport:
        """Run the build in child processes, and raise `EngineFailed` if it does not work."""


def engine_folder(engine: str) -> Path:
    return data_dir("engines", engine)


def record_of(engine: str) -> Path:
    """Return the path of installed.json. It is written last, so it marks a whole installation."""
    return engine_folder(engine) / "installed.json"


def installation(engine: str) -> Installation | None:
    """Return what infermux has installed for an engine. Two engines may share an installation."""
    if OWN_PYTHON in os.environ:
        return None
    try:
        found = msgspec.json.decode(record_of(engine).read_bytes(), type=Installation)
    except (OSError, ValueError, RecursionError) as error:
        # Running out of file descriptors does not mean that the engine is gone.
        if descriptors.ran_out(error) and record_of(engine).exists():
            raise
        return None
    return found if found.folder.is_dir() else None

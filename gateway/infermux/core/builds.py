"""Engines that infermux installs itself: what to fetch, and what has been installed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import msgspec
from msgspec import Struct

from infermux.core.devices import Device
from infermux.core.engine import Engine, hosting_of, not_on
from infermux.core.paths import data_dir
from infermux.system import OS, descriptors
from infermux.system.processes import conda_program, venv_program

VERSION = 1


class Build(Struct, frozen=True, kw_only=True):
    """A prebuilt engine. It has either conda-forge packages or Python ones, each pinned."""

    # The engine that it makes available, and what to call it.
    engine: str
    label: str
    # The kinds of device that it can use.
    kinds: tuple[str, ...]
    conda: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    # Packages of plain Python that those depend on, and that are published without a wheel.
    pip_sources: tuple[str, ...] = ()
    # Roughly the bytes that it takes on disk.
    size: int = 0
    # One of its programs, with arguments, that succeeds if it works on this machine.
    check: tuple[str, ...] = ()


@runtime_checkable
class Installable(Protocol):
    """An engine that `infermux engines install` can fetch."""

    def builds(self, devices: Sequence[Device]) -> Sequence[Build]:
        """Those that suit these devices, best first. With none, raise to say what to do."""


class Installation(Struct, frozen=True):
    build: Build
    # The name of its folder. Neither kind of environment can be moved once it is made.
    name: str
    version: int = VERSION

    @property
    def folder(self) -> Path:
        return engine_folder(self.build.engine) / self.name

    def program(self, name: str) -> Path:
        return (conda_program if self.build.conda else venv_program)(self.folder, name)


def engine_folder(engine: str) -> Path:
    return data_dir("engines", engine)


def record_of(engine: str) -> Path:
    """Written last, so an installation that has one is whole."""
    return engine_folder(engine) / "installed.json"


def installation(engine: str) -> Installation | None:
    try:
        found = msgspec.json.decode(record_of(engine).read_bytes(), type=Installation)
    except (OSError, ValueError, RecursionError) as error:
        # That says nothing of whether it is installed.
        if descriptors.ran_out(error) and record_of(engine).exists():
            raise
        return None
    return found if found.folder.is_dir() else None


def own_python(engine: Engine) -> Path | None:
    """For a library, the Python of the environment that infermux made for it."""
    found = installation(engine.name) if hosting_of(engine) in ("thread", "child") else None
    return found.program("python") if found and found.build.pip else None


def unsupported(engine: Engine) -> str | None:
    """Why it does not exist on this operating system."""
    return not_on(engine).get(OS)


def unavailable(engine: Engine) -> str | None:
    """Why it can run neither in the gateway's environment nor in one of its own."""
    return unsupported(engine) or (None if own_python(engine) else engine.unavailable())

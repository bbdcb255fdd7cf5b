"""Querying a llama-server program for its devices and features, without loading a model."""

import asyncio
import contextlib
import functools
import re
import struct
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec import structs

from infermux.sdk import UNIX_SOCKETS, EngineFailed, log_of, output_of
from infermux.sdk.unstable import BuildReport
from infermux_plugins.llama_builds.instructions import from_system_info

T = TypeVar("T")
_DEVICE_LINE = re.compile(r"^ +(\w+): (.*) \(\d+ MiB, \d+ MiB free\)\r?$", re.MULTILINE)
_PCI_LOG = re.compile(r"using device (\w+) \(.*\) \(([0-9a-f]{4,}:\w\w:\w\w\.\w)\)", re.IGNORECASE)
# As in "version: 1.0.0-dev (build 12651, commit f5e6915c2)", or "version: 9222 (9a532ae4b)".
_VERSION = re.compile(r"version: (?:\S+ \(build )?(\d+)(?:, commit | \()(\w+)")
# Each device's description, by the name that --device takes.
ListedDevices = dict[str, str]


class ProgramInspector:
    """Queries programs, and caches each answer by the command, its environment and its mtime."""

    def __init__(self) -> None:
        self._cache: dict[object, Any] = {}

    async def devices(self, program: Sequence[str], env: Mapping[str, str]) -> ListedDevices:
        def ask() -> ListedDevices:
            return dict(_DEVICE_LINE.findall(output_of([*program, "--list-devices"], env)))

        return await self._cached(ask, program, env, "devices")

    async def report(self, program: Sequence[str], env: Mapping[str, str]) -> BuildReport:
        """Return the program's version, backends and vector instructions, where it logs them."""

        def ask() -> BuildReport:
            log = _log_of_failed_load(program, env, "llama", "none")
            info = re.search(r"system_info: .*", log)
            loaded = re.findall(r"loaded (\w+) backend", log)
            report = from_system_info(info[0] if info else "")
            listed = _DEVICE_LINE.findall(log_of([*program, "--list-devices"], env))
            cards = (name.rstrip("0123456789") for name, _ in listed)
            version = _VERSION.search(log_of([*program, "--version"], env))
            number, commit = (int(version[1]), version[2]) if version else (0, "")
            return structs.replace(
                report,
                # A build from a shallow clone counts only one commit.
                version=f"b{number}" if number > 1 else commit,
                number=number,
                commit=commit,
                backends=tuple(dict.fromkeys((*cards, *report.backends, *loaded))),
            )

        return await self._cached(ask, program, env, "report")

    async def usage(self, program: Sequence[str], env: Mapping[str, str]) -> str:
        ask = functools.partial(output_of, [*program, "--help"], env)
        return await self._cached(ask, program, env, "help")

    async def addresses(self, program: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
        """Return each Vulkan device's PCI address, which is logged only when a load begins."""
        names = [name for name in await self.devices(program, env) if name.startswith("Vulkan")]

        def ask() -> dict[str, str]:
            log = _log_of_failed_load(program, env, "llama", ",".join(names))
            return {name: address.lower() for name, address in _PCI_LOG.findall(log)}

        return await self._cached(ask, program, env, "addresses")

    async def knows(self, program: Sequence[str], env: Mapping[str, str], model: str) -> bool:
        """Whether the program supports the architecture `model`. True unless it says otherwise."""

        def ask() -> bool:
            log = _log_of_failed_load(program, env, model, "none")
            return "unknown model architecture" not in log

        return model == "llama" or await self._cached(ask, program, env, ("knows", model))

    async def _cached(
        self, ask: Callable[[], T], program: Sequence[str], env: Mapping[str, str], what: object
    ) -> T:
        def ask_unless_cached() -> T:
            key = what, tuple(program), tuple(env.items()), Path(program[0]).stat().st_mtime_ns
            if key not in self._cache:
                self._cache[key] = ask()
            answer: T = self._cache[key]
            return answer

        return await asyncio.to_thread(ask_unless_cached)


def _log_of_failed_load(
    program: Sequence[str], env: Mapping[str, str], architecture: str, devices: str
) -> str:
    """Run the program on a GGUF that holds only an architecture's name, and return its log."""
    key, value = (
        struct.pack("<Q", len(data)) + data
        for data in (b"general.architecture", architecture.encode())
    )
    header = b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + key + struct.pack("<I", 8) + value
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(EngineFailed):
        Path(folder, "m.gguf").write_bytes(header + bytes(-len(header) % 32))
        host = (f"{folder}/s.sock",) if UNIX_SOCKETS else ("127.0.0.1", "--port", "0")
        flags = "--model", f"{folder}/m.gguf", "--host", *host, "--device", devices
        return log_of([*program, *flags, "--fit", "off", "--offline", "--verbose"], env)
    return ""

"""What a llama-server program says of itself, without loading a model."""

import asyncio
import contextlib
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
_LISTED = re.compile(r"^ +(\w+): (.*) \(\d+ MiB, \d+ MiB free\)\r?$", re.MULTILINE)
_ADDRESS = re.compile(r"using device (\w+) \(.*\) \(([0-9a-f]{4,}:\w\w:\w\w\.\w)\)", re.IGNORECASE)
# As in "version: 1.0.0-dev (build 12651, commit f5e6915c2)", or "version: 9222 (9a532ae4b)".
_VERSION = re.compile(r"version: (?:\S+ \(build )?(\d+)(?:, commit | \()(\w+)")
# Descriptions, by the name that --device takes.
Listed = dict[str, str]


class Programs:
    """Asks each question once for each environment, and again if the program is replaced."""

    def __init__(self) -> None:
        self._known: dict[object, Any] = {}

    async def devices(self, program: Sequence[str], env: Mapping[str, str]) -> Listed:
        def ask() -> Listed:
            return dict(_LISTED.findall(output_of([*program, "--list-devices"], env)))

        return await self._once(ask, program, env, "devices")

    async def report(self, program: Sequence[str], env: Mapping[str, str]) -> BuildReport:
        """Its version, backends and vector instructions, as far as it says."""

        def ask() -> BuildReport:
            log = _failed_load(program, env, "llama", "none")
            info = re.search(r"system_info: .*", log)
            loaded = re.findall(r"loaded (\w+) backend", log)
            report = from_system_info(info[0] if info else "")
            listed = _LISTED.findall(log_of([*program, "--list-devices"], env))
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

        return await self._once(ask, program, env, "report")

    async def usage(self, program: Sequence[str], env: Mapping[str, str]) -> str:
        return await self._once(lambda: output_of([*program, "--help"], env), program, env, "help")

    async def addresses(self, program: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
        """The PCI address of each Vulkan device. It logs them only as a load begins."""
        names = [name for name in await self.devices(program, env) if name.startswith("Vulkan")]

        def ask() -> dict[str, str]:
            log = _failed_load(program, env, "llama", ",".join(names))
            return {name: address.lower() for name, address in _ADDRESS.findall(log)}

        return await self._once(ask, program, env, "addresses")

    async def knows(self, program: Sequence[str], env: Mapping[str, str], model: str) -> bool:
        """Whether it has code for an architecture. True if it does not say."""

        def ask() -> bool:
            return "unknown model architecture" not in _failed_load(program, env, model, "none")

        return model == "llama" or await self._once(ask, program, env, ("knows", model))

    async def _once(
        self, ask: Callable[[], T], program: Sequence[str], env: Mapping[str, str], what: object
    ) -> T:
        def remembered() -> T:
            key = what, tuple(program), tuple(env.items()), Path(program[0]).stat().st_mtime_ns
            if key not in self._known:
                self._known[key] = ask()
            answer: T = self._known[key]
            return answer

        return await asyncio.to_thread(remembered)


def _failed_load(
    program: Sequence[str], env: Mapping[str, str], architecture: str, devices: str
) -> str:
    """Its log, given a GGUF that holds nothing but the name of an architecture."""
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

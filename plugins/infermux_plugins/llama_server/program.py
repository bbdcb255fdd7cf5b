"""What a llama-server program says of itself, without loading a model."""

import asyncio
import contextlib
import re
import struct
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from infermux.sdk import UNIX_SOCKETS, EngineFailed, log_of, output_of

T = TypeVar("T")
_LISTED = re.compile(r"^ +(\w+): (.*) \(\d+ MiB, \d+ MiB free\)\r?$", re.MULTILINE)
_ADDRESS = re.compile(r"using device (\w+) \(.*\) \(([0-9a-f]{4,}:\w\w:\w\w\.\w)\)", re.IGNORECASE)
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

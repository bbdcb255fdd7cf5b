"""The GPU of an Apple silicon Mac, which shares the system's memory."""

import functools
import platform
import subprocess

from infermux.sdk import Device

_KEYS = ("machdep.cpu.brand_string", "hw.memsize", "iogpu.wired_limit_mb")


class MetalProbe:
    name = "metal"

    def probe(self) -> list[Device]:
        if (platform.system(), platform.machine()) != ("Darwin", "arm64"):
            return []
        return [self._device]

    @functools.cached_property
    def _device(self) -> Device:
        # It exits with an error, and prints the rest, where an older macOS lacks a key.
        done = subprocess.run(["sysctl", *_KEYS], capture_output=True, text=True, timeout=10)
        facts = dict(line.split(": ", 1) for line in done.stdout.splitlines() if ": " in line)
        total = int(facts["hw.memsize"])
        # Unless it is told otherwise, macOS lets the GPU have this share.
        usual = total * 3 // 4 if total > 32 * 2**30 else total * 2 // 3
        limit = int(facts.get("iogpu.wired_limit_mb", 0)) * 2**20
        return Device(id="metal:0", name=facts[_KEYS[0]], memory=limit or usual, shared=True)

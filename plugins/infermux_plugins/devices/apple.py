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
        # If an older macOS lacks a key, sysctl exits with an error but still prints the others.
        done = subprocess.run(["sysctl", *_KEYS], capture_output=True, text=True, timeout=10)
        facts = dict(line.split(": ", 1) for line in done.stdout.splitlines() if ": " in line)
        total = int(facts["hw.memsize"])
        # The share of memory that macOS lets the GPU use, unless iogpu.wired_limit_mb is set.
        default_limit = total * 3 // 4 if total > 32 * 2**30 else total * 2 // 3
        limit = int(facts.get("iogpu.wired_limit_mb", 0)) * 2**20
        return Device(
            id="metal:0", name=facts[_KEYS[0]], memory=limit or default_limit, shared=True
        )

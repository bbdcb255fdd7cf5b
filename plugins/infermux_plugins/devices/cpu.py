"""The CPU and system memory, within whatever limits a container sets."""

import contextlib
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

from infermux.sdk import Device
from infermux_plugins.devices.common import read, read_int, read_pairs, read_sensor

_FEATURES = (
    *("avx", "avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16"),
    *("amx_tile", "amx_int8", "amx_bf16", "asimd", "asimddp", "i8mm", "sve"),
)
_TEMPERATURE_SENSORS = ("coretemp", "k10temp", "zenpower", "cpu_thermal")


class CpuProbe:
    name = "cpu"

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        # The idle and total ticks of all processors at the last probe.
        self._ticks = (0, 0)

    def probe(self) -> list[Device]:
        processors = self._processors()
        first = processors[0] if processors else {}
        flags = (first.get("flags") or first.get("Features") or "").split()
        cores = {(p.get("physical id"), p.get("core id", p["processor"])) for p in processors}
        count = len(cores) or psutil.cpu_count(logical=False) or 1
        total, available = self._memory()
        return [
            Device(
                id="cpu",
                name=first.get("model name") or platform.processor() or platform.machine(),
                memory=total,
                used=total - available,
                ours=_our_memory(),
                cores=min([count, *self._core_quotas()]),
                sockets=len({socket for socket, _ in cores}) or 1,
                features=tuple(feature for feature in _FEATURES if feature in flags),
                utilization=self._utilization(),
                temperature=self._temperature(),
            )
        ]

    def _utilization(self) -> float | None:
        """Return the whole machine's CPU utilisation since the last probe, from 0 to 1."""
        ticks = [int(word) for word in read(self._root / "proc/stat").split()[1:9]]
        if not ticks and self._root == Path("/"):
            times = psutil.cpu_times()
            ticks = [int(100 * seconds) for seconds in (times.user, 0, times.system, times.idle)]
        before, self._ticks = self._ticks, (sum(ticks[3:5]), sum(ticks))
        idle, total = (now - then for now, then in zip(self._ticks, before, strict=True))
        return round(min(max(1 - idle / total, 0), 1), 3) if total > 0 else None

    def _temperature(self) -> float | None:
        hwmons = self._root.glob("sys/class/hwmon/*")
        sensors = (folder for folder in hwmons if read(folder / "name") in _TEMPERATURE_SENSORS)
        found = (read_sensor(folder, "temp1_input", 1000) for folder in sensors)
        return max(filter(None, found), default=None)

    def _processors(self) -> list[dict[str, str]]:
        """Parse /proc/cpuinfo, keeping the processors that this process may run on."""
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        found = []
        for block in read(self._root / "proc/cpuinfo").split("\n\n"):
            lines = (line.partition(":") for line in block.splitlines())
            entry = {key.strip(): value.strip() for key, _, value in lines}
            if entry.get("processor", "").isdecimal() and int(entry["processor"]) in allowed:
                found.append(entry)
        return found

    def _memory(self) -> tuple[int, int]:
        if "MemAvailable" in (info := read_pairs(self._root / "proc/meminfo")):
            total, available = (int(info[key]) * 1024 for key in ("MemTotal", "MemAvailable"))
        else:
            total, available = psutil.virtual_memory()[:2]
        for folder in self._cgroups("memory"):
            limit = read_int(folder / "memory.max") or read_int(folder / "memory.limit_in_bytes")
            if limit and limit < total * 2:
                usage = read_int(folder / "memory.current")
                usage = usage or read_int(folder / "memory.usage_in_bytes")
                stat = read_pairs(folder / "memory.stat")
                # Cached files count as usage, but the kernel drops them when it needs the room.
                cached = sum(
                    int(stat.get(f"total_{key}") or stat.get(key) or 0)
                    for key in ("active_file", "inactive_file")
                )
                total = min(total, limit)
                available = min(available, limit - (usage or 0) + cached)
        return total, max(min(available, total), 0)

    def _core_quotas(self) -> Iterator[int]:
        for folder in self._cgroups("cpu"):
            quota, period = read(folder / "cpu.max").split() or (
                read(folder / "cpu.cfs_quota_us"),
                read(folder / "cpu.cfs_period_us"),
            )
            if quota.isdecimal():
                yield math.ceil(int(quota) / int(period))

    def _cgroups(self, controller: str) -> Iterator[Path]:
        """Yield this process's cgroup and its ancestors, since all their limits apply."""
        for line in read(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top = self._root / "sys/fs/cgroup" / (controller if controllers else "")
                own = Path(path.lstrip("/"))
                yield from (top / part for part in (own, *own.parents))


def _our_memory() -> int:
    """Sum the RSS of this process and its children, less mapped files, which count as available."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            info = process.memory_info()
            total += info.rss - getattr(info, "shared", 0)
    return total

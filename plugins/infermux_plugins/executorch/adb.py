"""Android phones, through the `adb` program."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from infermux.sdk import Device, EngineFailed, find_program, quote

INSTALL_ADB = "install adb (`apt install adb`, or Android's platform-tools)"
_POLL_SECONDS = 0.05
_TIMEOUT_SECONDS = 15
# A transfer or a checksum that is slower than this has stalled.
_MIN_BYTES_PER_SECOND = 2**19
# The first call starts adb's server, which outlives the gateway and must not keep its secrets.
_KEPT_VARIABLES = re.compile(
    r"PATH|HOME|USER(PROFILE)?|TMPDIR|TE?MP|SYSTEMROOT|LD_LIBRARY_PATH|ADB_\w+|ANDROID_\w+"
)
_DESCRIBE_SCRIPT = (
    "getprop ro.product.model; getprop ro.soc.manufacturer; getprop ro.soc.model; "
    "grep MemTotal /proc/meminfo"
)
_REMEDIES = {
    "unauthorized": "Unlock it, and allow USB debugging.",
    "no permissions": "Add a udev rule for it, or join the plugdev group.",
}


class Abandoned(Exception):
    """A command was stopped because its job was cancelled."""


def adb(
    arguments: Sequence[str],
    seconds: float = _TIMEOUT_SECONDS,
    wanted: Callable[[], bool] = lambda: True,
) -> bytes:
    """Run adb, and return its output. Raises `Abandoned` once `wanted` is false. Blocks."""
    command, pipe = [find_program("adb") or "adb", *arguments], subprocess.PIPE
    env = {name: value for name, value in os.environ.items() if _KEPT_VARIABLES.fullmatch(name)}
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=env
        )
    except OSError as error:
        remedy = f"Put it on PATH, or {INSTALL_ADB}."
        raise EngineFailed(f"adb cannot be run ({error}).", remedy) from None
    with process:
        try:
            for _ in range(int(seconds / _POLL_SECONDS)):
                try:
                    output, errors = process.communicate(timeout=_POLL_SECONDS)
                    break
                except subprocess.TimeoutExpired:
                    if not wanted():
                        raise Abandoned from None
            else:
                raise EngineFailed(f"adb gave no answer in {seconds:.0f} s.", "Check the cable.")
        finally:
            process.kill()
    if process.returncode:
        said = (errors or output).decode(errors="replace").strip()[-400:]
        cause = f"adb failed with status {process.returncode}: {quote(said, 400)}."
        raise EngineFailed(cause, "Check the phone, and the variant's options.")
    return output


class Phone:
    def __init__(self, serial: str) -> None:
        self._serial = serial

    def shell(
        self,
        script: str,
        seconds: float = _TIMEOUT_SECONDS,
        wanted: Callable[[], bool] = lambda: True,
    ) -> bytes:
        return adb(["-s", self._serial, "shell", script], seconds, wanted)

    def push(self, file: Path, target: str) -> None:
        # adb would push a link as a link, and the hub's cache is made of them.
        adb(["-s", self._serial, "push", str(file.resolve()), target], _transfer_timeout(file))

    def install(self, files: Sequence[Path], root: str) -> str:
        """Push any missing files to a folder named for their content. Returns the folder."""
        sums = {file: _checksum(file) for file in files}
        listing = repr(sorted((file.name, checksum) for file, checksum in sums.items()))
        folder = f"{root}/{hashlib.sha256(listing.encode()).hexdigest()[:16]}"
        self.shell(shlex.join(["mkdir", "-p", folder]))
        for file, checksum in sums.items():
            target = f"{folder}/{file.name}"
            if self._checksum(target, file) == checksum:
                continue
            self.push(file, target)
            if self._checksum(target, file) != checksum:
                self.shell(shlex.join(["rm", "-f", target]))
                cause = f"{file.name} was damaged on its way to the phone."
                raise EngineFailed(cause, "Check the cable and the phone's free space, and retry.")
        return folder

    def _checksum(self, target: str, original: Path) -> str:
        script = f"if [ -f {shlex.quote(target)} ]; then sha256sum < {shlex.quote(target)}; fi"
        return self.shell(script, _transfer_timeout(original))[:64].decode(errors="replace")


def _checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _transfer_timeout(file: Path) -> float:
    return _TIMEOUT_SECONDS + file.stat().st_size / _MIN_BYTES_PER_SECOND


class AdbProbe:
    name = "adb"

    def __init__(self) -> None:
        self._known: dict[str, Device] = {}

    def probe(self) -> list[Device]:
        if not shutil.which("adb"):
            return []
        lines = adb(["devices"]).decode(errors="replace").splitlines()
        states = dict(line.split("\t", 1) for line in lines if "\t" in line)
        self._known = {
            serial: self._known.get(serial) or _describe(serial)
            for serial, state in states.items()
            if state == "device"
        }
        if states and not self._known:
            serial, state = min(states.items())
            state = state.partition(" (")[0]
            remedy = _REMEDIES.get(state, "Plug it in again.")
            raise EngineFailed(f"adb lists the phone {quote(serial)} as {quote(state)}.", remedy)
        return list(self._known.values())


def _describe(serial: str) -> Device:
    text = Phone(serial).shell(_DESCRIBE_SCRIPT).decode(errors="replace")
    if not (memory := re.search(r"MemTotal:\s*(\d+) kB", text)):
        raise EngineFailed(f"The phone {quote(serial)} did not report its memory.", "Reconnect it.")
    # Before Android 12, the chip's two lines are empty.
    model, maker, chip = (line.strip() for line in [*text.splitlines(), "", ""][:3])
    return Device(
        id=f"adb:{serial}",
        name=f"{model} ({chip})" if chip else model,
        memory=int(memory[1]) * 1024,
        handles={"soc-maker": maker},
    )

"""The process between the gateway and a server, which ends the server's whole process tree.

The reaper reads its orders as one line of JSON, and starts the server. It ends every descendant
when the server exits or when stdin closes, which happens however the gateway ends. On Linux the
kernel reparents orphans to the reaper, so the reaper's own exit means that the whole tree is gone.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import psutil

assert sys.platform != "win32"

_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.02
_STOP_COMMAND_SECONDS = 30
# The grace period once the server has exited. Its orphaned workers have nothing left to finish.
_ORPHAN_GRACE_SECONDS = 1.0


def main() -> None:
    orders = json.loads(sys.stdin.buffer.readline())
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signalled, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    stop_signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: stop_signals.append(number))
    signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        server = _start(orders["command"], orders)
    except (OSError, ValueError) as error:
        _report(f"it could not be started ({error})")
    else:
        grace = orders["grace"]
        while not stop_signals:
            if (status := dict(_reap_children()).get(server.pid)) is not None:
                _report(_describe_exit(status))
                grace = min(grace, _ORPHAN_GRACE_SECONDS)
                break
            if sys.stdin in select.select([sys.stdin, signalled], [], [])[0]:
                # More input, as opposed to its end, means that the server has hung.
                grace = 0 if os.read(0, 1) else grace
                break
            os.read(signalled, 4096)
        if stop := [word.replace("{pid}", str(server.pid)) for word in orders["stop_command"]]:
            with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
                _start(stop, orders).wait(_STOP_COMMAND_SECONDS)
        _end_all(server.pid, grace)
    shutil.rmtree(orders["folder"], ignore_errors=True)


def _start(command: list[str], orders: Any) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        command,
        env=orders["env"],
        cwd=orders["folder"],
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        start_new_session=True,
    )


def _reap_children() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            yield found


def _end_all(group: int, grace: float) -> None:
    deadline, number = time.monotonic() + grace, signal.SIGTERM
    while True:
        left = psutil.Process().children(recursive=True)
        if number == signal.SIGTERM or time.monotonic() >= deadline:
            if sys.platform != "linux":
                # Outside Linux an orphan is not our descendant, but stays in the process group.
                with contextlib.suppress(OSError):
                    os.killpg(group, number)
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
            number = signal.SIGKILL
        list(_reap_children())
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            if not left:
                return
        time.sleep(_POLL_SECONDS)


def _describe_exit(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"it exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"it was ended by {name}"


def _report(ending: str) -> None:
    with contextlib.suppress(OSError):
        os.write(1, ending.encode(errors="replace") + b"\n")


if __name__ == "__main__":
    main()

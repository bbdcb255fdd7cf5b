"""The Windows counterpart of reaper.py, with the same orders and reports.

The reaper and the server share a Job Object, so the server's tree ends even if the reaper is
killed.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from typing import Any

from infermux.system import processes, win32

assert sys.platform == "win32"

_POLL_SECONDS = 0.02
_STOP_COMMAND_SECONDS = 30
_CRASHES = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC0000409: "an abort",
}


def main() -> None:
    orders, job = json.loads(sys.stdin.buffer.readline()), win32.Job()
    # Ignore the Ctrl+Break that stops the server, whose console this process shares.
    signal.signal(signal.SIGBREAK, lambda *_: None)
    more_input: list[bytes] = []
    threading.Thread(target=lambda: more_input.append(os.read(0, 1)), daemon=True).start()
    try:
        server = _start(orders["command"], orders)
    except (OSError, ValueError) as error:
        _report(f"it could not be started ({error})")
    else:
        while not more_input and server.poll() is None:
            time.sleep(_POLL_SECONDS)
        if not more_input:
            _report(_describe_exit(server.returncode))
        if stop := [word.replace("{pid}", str(server.pid)) for word in orders["stop_command"]]:
            with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
                _start(stop, orders).wait(_STOP_COMMAND_SECONDS)
        # stdin has closed. More input would mean that the server has hung, and gets no grace.
        if more_input == [b""]:
            with contextlib.suppress(OSError, SystemError, subprocess.TimeoutExpired):
                server.send_signal(signal.CTRL_BREAK_EVENT)
                server.wait(min(orders["grace"], 2**20))
        _end_all(job)
    shutil.rmtree(orders["folder"], ignore_errors=True)
    # A thread may still be reading the input.
    os._exit(0)


def _start(command: list[str], orders: Any) -> Any:
    return processes.start(
        command,
        orders["env"],
        cwd=orders["folder"],
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        stderr=sys.stderr,
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
    )


def _end_all(job: win32.Job) -> None:
    while left := job.others():
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGTERM)
        time.sleep(_POLL_SECONDS)


def _describe_exit(code: int) -> str:
    if code < 0xC0000000:
        return f"it exited with status {code}"
    return f"it was ended by {_CRASHES.get(code, 'a fault')} (0x{code:X})"


def _report(ending: str) -> None:
    with contextlib.suppress(OSError):
        os.write(1, ending.encode(errors="replace") + b"\n")


if __name__ == "__main__":
    main()

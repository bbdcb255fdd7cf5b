"""Short-lived child processes, as for querying a native library without importing it."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from infermux.core.errors import EngineFailed, quote
from infermux.core.telemetry import NO_TELEMETRY
from infermux.system.environment import inherited
from infermux.system.processes import describe_exit

_TIMEOUT_SECONDS = 60


def call_in_child(function: Callable[[], Any]) -> Any:
    """Call a module-level function in a short-lived process. Its result must be JSON. Blocks."""
    # -P keeps modules in the working folder from being imported.
    command = [sys.executable, "-P", "-m", __name__, function.__module__, function.__name__]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
        return json.loads(done.stdout)
    except subprocess.TimeoutExpired:
        reason = f"no answer in {_TIMEOUT_SECONDS} s"
    except ValueError:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = quote(last_line or f"exit status {done.returncode}")
    raise EngineFailed(f"{function.__name__} failed: {reason}.")


def output_of(command: Sequence[str], env: Mapping[str, str]) -> str:
    """Run a program in a supervised process's environment, and return its stdout. Blocks."""
    return _run(command, env, check=True).stdout.decode(errors="replace")


def log_of(command: Sequence[str], env: Mapping[str, str]) -> str:
    """Run a program as `output_of` does, and return stdout and stderr whatever its exit status."""
    done = _run(command, env, check=False)
    return (done.stdout + done.stderr).decode(errors="replace")


def _run(
    command: Sequence[str], env: Mapping[str, str], *, check: bool
) -> subprocess.CompletedProcess[bytes]:
    try:
        # llama.cpp's programs load whatever looks like a backend from their working folder.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
            return subprocess.run(
                command,
                cwd=empty,
                env=inherited() | NO_TELEMETRY | dict(env),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
                check=check,
            )
    except subprocess.CalledProcessError as error:
        stderr = error.stderr.decode(errors="replace").strip()[-300:]
        reason = quote(". ".join(filter(None, (stderr, describe_exit(error.returncode)))), 400)
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = quote(str(error))
    raise EngineFailed(f"{quote(' '.join(command))} failed: {reason}.", "Check its installation.")


if __name__ == "__main__":
    # Drivers print to stdout, so send that to stderr, and keep the real stdout for the answer.
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        json.dump(getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(), answer)

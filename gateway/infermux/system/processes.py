"""Starting programs, and limiting this one."""

import contextlib
import os
import resource
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn

# Options for starting a process that Ctrl-C does not reach. That is for the gateway, which lets
# its requests finish first.
DETACHED: Mapping[str, Any] = MappingProxyType({"start_new_session": True})


def venv_program(environment: Path, name: str) -> Path:
    return environment / "bin" / name


def replace_with(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Hand the terminal to a program, whose exit is then this one's."""
    os.execvpe(command[0], list(command), env)


def limit_self(*, memory: int, cpu_seconds: int) -> None:
    """Have the system end this process past either limit, and leave no core file."""
    limits = {
        resource.RLIMIT_DATA: memory,
        resource.RLIMIT_CPU: cpu_seconds,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        # It fails where a lower limit is already set, and for memory on macOS.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(kind, (limit, limit))

"""Finding and starting programs, and limiting this one."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn

# `Popen` options for a child that Ctrl-C does not reach. Only the gateway should get Ctrl-C, so
# that it can let its requests finish first.
DETACHED: Mapping[str, Any]
# Whether a stop signal always reaches a process. On Windows that takes a shared console.
SIGNALS_ARE_RELIABLE = sys.platform != "win32"
_WINDOWS_ILLEGAL_INSTRUCTION = 0xC000001D

if sys.platform == "win32":
    from infermux.system import win32, windows_text

    # The child gets its own console, since Ctrl+Break reaches every process on ours.
    DETACHED = MappingProxyType({"creationflags": subprocess.CREATE_NO_WINDOW})
    REAPER = Path(__file__).with_name("windows_reaper.py")
    SHELL_VARIABLE = "%{}%"
    PROGRAM_SUFFIX = ".exe"
    # A Job Object's memory limit also counts the interpreter and its libraries.
    _INTERPRETER_BYTES = 256 * 2**20
    split_command = win32.split_command

    def venv_program(environment: Path, name: str) -> Path:
        return environment / "Scripts" / f"{name}.exe"

    def conda_program(environment: Path, name: str) -> Path:
        return environment / "Library" / "bin" / f"{name}.exe"

    def find_program(name: str, path: str | None = None) -> str | None:
        """Search PATH. Unlike Windows, skip the working folder, which may be untrusted."""
        endings = os.environ.get("PATHEXT", ".EXE;.BAT;.CMD").lower().split(";")
        endings = [ending for ending in endings if ending in (".com", ".exe", ".bat", ".cmd")]
        names = [name] if name.lower().endswith(tuple(endings)) else [name + e for e in endings]
        listed = (os.environ.get("PATH", "") if path is None else path).replace('"', "").split(";")
        folders = [""] if names_a_path(name) else filter(os.path.isabs, listed)
        files = (Path(folder, one) for folder in folders for one in names)
        return next(map(str, filter(os.path.isfile, files)), None)

    def shell_word(word: str) -> str:
        return subprocess.list2cmdline([word])

    def start(command: Sequence[str], env: Mapping[str, str], **options: Any) -> Any:
        """Return a `Popen`. A batch file's arguments are quoted so they cannot run as commands."""
        program = find_program(command[0], env.get("PATH")) or command[0]
        if not program.lower().endswith((".cmd", ".bat")):
            return subprocess.Popen([program, *command[1:]], env=env, **options)
        arguments = windows_text.batch_call([program, *command[1:]])
        shell = Path(os.environ["SYSTEMROOT"], "System32", "cmd.exe")
        return subprocess.Popen(f'"{shell}" {arguments}', env=env, **options)

    def replace_with(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
        """Imitate exec: run a program on this terminal, and exit with its status."""
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)
        sys.exit(start(command, env).wait())

    def limit_self(*, memory: int, cpu_seconds: int) -> None:
        """Have the system end this process past either limit, and show no dialog for a crash."""
        with contextlib.suppress(OSError):
            win32.Job(memory=memory + _INTERPRETER_BYTES, cpu_seconds=cpu_seconds)

else:
    import resource

    DETACHED = MappingProxyType({"start_new_session": True})
    REAPER = Path(__file__).with_name("reaper.py")
    SHELL_VARIABLE = "${}"
    PROGRAM_SUFFIX = ""

    def venv_program(environment: Path, name: str) -> Path:
        return environment / "bin" / name

    conda_program = venv_program
    split_command = shlex.split

    def find_program(name: str, path: str | None = None) -> str | None:
        return shutil.which(name, path=path)

    def shell_word(word: str) -> str:
        """Quote a word for a command that is shown to the user."""
        return shlex.quote(word)

    def replace_with(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
        os.execvpe(command[0], list(command), env)

    def limit_self(*, memory: int, cpu_seconds: int) -> None:
        """Have the system end this process past either limit, and leave no core file."""
        limits = {
            resource.RLIMIT_DATA: memory,
            resource.RLIMIT_CPU: cpu_seconds,
            resource.RLIMIT_CORE: 0,
        }
        for kind, limit in limits.items():
            # This fails where a lower limit is already set, and for memory on macOS.
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(kind, (limit, limit))


def names_a_path(word: str) -> bool:
    """Whether a word contains a path separator, and so is not a bare name."""
    return "/" in word or os.sep in word


def describe_exit(status: int) -> str:
    """How a process ended, in words, from its `returncode`."""
    if status in (-signal.SIGILL, _WINDOWS_ILLEGAL_INSTRUCTION):
        return "It used an instruction that this CPU lacks, so it was built for another CPU"
    if status < 0:
        return f"It was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"Its exit status was {status}"

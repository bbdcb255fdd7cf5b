"""Installing and running converters and other tools, outside our environment. All of it blocks."""

import collections
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path

import filelock
import structlog

from infermux.core.errors import DownloadFailed, InvalidModel, quote
from infermux.core.paths import cache_dir
from infermux.core.telemetry import NO_TELEMETRY
from infermux.core.units import format_size
from infermux.system import OS
from infermux.system.processes import describe_exit, venv_program
from infermux.weights.disk import disk_errors, require_space

# Raise the number whenever export-requirements.txt changes, so that it is installed again.
_ENVIRONMENT = "export-1"
# On Linux, the published torch brings NVIDIA's libraries with it.
_ENVIRONMENT_BYTES = (6 if OS == "linux" else 2) * 2**30

# Matches pip's progress. The groups leave out a file's URL, which may hold a password.
_PIP_STEP = re.compile(r"(Downloading|Installing collected packages)(?: (?:\S*/)?(\S+ \(.*\)))?")

log = structlog.get_logger()


class ToolNotInstalled(DownloadFailed):
    """A converter could not be fetched. An engine that needs no conversion may still serve."""


def run(
    *command: object,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    on_line: Callable[[str], object] = len,
) -> None:
    """Run a tool to its end. `on_line` gets each line of its output, and may raise to stop it.

    With `env`, the tool gets that environment in place of ours. pip's progress goes to the log.
    """
    lines = collections.deque[str](maxlen=4)
    unbuffered = {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    with subprocess.Popen(
        [str(word) for word in command],
        env={**(os.environ if env is None else env), **NO_TELEMETRY, **unbuffered},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        assert process.stdout
        try:
            for line in filter(None, map(str.strip, process.stdout)):
                lines.append(line)
                on_line(line)
                if found := _PIP_STEP.match(line):
                    log.info("fetching a tool", step=" ".join(filter(None, found.groups())))
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        tail = quote(" | ".join(lines)[-1000:], 1000)
        name = " ".join(Path(str(word)).name for word in command[:4] if word != "-P")
        ending = describe_exit(process.returncode)
        raise InvalidModel(f"`{name} ...` failed. {ending}, and its output ends: {tail}.")


def install_environment(folder: Path) -> None:
    run(sys.executable, "-P", "-m", "venv", folder)
    pip = venv_program(folder, "python"), "-P", "-m", "pip", "install"
    with resources.as_file(resources.files(__package__) / "export-requirements.txt") as pins:
        run(*pip, "--requirement", pins)
    # optimum-intel depends on torchvision, which no export needs.
    run(*pip, "--no-deps", "optimum-intel==2.2.0")


def converters_bytes_to_fetch() -> int:
    """Estimate the disk space that the converters' environment has yet to take."""
    return 0 if is_made(_ENVIRONMENT) else _ENVIRONMENT_BYTES


def converters_python() -> Path:
    return venv_program(made_once(_ENVIRONMENT, install_environment, _ENVIRONMENT_BYTES), "python")


def tool_environment(package: str, size: int) -> Path:
    """Return the Python of an environment with one pinned wheel, installed on first use.

    The wheel's dependencies are left out. `size` is roughly the bytes that it takes.
    """

    def install(folder: Path) -> None:
        run(sys.executable, "-P", "-m", "venv", folder)
        flags = "--no-deps", "--no-input", "--only-binary", ":all:"
        run(venv_program(folder, "python"), "-P", "-m", "pip", "install", *flags, package)

    return venv_program(made_once(package.replace("==", "-"), install, size), "python")


def is_converter(name: str) -> bool:
    """Whether a tool's folder is only for converting, so that no converted model needs it."""
    return name.startswith(("export-", "llama-cpp-"))


def is_made(name: str) -> bool:
    return cache_dir("converters", name, ".whole").exists()


def made_once(name: str, make: Callable[[Path], None], size: int) -> Path:
    """Return a tool's folder in the cache. On first use, `make` fills it."""
    folder = cache_dir("converters", name)
    with disk_errors(folder.parent):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            if not is_made(name):
                log.info("installing a tool, once", folder=str(folder), size=format_size(size))
                shutil.rmtree(folder, ignore_errors=True)
                require_space(folder, size)
                try:
                    make(folder)
                except InvalidModel as error:
                    remedy = "Check the network, or set PIP_INDEX_URL, and retry."
                    raise ToolNotInstalled(f"{name} was not installed. {error}", remedy) from None
                (folder / ".whole").touch()
    return folder

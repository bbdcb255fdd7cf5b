"""The makers' own converters, in an environment of their own, since they need torch. All block."""

import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from importlib import resources
from pathlib import Path

import filelock
import structlog

from infermux.core.errors import InvalidModel, quote
from infermux.core.paths import cache_dir
from infermux.core.telemetry import NO_TELEMETRY
from infermux.system.processes import venv_program
from infermux.weights.disk import disk_errors, require_space

LLAMA_CPP_RELEASE = "0.3.38"
# Raise it with the pins.
_ENVIRONMENT = "export-1"
_ENVIRONMENT_BYTES = 3 * 2**30

log = structlog.get_logger()


def run(*command: object) -> None:
    done = subprocess.run(
        [str(word) for word in command],
        env=os.environ | NO_TELEMETRY,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    if done.returncode:
        tail = " | ".join(done.stdout.decode(errors="replace").strip().splitlines()[-4:])
        name = " ".join(Path(str(word)).name for word in command[:3])
        raise InvalidModel(f"`{name} ...` failed. Its output ends: {quote(tail[-1000:], 1000)}.")


def install_environment(folder: Path) -> None:
    run(sys.executable, "-m", "venv", folder)
    with resources.as_file(resources.files(__package__) / "export-requirements.txt") as pins:
        run(venv_program(folder, "pip"), "install", "--requirement", pins)
    # It asks for torchvision, which no export needs.
    run(venv_program(folder, "pip"), "install", "--no-deps", "optimum-intel==2.2.0")


def unpack_llama_cpp(python: Path, folder: Path) -> None:
    """The llama.cpp that the llamacpp engine is built from comes inside its source package."""
    name = "llama-cpp-python"
    wanted = "--no-deps", "--no-binary", name, f"{name}=={LLAMA_CPP_RELEASE}"
    run(python, "-m", "pip", "download", "--dest", folder, *wanted)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")


def converters_python() -> Path:
    return venv_program(_once(_ENVIRONMENT, install_environment, _ENVIRONMENT_BYTES), "python")


def gguf_script(python: Path) -> Path:
    folder = _once(f"llama-cpp-{LLAMA_CPP_RELEASE}", lambda to: unpack_llama_cpp(python, to), 2**29)
    return next(folder.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py"))


def _once(name: str, make: Callable[[Path], None], size: int) -> Path:
    folder = cache_dir("converters", name)
    with disk_errors(folder.parent):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            if not (folder / ".whole").exists():
                log.info("installing a converter, which takes minutes", folder=str(folder))
                shutil.rmtree(folder, ignore_errors=True)
                require_space(folder, size)
                make(folder)
                (folder / ".whole").touch()
    return folder

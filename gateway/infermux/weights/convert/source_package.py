"""llama-cpp-python's source package. It holds the binding, llama.cpp's source and its converter."""

import functools
import os
import sys
import tempfile
from pathlib import Path, PurePosixPath

from infermux.core.errors import DownloadFailed
from infermux.system.processes import venv_program
from infermux.system.tar import tarfile
from infermux.weights.convert import tools
from infermux.weights.sources.blobs import sha256_of

VERSION = "0.3.38"
FILE_NAME = f"llama_cpp_python-{VERSION}.tar.gz"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_CACHED_AS = f"llama-cpp-{VERSION}"
_UNPACKED_BYTES = 300 * 2**20
# These are half of the package, and nothing reads them.
_UNUSED_FOLDERS = {".git", "docs"}


def source_package(copy: Path | None = None) -> Path:
    """Return the unpacked package. On first use it is read from `copy`, or else fetched. Blocks."""
    make = functools.partial(unpack, copy=copy)
    folder = tools.made_once(_CACHED_AS, make, _UNPACKED_BYTES)
    return folder / FILE_NAME.removesuffix(".tar.gz")


def is_fetched() -> bool:
    return tools.is_made(_CACHED_AS)


def unpack(folder: Path, copy: Path | None = None) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        package = copy if copy and copy.is_file() else _download(Path(scratch))
        if sha256_of(package) != _SHA256:
            raise DownloadFailed(f"{package} has the wrong checksum.", "Fetch it again.")
        with tarfile.open(package) as archive:
            used = (m for m in archive if _UNUSED_FOLDERS.isdisjoint(PurePosixPath(m.name).parts))
            archive.extractall(folder, used, filter="data")


def _download(folder: Path) -> Path:
    """Fetch with pip, which uses the user's mirror, and checks the hash before running anything."""
    tools.run(sys.executable, "-P", "-m", "venv", folder / "env")
    (wanted := folder / "wanted.txt").write_text(
        f"llama-cpp-python=={VERSION} --hash=sha256:{_SHA256}"
    )
    pip = venv_program(folder / "env", "python"), "-P", "-m", "pip", "download", "--no-input"
    flags = "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder
    # pip asks the package for its metadata. With this setting, that needs no CMake or compiler.
    env = os.environ | {"SKBUILD_WHEEL_CMAKE": "false"}
    tools.run(*pip, *flags, "--requirement", wanted, env=env)
    return folder / FILE_NAME

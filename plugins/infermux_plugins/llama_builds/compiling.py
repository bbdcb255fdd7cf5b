"""Building llama.cpp from its source, for this machine's CPU and cards. All of this blocks."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

import psutil

from infermux.sdk import (
    OS,
    Build,
    Device,
    EngineFailed,
    InvalidModel,
    find_program,
    tool_environment,
)
from infermux.sdk.unstable import PROGRAM_SUFFIX, progress_bar, run_tool
from infermux_plugins.llama_builds.machine import CARD_KINDS
from infermux_plugins.llama_builds.pins import COMMIT, TAG

_PROGRAMS = ("llama-server", "llama-quantize", "llama-fit-params", "ggml-rpc-server")
_TOOLS = {"cmake": "cmake==4.5.2", "ninja": "ninja==1.13.2"}
_MEMORY_BYTES_PER_JOB = 2 * 2**30
_NINJA_STEP = re.compile(r"\[(\d+)/(\d+)\]")
_FLAGS = {
    "CMAKE_BUILD_TYPE": "Release",
    "BUILD_SHARED_LIBS": "ON",
    "GGML_NATIVE": "ON",
    "GGML_RPC": "ON",
    # Lets the libraries find each other wherever their folder is moved.
    "CMAKE_INSTALL_RPATH": "@loader_path" if OS == "darwin" else "$ORIGIN",
    "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
    # The source is not a git checkout, so git would report the commit of any checkout above it.
    "GIT_EXE": "OFF",
    **dict.fromkeys(("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_APP"), "OFF"),
    # The first would download the web UI, and the second is only for downloading models.
    **dict.fromkeys(("LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL"), "OFF"),
}


def has_compiler() -> bool:
    names = filter(None, (os.environ.get("CXX"), "c++", "g++", "clang++", "cl"))
    return any(map(find_program, names))


def gpu_backends(cards: Sequence[Device]) -> tuple[list[str], tuple[str, ...]]:
    """Return the backends for `cards` whose compilers are on PATH, and the kinds they serve."""
    kinds = {card.kind for card in cards}
    if "metal" in kinds:
        return ["Metal"], ("metal",)
    cuda = ["CUDA"] if "cuda" in kinds and find_program("nvcc") else []
    if (kinds - {"cuda"} if cuda else kinds) and find_program("glslc"):
        return [*cuda, "Vulkan"], CARD_KINDS
    return cuda, ("cuda",) if cuda else ()


def compile_into(folder: Path, build: Build) -> None:
    """Compile the folder's `source`, and leave the programs and the libraries in its `bin`."""
    backends = build.label.partition(" with ")[0]
    flags = _FLAGS | {
        "LLAMA_BUILD_NUMBER": build.version.removeprefix("b"),
        "LLAMA_BUILD_COMMIT": COMMIT if build.version == TAG else "unknown",
        **{f"GGML_{name.upper()}": "ON" for name in ("CUDA", "Vulkan") if name in backends},
        "CMAKE_MAKE_PROGRAM": _find_or_install("ninja"),
    }
    defines = [f"-D{name}={value}" for name, value in flags.items()]
    defines += shlex.split(os.environ.get("CMAKE_ARGS", ""))
    cmake, tree = _find_or_install("cmake"), folder / "build"
    jobs_that_fit = psutil.virtual_memory().available // _MEMORY_BYTES_PER_JOB
    jobs = max(min(os.cpu_count() or 1, jobs_that_fit), 1)
    failures: list[str] = []
    with progress_bar("Compiling", None, " files") as bar:

        def on_line(line: str) -> None:
            if step := _NINJA_STEP.match(line):
                bar.total = int(step[2])
                bar.update(int(step[1]) - bar.n)
            elif re.search(r"\berror\b", line, re.IGNORECASE):
                failures.append(line[:300])

        try:
            run_tool(
                cmake, "-S", folder / "source", "-B", tree, "-G", "Ninja", *defines, on_line=on_line
            )
            targets = "--target", *_PROGRAMS
            run_tool(cmake, "--build", tree, "--parallel", jobs, *targets, on_line=on_line)
        except InvalidModel as error:
            cause = f"llama.cpp did not compile. {' '.join(failures[:1])} {error.cause}"
            raise EngineFailed(cause, "Mend that. CMAKE_ARGS passes flags to CMake.") from None
    (tree / "bin").rename(folder / "bin")
    shutil.rmtree(tree)


def _find_or_install(name: str) -> str:
    """Return a build tool's path: from PATH, or else from its official Python package."""
    if found := find_program(name):
        return found
    return str(tool_environment(_TOOLS[name], 2**27).with_name(name + PROGRAM_SUFFIX))

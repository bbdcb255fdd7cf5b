"""llama-cpp-python's low-level API on a build's libraries: installing, finding and loading it."""

import ctypes
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

from infermux.sdk import OS, EngineFailed, installation
from infermux.sdk.unstable import BINDING_VERSION, Installation
from infermux_plugins.llama_builds.pins import COMMIT, INSTALL, LIBRARY_ENGINE

# The rest of the package is a high-level API, which needs more packages and which nothing uses.
_MODULES = ("llama_cpp.py", "mtmd_cpp.py", "_ctypes_extensions.py")
_LIBRARY_PATH_VARIABLES = ("LLAMA_CPP_LIB_PATH", "MTMD_CPP_LIB")
_LOG_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)


class Binding(NamedTuple):
    # The folder of the Python package, and that of llama.cpp's libraries.
    package: Path
    libraries: Path
    # True if the libraries must not be loaded into the gateway's own process.
    needs_child: bool = False


class LoadedLibraries(NamedTuple):
    binding: Binding
    llama: Any
    mtmd: Any
    # Windows finds a function only in the library that defines it.
    ggml: Any
    ggml_base: Any


def package_in(found: Installation) -> Path:
    return found.folder / f"binding-{BINDING_VERSION}" / "llama_cpp"


def install_package(source_package: Path, new: Installation) -> None:
    (package := package_in(new)).mkdir(parents=True)
    for name in _MODULES:
        shutil.copy(source_package / "llama_cpp" / name, package)
    shutil.copy(source_package / "LICENSE.md", package)
    start = f'from .llama_cpp import *\n\n__version__ = "{BINDING_VERSION}"\n'
    (package / "__init__.py").write_text(start)


def library_file(folder: Path, name: str) -> Path | None:
    endings = (".dll",) if OS == "windows" else (".so", ".dylib")
    files = (folder / f"{prefix}{name}{ending}" for prefix in ("lib", "") for ending in endings)
    return next(filter(Path.is_file, files), None)


def library_stamp(folder: Path) -> str:
    """Return a value that changes when the user rebuilds llama.cpp in the same folder."""
    file = library_file(folder, "llama")
    return f"{file.stat().st_size}-{file.stat().st_mtime_ns}" if file else ""


def chosen_binding() -> Binding | None:
    """Choose the installed build's binding, or else the one in this Python's environment.

    The environment's binding comes first if LLAMA_CPP_LIB_PATH is set.
    """
    spec = importlib.machinery.PathFinder.find_spec("llama_cpp")
    own = Path(spec.origin).parent if spec and spec.origin else None
    if own and (named := os.environ.get(_LIBRARY_PATH_VARIABLES[0])):
        return Binding(own, Path(named).absolute())
    found = installation(LIBRARY_ENGINE)
    if found and found.report and package_in(found).is_dir() and not was_rebuilt(found):
        # Two cases run in a child, so that a crash costs one model and not the gateway. The user's
        # own folder may be rebuilt at any time, and CMake makes its libraries search the working
        # folder for their dependencies. Another commit may differ from the binding in a way that no
        # test shows.
        risky = bool(found.build.own_folder) or not is_pinned_commit(found.report.commit)
        return Binding(package_in(found), found.program("llama-server").parent, risky)
    return Binding(own, own / "lib") if own else None


def was_rebuilt(found: Installation) -> bool:
    folder = found.build.own_folder
    return bool(folder and found.report and found.report.stamp != library_stamp(Path(folder)))


def is_pinned_commit(commit: str) -> bool:
    """Whether `commit` is the pinned one. git abbreviates a hash to seven digits or more."""
    return len(commit) >= 7 and (COMMIT.startswith(commit) or commit.startswith(COMMIT))


def needs_child(binding: Binding) -> bool:
    """Whether to load `binding` in a child process. A process can only ever load one build."""
    imported = sys.modules.get("llama_cpp")
    return binding.needs_child or bool(
        imported and Path(str(imported.__file__)).parent.resolve() != binding.package.resolve()
    )


@functools.cache
def loaded() -> LoadedLibraries:
    """Return this process's llama.cpp, loading it on first use."""
    if not (binding := chosen_binding()):
        raise EngineFailed("llama.cpp is no longer installed.", f"Run {INSTALL}.")
    return load(binding)


def load(binding: Binding) -> LoadedLibraries:
    """Load and initialise llama.cpp, once per process, and never from the working folder."""
    folder = binding.libraries
    if sys.platform == "win32":
        # This also takes the working folder out of the search for the backends' own libraries.
        ctypes.windll.kernel32.SetDllDirectoryW(str(folder))
    ggml_base, ggml = open_library(folder, "ggml-base"), open_library(folder, "ggml")
    llama, mtmd = import_package(binding)
    ggml.ggml_backend_reg_count.restype = ctypes.c_size_t
    silence = _LOG_CALLBACK(lambda *_: None)
    ggml_base.ggml_log_set(silence, None)
    try:
        # Left to itself, llama.cpp would look for backends beside Python and in the working folder.
        if not ggml.ggml_backend_reg_count():
            ggml.ggml_backend_load_all_from_path(str(folder).encode())
    finally:
        ggml_base.ggml_log_set(None, None)
    if not ggml.ggml_backend_reg_count():
        raise EngineFailed(f"None of llama.cpp's backends in {folder} loads.", f"Run {INSTALL}.")
    llama.llama_backend_init()
    return LoadedLibraries(binding, llama, mtmd, ggml, ggml_base)


def open_library(folder: Path, name: str) -> ctypes.CDLL:
    if not (file := library_file(folder, name)):
        raise EngineFailed(f"{folder} has no shared library {name}.", f"Run {INSTALL}.")
    return ctypes.CDLL(str(file))


def import_package(binding: Binding) -> tuple[Any, Any]:
    """Import the modules for libllama and libmtmd. This fails if a library lacks a function."""
    # The binding reads these as it is imported. No child process should inherit them.
    before = {name: os.environ[name] for name in _LIBRARY_PATH_VARIABLES if name in os.environ}
    os.environ.update(dict.fromkeys(_LIBRARY_PATH_VARIABLES, str(binding.libraries)))
    try:
        if "llama_cpp" not in sys.modules:
            _import_from(binding.package)
        return sys.modules["llama_cpp"], importlib.import_module("llama_cpp.mtmd_cpp")
    finally:
        for name in set(_LIBRARY_PATH_VARIABLES) - set(before):
            del os.environ[name]
        os.environ.update(before)


def _import_from(package: Path) -> None:
    spec = importlib.util.spec_from_file_location("llama_cpp", package / "__init__.py")
    assert spec
    assert spec.loader
    module = sys.modules["llama_cpp"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules["llama_cpp"]
        raise

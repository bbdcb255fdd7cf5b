"""llama.cpp, compiled once with the flags of its makers' releases, and packed as they pack it."""

import hashlib
import os
import platform
import re
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

from tests.assets import CACHE, HERE, cached, llama_cpp_source, programs, run, vulkan
from tests.servers.releases import serving_releases

TAG, COMMIT = "b12651", "f5e6915c2"
INSTALL = sys.executable, "-m", "infermux", "engines", "install", "llamacpp"
PROGRAMS = ("llama-server", "llama-quantize", "llama-bench", "llama-fit-params", "ggml-rpc-server")
# The releases have fourteen, and each takes most of a minute to compile.
CPU_VARIANTS = ("x64", "haswell", "skylakex")
_RELEASE_FLAGS = {
    "CMAKE_BUILD_TYPE": "Release",
    "BUILD_SHARED_LIBS": "ON",
    "GGML_BACKEND_DL": "ON",
    "GGML_CPU_ALL_VARIANTS": "ON",
    "GGML_NATIVE": "OFF",
    "GGML_RPC": "ON",
    "CMAKE_INSTALL_RPATH": "$ORIGIN",
    "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
    "LLAMA_BUILD_NUMBER": TAG[1:],
    "LLAMA_BUILD_COMMIT": COMMIT,
    "GIT_EXE": "OFF",
    **dict.fromkeys(("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_APP"), "OFF"),
    **dict.fromkeys(("LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL"), "OFF"),
}
# Denying every optional extension leaves out most of the shaders, which lavapipe would not use.
_PLAIN_SHADERS = """#!/bin/sh
for word; do case $word in *feature-tests/*)
  grep -o 'GL_[A-Za-z0-9_]*' "$word" | sed 's/^/extension not supported: /' >&2; exit 1
esac; done
exec {sdk}/bin/glslc "$@"
"""


def _compile(folder, targets, flags=(), env=(), variants=CPU_VARIANTS):
    """Leaves the programs and the libraries in the folder `bin`."""
    source, build = folder / "source", folder / "build"
    shutil.copytree(llama_cpp_source(), source, ignore=shutil.ignore_patterns(".git", "*.gguf"))
    listed = source / "ggml/src/CMakeLists.txt"
    text, start, end = listed.read_text(), "variant(x64)", "variant(armv8"
    x86 = text[text.rindex("\n", 0, text.index(start)) : text.index(end)].rpartition("\n")[0]
    unwanted = rf"ggml_add_cpu_backend_variant\((?!{'|'.join(variants)}).*"
    listed.write_text(text.replace(x86, re.sub(unwanted, "", x86)))
    # CMake and Ninja are among the development packages.
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"} | dict(env)
    defines = (f"-D{name}={value}" for name, value in (_RELEASE_FLAGS | dict(flags)).items())
    run("cmake", "-S", source, "-B", build, "-G", "Ninja", *defines, env=env)
    run("cmake", "--build", build, "--parallel", os.cpu_count(), "--target", *targets, env=env)
    (build / "bin").rename(folder / "bin")
    for spent in (source, build):
        shutil.rmtree(spent)


def cpu_build():
    """A folder with what the release for the CPU has."""
    return cached(f"llama-{TAG}-cpu", lambda folder: _compile(folder, PROGRAMS)) / "bin"


def vulkan_backend():
    """The one file that the release for Vulkan adds."""

    def make(folder):
        sdk, compiler = vulkan.sdk(), folder / "glslc"
        folder.mkdir()
        compiler.write_text(_PLAIN_SHADERS.format(sdk=sdk))
        compiler.chmod(0o755)
        flags = {"GGML_VULKAN": "ON", "Vulkan_GLSLC_EXECUTABLE": compiler}
        flags["SPIRV-Headers_DIR"] = sdk / "share/cmake/SPIRV-Headers"
        _compile(folder, ["ggml-vulkan"], flags, {"VULKAN_SDK": str(sdk)})

    return cached(f"llama-{TAG}-vulkan", make) / "bin/libggml-vulkan.so"


def windows_build():
    """Cross-compiled by MinGW, without optimization, since only its layout and loading matter."""

    def make(folder):
        tools, env = _mingw()
        shutil.copytree(_windows_libraries(), folder)
        sources = llama_cpp_source() / "tools/server/main.cpp", HERE / "quick_exit.cpp"
        linked = folder / "libllama-server-impl.dll", "-Wl,--wrap=exit"
        compiler = tools / "usr/bin/x86_64-w64-mingw32-g++-posix"
        run(compiler, *sources, *linked, "-o", folder / "llama-server.exe", env=env)

    return cached(f"llama-{TAG}-windows-relinked", make)


def _mingw():
    tools = programs.from_debian("mingw-compiler", "g++-mingw-w64-x86-64-posix")
    path = f"{tools}/usr/bin:{Path(sys.executable).parent}:{os.defpath}"
    return tools, programs.environment(tools) | {"PATH": path}


def _windows_libraries():
    def make(folder):
        tools, env = _mingw()
        flags = {
            "CMAKE_SYSTEM_NAME": "Windows",
            "CMAKE_SYSTEM_PROCESSOR": "AMD64",
            "CMAKE_C_COMPILER": tools / "usr/bin/x86_64-w64-mingw32-gcc-posix",
            "CMAKE_CXX_COMPILER": tools / "usr/bin/x86_64-w64-mingw32-g++-posix",
            # Debian's MinGW lacks a type that ggml uses for any later Windows.
            "CMAKE_C_FLAGS_RELEASE": "-O1 -DNDEBUG -D_WIN32_WINNT=0x0601",
            "CMAKE_CXX_FLAGS_RELEASE": "-Og -DNDEBUG -Wa,-mbig-obj",
            "GGML_OPENMP": "OFF",
        }
        _compile(folder, PROGRAMS[:2], flags, env, variants=("haswell",))
        for name in ("libstdc++-6", "libgcc_s_seh-1", "libwinpthread-1"):
            shutil.copy(next(tools.rglob(f"{name}.dll")), folder / "bin")

    return cached(f"llama-{TAG}-windows", make) / "bin"


def pack(archive, files, tag=TAG):
    """A tarball has one folder, named for its tag, and keeps links. A zip has no folder."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive, "w") as packed:
            for file in files:
                packed.write(file, file.name)
    else:
        with tarfile.open(archive, "w:gz", compresslevel=1) as packed:
            for file in files:
                packed.add(file, f"llama-{tag}/{file.name}")
    return archive


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def release_archive(backend=""):
    """The release for this machine's CPU, or for "vulkan", under its makers' name for it."""
    processor = "x64" if platform.machine() == "x86_64" else "arm64"
    name = f"llama-{TAG}-bin-ubuntu-{backend + '-' if backend else ''}{processor}.tar.gz"

    def make(folder):
        pack(folder / name, [*cpu_build().iterdir(), *([vulkan_backend()] if backend else [])])

    return cached(f"llama-{TAG}-archive-{backend or 'cpu'}", make) / name


def install_release(archive, home, **env):
    """Run `infermux engines install llamacpp` against a stand-in that has only this archive."""
    with serving_releases() as releases:
        releases.publish(TAG, archive)
        env |= {"INFERMUX_HOME": str(home), "INFERMUX_GITHUB_URL": releases.url}
        return run(*INSTALL, "--sha256", sha256(archive), env=env)


def new_home(folder):
    """It shares the conversions and the tools of the tests' usual home."""
    folder.mkdir()
    (CACHE / "home/cache").mkdir(parents=True, exist_ok=True)
    (folder / "cache").symlink_to(CACHE / "home/cache")
    return folder


def home():
    """An INFERMUX_HOME in which the release for the CPU is installed."""

    def make(folder):
        archive = release_archive()
        source = "--from", archive, "--sha256", sha256(archive)
        run(*INSTALL, *source, env={"INFERMUX_HOME": str(new_home(folder))})

    return cached(f"llama-{TAG}-home", make)


def use_home():
    os.environ["INFERMUX_HOME"] = str(home())


def install_into(other_home):
    """Give another INFERMUX_HOME the same engines."""
    (Path(other_home) / "engines").symlink_to(home() / "engines")


def native_server():
    """llama-server of the same commit, compiled for this CPU. It is the benchmarks' peer."""

    def make(folder):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        run(
            *INSTALL,
            "--from",
            "source",
            env={"INFERMUX_HOME": str(new_home(folder)), "PATH": path},
        )

    return next(cached(f"llama-{TAG}-native-home", make).glob("engines/*/*/bin/llama-server"))


if __name__ == "__main__":
    home()

"""Sets up Wine and a Windows Python, installs the built wheel there, and runs pytest."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from tests import assets
from tests.assets import ROOT, cached, llama_cpp, programs, run

# Made on this side, where their tools run.
ASSETS = (assets.smol_folder, assets.llama_cpp_source, assets.smol_ir, llama_cpp.windows_build)
# Those of this machine that would mislead a Windows program.
FOREIGN = (
    "HOME",
    "TMPDIR",
    "PYTHONPATH",
    "PYTHONDONTWRITEBYTECODE",
    "PIP_FIND_LINKS",
    "DISPLAY",
    "HF_HUB_ETAG_TIMEOUT",
)


def wine():
    """Debian's, unpacked, with what its package's scripts would have done."""
    root = programs.from_debian("wine-8", "wine64", "libz-mingw-w64")
    shutil.copy(root / "usr/lib/wine/wineserver64", partial := root / "wineserver")
    partial.replace(root / "usr/lib/wine/wineserver")
    libraries = root / "usr/lib/x86_64-linux-gnu/wine/x86_64-windows"
    if not (libraries / "zlib1.dll").exists():
        # Wine loads a library from there only if it is marked as its own.
        zlib = bytearray((root / "usr/x86_64-w64-mingw32/lib/zlib1.dll").read_bytes())
        zlib[64:96] = b"Wine builtin DLL".ljust(32, b"\0")
        (libraries / "zlib1.dll").write_bytes(zlib)
    own = {
        "WINEPREFIX": str(assets.CACHE / "wine-prefix"),
        "WINEDEBUG": "-all",
        # Its own C runtime lacks what NumPy needs. The rest would be downloaded, or open a window.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winedbg.exe,winemenubuilder.exe=",
        "LANG": "C.UTF-8",
    }
    environment = {k: v for k, v in programs.environment(root).items() if k not in FOREIGN}
    return root / "usr/lib/wine", environment | own


def random_numbers():
    """Whatever is written in Rust imports one function from a library that Wine 8 lacks."""

    def make(folder):
        tools = programs.from_debian("mingw-linker", "binutils-mingw-w64-x86-64")
        folder.mkdir()
        (folder / "exports.def").write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
        flags = "--shared", "--entry", "0", "--output", "bcryptprimitives.dll", "exports.def"
        run(tools / "usr/bin/x86_64-w64-mingw32-ld", *flags, cwd=folder)

    return cached("bcryptprimitives", make) / "bcryptprimitives.dll"


def windows_python():
    def make(folder):
        flags = "--yes", "--prefix", folder, "--platform", "win-64", "--channel", "conda-forge"
        run("micromamba", "create", *flags, "python=3.11")
        # It is laid out for Linux, and Wine would confuse it with Lib.
        shutil.rmtree(folder / "lib", ignore_errors=True)

    return cached("windows-python-3.11", make)


def install(python):
    with tempfile.TemporaryDirectory() as folder:
        (wheel,) = WheelBuilder(str(ROOT)).build(directory=folder, versions=["standard"])
        run(
            *(sys.executable, "-m", "uv", "pip", "install", f"infermux[dev] @ {wheel}", "pip"),
            *("--python-platform", "x86_64-pc-windows-msvc", "--python-version", "3.11"),
            *("--target", python / "Lib/site-packages", "--only-binary", ":all:"),
            *("--constraint", ROOT / "constraints.txt", "--reinstall-package", "infermux"),
        )


def on_windows(path):
    return "Z:" + str(path).replace("/", "\\")


def main():
    (folder, environment), python = wine(), windows_python()
    install(python)
    for make in ASSETS:
        make()
    from huggingface_hub import constants

    environment |= {
        "INFERMUX_TEST_CACHE": on_windows(assets.CACHE),
        "HF_HUB_CACHE": on_windows(constants.HF_HUB_CACHE),
        "PYTHONUTF8": "1",
        # It says that it has made one, and makes none.
        "HF_HUB_DISABLE_SYMLINKS": "1",
    }
    # On drive C, so that Linux's /proc and /sys are not there.
    run(
        folder / "wine64",
        python / "python.exe",
        "--version",
        env=environment,
        stdin=subprocess.DEVNULL,
    )
    drive = Path(environment["WINEPREFIX"], "drive_c")
    shutil.copy(random_numbers(), drive / "windows/system32")
    shutil.rmtree(copy := drive / "infermux", ignore_errors=True)
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*venv", ".*_cache", "__pycache__"))
    command = [folder / "wine64", python / "python.exe", "-m", "pytest", "--numprocesses", "2"]
    try:
        with subprocess.Popen(
            [*command, "--dist", "loadscope", *sys.argv[1:]],
            cwd=copy,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as pytest:
            while output := os.read(pytest.stdout.fileno(), 2**16):
                os.write(1, output)
    finally:
        # Only what runs in this prefix.
        with contextlib.suppress(OSError):
            subprocess.run([folder / "wineserver", "--kill"], env=environment, check=False)
    sys.exit(pytest.returncode)


main()

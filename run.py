"""What `make serve` and `make test` do, with no make. It needs only Python 3.11 or later."""

import os
import signal
import subprocess
import sys
from pathlib import Path

VENV = Path(".venv")
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
SLOW_SUITES = "dashboard", "deploy", "engines", "gpu", "heavy"
# What each installs, and what it then runs.
GOALS = {
    "serve": (".", ["infermux", "serve", "--config", "config.toml"]),
    "test": (
        ".[dev]",
        ["pytest", "-n2", "--dist=loadscope", *(f"--ignore=tests/{s}" for s in SLOW_SUITES)],
    ),
}


def install(goal):
    wanted = b"".join(Path(name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    if (done := VENV / f".{goal}-installed").exists() and done.read_bytes() == wanted:
        return
    print(f"Installing infermux into {VENV} ...", flush=True)
    fresh = not PYTHON.exists()
    flags = "--quiet", "--disable-pip-version-check", "--no-compile", "--only-binary=:all:"
    pip = PYTHON, "-m", "pip", "install", *flags, "--constraint=constraints.txt", "--editable"
    if fresh and subprocess.call([sys.executable, "-m", "venv", VENV]):
        sys.exit(1)
    if subprocess.call([*pip, GOALS[goal][0]]):
        sys.exit(f"That failed. To try with another Python, delete {VENV} first.")
    done.write_bytes(wanted)


def main(goal="", *arguments):
    if sys.hexversion < 0x030B0000:
        sys.exit("Python 3.11 or later is needed.")
    if goal not in GOALS:
        sys.exit('Run "run serve" or "run test".')
    os.chdir(Path(__file__).parent)
    install(goal)
    # Ctrl+C is for the gateway, which lets its requests finish.
    for name in ("SIGINT", "SIGBREAK"):
        signal.signal(getattr(signal, name, signal.SIGINT), lambda *_: None)
    env = os.environ | ({"PYTHONUTF8": "1"} if goal == "test" else {})
    sys.exit(subprocess.call([PYTHON, "-m", *GOALS[goal][1], *arguments], env=env))


main(*sys.argv[1:])

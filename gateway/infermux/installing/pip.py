"""Creating a virtual environment with pip, which follows the user's pip settings."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from infermux.core.errors import DownloadFailed
from infermux.core.telemetry import NO_TELEMETRY
from infermux.system.processes import venv_program

_NETWORK_REMEDY = (
    "Check the network, and run this again. For a mirror, set PIP_INDEX_URL; with no network, set"
    " PIP_NO_INDEX=1, and PIP_FIND_LINKS to a folder of wheels."
)


def install(requirements: Sequence[str], sources: Sequence[str], folder: Path) -> None:
    """Install `requirements` from wheels only, and pure-Python `sources` from source. Blocks.

    pip shows its own progress, and checks each file against its index's hash.
    """

    def run(*command: str, remedy: str) -> None:
        # With these set, pip would count the gateway's packages as already installed.
        env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
        done = subprocess.run(command, env=env | NO_TELEMETRY, stdout=sys.stderr, check=False)
        if done.returncode:
            raise DownloadFailed(f"`python -m {command[3]}` failed, as it says above.", remedy)

    run(sys.executable, "-P", "-m", "venv", str(folder), remedy="On Debian, install python3-venv.")
    python = str(venv_program(folder, "python"))
    pip = (python, "-P", "-m", "pip", "install", "--no-input", "--disable-pip-version-check")
    if sources:
        run(*pip, "--no-deps", "--use-pep517", *sources, remedy=_NETWORK_REMEDY)
    run(*pip, "--only-binary", ":all:", *requirements, remedy=_NETWORK_REMEDY)

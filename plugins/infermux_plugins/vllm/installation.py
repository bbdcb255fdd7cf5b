"""Which kind of device a vLLM was built for. Running vLLM to ask would take half a minute."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

_LABELS = {"cpu": "cpu", "rocm": "rocm", "xpu": "intel-gpu"}


def built_for(program: Sequence[str]) -> str | None:
    """Read the kind from the names of the packages beside the program. None for a container."""
    path = Path(program[0]).resolve()
    if path.name != "vllm":
        return None
    folders = path.parent.parent.glob("lib*/python*/*-packages/*.dist-info")
    names = [folder.name for folder in folders if re.match(r"vllm(_cpu)?-|torch-", folder.name)]
    if not names:
        return None
    for name in sorted(names, reverse=True):
        if label := re.search(r"[+_](cpu|rocm|xpu)", name):
            return _LABELS[label[1]]
    return "cpu" if sys.platform == "darwin" else "cuda"


def refusal(kind: str, built: str | None) -> str | None:
    if built in (None, kind):
        return None
    return f"this vLLM is built for {built}. Install its build for {kind}, and name it in `python`."

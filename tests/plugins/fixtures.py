import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import launcher

STANDINS = Path(__file__).parent / "standins"
ENGINE_MODULES = ("litert_lm", "infermux_plugins.litert.backend", "infermux_plugins.litert.loading")


@pytest.fixture
def litert(tmp_path, monkeypatch):
    """The stand-in, in place of any real litert_lm."""
    package = tmp_path / "site/litert_lm"
    package.mkdir(parents=True)
    shutil.copyfile(STANDINS / "litert_lm.py", package / "__init__.py")
    monkeypatch.syspath_prepend(package.parent)
    before = {name: sys.modules.pop(name) for name in ENGINE_MODULES if name in sys.modules}
    yield importlib.import_module("litert_lm")
    for name in ENGINE_MODULES:
        sys.modules.pop(name, None)
    sys.modules.update(before)


class Phone:
    serial = "192.0.2.7:5555"

    def __init__(self, home):
        self.home, self.storage = home, home / "storage"
        self.storage.mkdir(parents=True)
        self._state = {"serial": self.serial, "state": "device", "maker": "QTI", "reply": "Hi."}
        self.set()
        self._launcher("bin/adb", "adb.py")
        self.options = {
            "runner": str(self._launcher("qnn/qnn_llama_runner", "qnn_llama_runner.py"))
        }
        (home / "qnn/libQnnHtp.so").write_bytes(b"library")

    def _launcher(self, name, script):
        path, command = self.home / name, (sys.executable, "-IS", STANDINS / script, self.home)
        launcher(path, *command)
        return path

    def set(self, **changes):
        self._state |= changes
        (self.home / "next").write_text(json.dumps(self._state))
        (self.home / "next").replace(self.home / "state.json")

    def log(self, name):
        file = self.home / f"{name}.jsonl"
        return [*map(json.loads, file.read_text().splitlines())] if file.exists() else []


@pytest.fixture
def phone(tmp_path, monkeypatch):
    """A stand-in adb on PATH, with one phone attached."""
    phone = Phone(tmp_path / "phone")
    monkeypatch.setenv("PATH", f"{phone.home / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return phone

"""These tests use real cards where there are any, and otherwise lavapipe as two."""

import functools

import pytest

from infermux_plugins.devices import infermux_devices
from tests import assets
from tests.assets import vulkan
from tests.support import infermux


@functools.cache
def real_cards():
    found = (device for probe in infermux_devices() for device in probe.probe())
    return [device.id for device in found if device.kind != "cpu" and not device.shared]


@pytest.fixture(scope="session")
def home():
    """With the llama-server that suits this machine."""

    def make(folder):
        done = infermux("engines", "install", "llama-server", env={"INFERMUX_HOME": str(folder)})
        assert done.returncode == 0, done.stderr

    return assets.cached("gpu-home-9222", make)


@pytest.fixture
def cards(home, tmp_path, monkeypatch):
    """`cards(n)` gives the ids of n cards, and sets the environment in which they are seen."""
    (tmp_path / "engines").symlink_to(home / "engines")

    def choose(count, stand_in=vulkan.lavapipe):
        monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))
        if len(real_cards()) >= count:
            return real_cards()[:count]
        for name, value in stand_in().items():
            monkeypatch.setenv(name, value)
        return [f"vulkan:{number}" for number in range(count)]

    return choose

"""These tests use real cards where there are any, and otherwise lavapipe as two."""

import functools

import pytest

from infermux_plugins.devices import infermux_devices
from tests.assets import llama_cpp, vulkan


@functools.cache
def real_cards():
    found = (device for probe in infermux_devices() for device in probe.probe())
    return [device.id for device in found if device.kind != "cpu" and not device.shared]


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """With the release for Vulkan, which the command chooses because it sees lavapipe's cards."""
    folder = llama_cpp.new_home(tmp_path_factory.mktemp("gpu") / "home")
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    said = llama_cpp.install_release(
        llama_cpp.release_archive("vulkan"), folder, **vulkan.lavapipe() | hidden
    )
    assert "It can use cpu" in said and "vulkan:0, vulkan:1" in said
    return folder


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

"""Which builds may replace which, on made-up cards with a made-up engine."""

import pytest

from infermux.core.builds import installation
from infermux.installing.installer import Installer
from infermux.sdk import Build, Device, EngineFailed
from infermux.sdk.unstable import BuildReport, ConfigError

DEVICES = Device(id="cpu"), Device(id="cuda:0")
REPORTS = {
    "cuda": BuildReport(backends=("CUDA", "CPU"), card_kinds=("cuda",), number=2, engines=("e",)),
    "vulkan": BuildReport(backends=("Vulkan", "CPU"), card_kinds=("cuda",), engines=("e",)),
    "blind": BuildReport(backends=("CPU",), engines=("e",)),
    "cpu": BuildReport(backends=("CPU",), engines=("e",)),
    "slow": BuildReport(backends=("CPU",), missing_instructions=("AVX2",), engines=("e",)),
    "older": BuildReport(backends=("CUDA", "CPU"), card_kinds=("cuda",), number=1, engines=("e",)),
}


class Maker:
    shared_by = ("e",)

    def __init__(self, failing):
        self.failing = failing

    def prepare(self, new, say):
        pass

    def examine(self, found, devices):
        if found.build.label in self.failing:
            raise EngineFailed("The card is full.")
        return REPORTS[found.build.label]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))


def install(*labels, failing=(), source="release", **options):
    kinds = {"cpu": (), "slow": ()}
    builds = [
        Build(engine="e", label=x, kinds=kinds.get(x, ("cuda",)), source=source) for x in labels
    ]
    Installer(len, Maker(failing), DEVICES, **options).install(builds)
    return installation("e").build.label


def test_a_build_that_does_not_see_the_card_gives_way_to_one_that_may():
    assert install("blind", "vulkan", "cpu") == "vulkan"


def test_a_full_card_does_not_cost_the_build_that_uses_it():
    install("cuda")
    with pytest.raises(ConfigError, match="cpu sees no cuda card"):
        install("cuda", "vulkan", "cpu", failing=("cuda", "vulkan"))
    assert installation("e").build.label == "cuda"


def test_vulkan_replaces_cuda_only_when_the_user_names_it():
    install("cuda")
    with pytest.raises(ConfigError, match="has no CUDA backend"):
        install("vulkan")
    assert install("vulkan", source="archive") == "vulkan"


def test_an_older_build_replaces_a_later_one_only_when_it_is_asked_for():
    install("cuda")
    assert install("older", may_downgrade=False) == "cuda"
    assert install("older") == "older"


def test_a_slow_build_does_not_come_before_the_users_own():
    own = BuildReport(backends=("CPU",), source="/usr/bin/server")
    with pytest.raises(ConfigError, match="slower than the build at /usr/bin/server"):
        install("slow", unmanaged=[own])
    assert installation("e") is None

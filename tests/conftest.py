import gc
import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("infermux.testing", "tests.in_process", "tests.support")

from tests import assets  # noqa: E402

pytest_plugins = ["tests.plugins.fixtures"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Conversions and compiled models are kept between runs, away from the user's own.
os.environ["INFERMUX_HOME"] = str(assets.CACHE / "home")
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ.pop("INFERMUX_CONFIG", None)

# The folders that `make test` leaves to other targets. All their tests may download.
SLOW_SUITES = {"dashboard", "deploy", "engines", "heavy"}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    marked = item.get_closest_marker("downloads") or item.path.parent.name in SLOW_SUITES
    assets.may_download = bool(marked)


def collect_garbage(*, everything):
    """An unclosed client or socket warns as it is freed, which fails the test that is running."""
    if everything:
        gc.unfreeze()
    gc.collect()
    # What has survived is not walked again until the end of its module.
    gc.freeze()


@pytest.fixture(autouse=True)
def no_leak():
    yield
    collect_garbage(everything=False)


@pytest.fixture(autouse=True, scope="module")
def no_leak_from_shared_fixtures():
    yield
    collect_garbage(everything=True)

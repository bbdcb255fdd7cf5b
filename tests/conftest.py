import gc
import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite(
    "infermux.testing", "tests.gpu.support", "tests.in_process", "tests.support"
)

from infermux.system import OS  # noqa: E402
from tests import assets  # noqa: E402
from tests.windows import left_out  # noqa: E402

pytest_plugins = ["tests.plugins.fixtures", "tests.weights.hub"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Conversions and compiled models are kept between runs, away from the user's own.
os.environ["INFERMUX_HOME"] = str(assets.CACHE / ("windows-home" if OS == "windows" else "home"))
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# No test asks the real GitHub. Nothing listens on this port.
os.environ["INFERMUX_GITHUB_URL"] = "http://127.0.0.1:1"
os.environ.pop("INFERMUX_CONFIG", None)

# The folders that `make test` leaves to other targets. All their tests may download.
SLOW_SUITES = {"dashboard", "deploy", "engines", "gpu", "heavy", "image", "pool", "real"}


def pytest_addoption(parser):
    parser.addoption("--split-cores", action="store_true", help="Give each worker its own cores.")


def pytest_configure(config):
    """llama.cpp's threads spin, so with more of them than cores, every test crawls."""
    worker = getattr(config, "workerinput", None)
    if worker and config.getoption("split_cores") and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), worker["workercount"]
        os.sched_setaffinity(0, cores[int(worker["workerid"][2:]) % count :: count] or cores)


def pytest_ignore_collect(collection_path, config):
    """A module may download as it is imported, to list its cases."""
    if left_out.is_ignored(collection_path, OS):
        return True
    if "not downloads" in config.option.markexpr and collection_path.match("test_*.py"):
        assets.may_download = False
        return "\npytestmark = pytest.mark.downloads" in collection_path.read_text() or None
    return None


def pytest_collection_modifyitems(items):
    for item in items if OS == "windows" else ():
        if reason := left_out.why(item.nodeid):
            item.add_marker(pytest.mark.skip(reason))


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

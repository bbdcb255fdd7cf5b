import pytest

from infermux.fleet import crashes
from infermux.fleet.measurements import VariantKey

KEY = VariantKey("new", "old")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))


def test_a_load_that_is_under_way_is_no_crash(tmp_path):
    with crashes.marked(KEY):
        (marker,) = tmp_path.glob("state/loading/v2/*")
        assert not crashes.left_by_crash(KEY)
    assert not crashes.left_by_crash(KEY)
    marker.touch()
    assert crashes.left_by_crash(KEY) == [marker]


def test_a_crash_is_remembered_where_no_lock_can_be_made(tmp_path):
    (tmp_path / "state/loading").mkdir(parents=True)
    (tmp_path / "state/loading/locks").touch()
    with crashes.marked(KEY):
        assert crashes.left_by_crash(KEY)

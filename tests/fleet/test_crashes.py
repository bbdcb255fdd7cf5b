import pytest

from infermux.fleet import crashes


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))


def test_a_load_that_is_under_way_is_no_crash():
    with crashes.marked("key"):
        assert crashes.marker("key").exists()
        assert not crashes.crashed_before("key")
    assert not crashes.crashed_before("key")
    crashes.marker("key").touch()
    assert crashes.crashed_before("key")


def test_a_crash_is_remembered_where_no_lock_can_be_made(tmp_path):
    (tmp_path / "state/loading").mkdir(parents=True)
    (tmp_path / "state/loading/locks").touch()
    with crashes.marked("key"):
        assert crashes.crashed_before("key")

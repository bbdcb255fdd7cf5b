import pytest

from tests.assets import llama_cpp

llama_cpp.use_home()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where this test's snapshots go."""
    monkeypatch.setattr("infermux.runtime.snapshots.store._folder", lambda: tmp_path / "snapshots")
    return tmp_path / "snapshots"

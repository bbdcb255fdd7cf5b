import itertools

import pytest

from infermux.runtime.batching import batcher, drafting
from infermux.sdk import (
    Weights,
)
from tests.runtime.fake_batcher import Harness


@pytest.fixture
def start(tmp_path, monkeypatch):
    # Every step takes as long, and a draft no time, whatever the machine's speed.
    monkeypatch.setattr(batcher, "perf_counter", itertools.count().__next__)
    monkeypatch.setattr(drafting, "perf_counter", float)
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))
    (path := tmp_path / "m.gguf").write_bytes(b"weights")
    weights = Weights(format="gguf", path=path, files=(path,))
    return lambda **settings: Harness(weights, **settings)

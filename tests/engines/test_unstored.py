"""With `store: false`, a conversation survives a swap, and nothing on disk can be read."""

import contextlib
import sqlite3

import pytest

from infermux.runtime.snapshots import files
from infermux.testing import run_gateway
from tests import assets
from tests.api.support import ok
from tests.assets import llama_cpp

NOTES = " ".join(f"Shelf {n} holds box {n + 100}." for n in range(20))


@pytest.mark.parametrize(
    "keys",
    [
        {"engine": "llamacpp"},
        {"engine": "llamacpp", "isolation": "process"},
        {"engine": "llama-server"},
    ],
    ids=["in process", "isolated", "llama-server"],
)
def test_it_survives_a_swap_and_not_the_gateway(tmp_path, monkeypatch, keys):
    def ask():
        asked = {"input": NOTES, "store": False, "max_output_tokens": 2}
        return ok(gateway.http.post("/v1/responses", json=asked))["usage"]

    model = {"source": str(assets.smol_gguf()), "context": 1024} | keys
    llama_cpp.install_into(tmp_path)
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))
    with run_gateway({"models": {"m": model}, "snapshots": {"memory": 0}}) as gateway:
        first = ask()
        ok(gateway.http.post("/admin/unload", json={"model": "m"}))
        (saved,) = tmp_path.glob("cache/snapshots/**/*.state")
        with pytest.raises(files.Damaged):
            files.read_index(saved)
        assert ask()["input_tokens_details"]["cached_tokens"] >= first["input_tokens"] - 2
    assert not list(tmp_path.glob("cache/snapshots/**/*.state"))
    with contextlib.closing(sqlite3.connect(tmp_path / "state/database/state.sqlite")) as database:
        rows = [line for line in database.iterdump() if line.startswith("INSERT")]
    assert all(row.startswith('INSERT INTO "usage"') for row in rows)

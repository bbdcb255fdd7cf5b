"""`infermux update`, and that nothing else changes a model's weights."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from infermux.sdk import EngineFailed, read_header
from infermux.testing import run_gateway, wait_until
from infermux.weights.library import obtain
from infermux.weights.sources import blobs
from infermux.weights.sources.progress import ProgressTracker
from infermux.weights.sources.source import HubSource
from tests.cli.test_run import gguf_reader
from tests.support import error_of, http_server, infermux, instances, text_of, write_gguf


def publish(hub, edition, title="Fix the chat template"):
    write_gguf(hub.root / "org/ggufs/m[1]-Q4_K_M.gguf", edition=edition)
    hub.commit(title)


@contextlib.contextmanager
def served(**keys):
    def open_noting_edition(variant, placement):
        loaded.append(read_header(variant.weights.path).get("edition"))
        if loaded[-1] == "broken":
            raise EngineFailed("It is upside down.")
        return open_model(variant, placement)

    loaded, plugins = [], gguf_reader()
    open_model, plugins[0].open = plugins[0].open, open_noting_edition
    tables = {
        "models": {"m": {"source": "org/ggufs", **keys}},
        "devices": {"cpu": {"memory": "1.5GiB"}},
    }
    with run_gateway(tables, plugins, installed=False) as gateway:
        text_of(gateway.chat())
        yield gateway, loaded


def test_fetching_another_file_of_its_repository_does_not_change_a_model(hub):
    first = obtain(HubSource("org/ggufs"), ["gguf"], fetch=True)
    publish(hub, "second")
    obtain(HubSource("org/ggufs", "Q8_0"), ["gguf"], fetch=True)
    hub.requests.clear()
    assert obtain(HubSource("org/ggufs"), ["gguf"], fetch=True) == first
    assert not hub.requests


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"pinned": True, "preload": True}], ids=["idle", "pinned"])
def test_update_says_what_changed_and_waits_to_be_asked(hub, keys):
    with served(**keys) as (gateway, loaded):
        command = "update", "--url", gateway.url
        (hub.root / "org/ggufs/README.md").write_text("Better words.")
        hub.commit("Edit the model card")
        assert "up to date" in infermux(*command, input="").stdout

        publish(hub, "second")
        hub.fetched.clear()
        shown = infermux(*command, input="").stdout
        assert "Fix the chat template" in shown
        assert "changed" in next(line for line in shown.split("\n") if "m[1]-Q4_K_M.gguf" in line)
        assert "The download is 4" in shown
        assert (hub.fetched, loaded) == ([], [None])

        assert infermux(*command, "m", input="y\n").returncode == 0
        text_of(gateway.chat())
        assert (loaded, list(instances(gateway))) == ([None, "second", "second"], ["m"])
        assert "up to date" in infermux(*command, input="").stdout


@pytest.mark.slow
def test_weights_that_do_not_load_leave_the_old_ones_in_use(hub):
    with served() as (gateway, loaded):
        publish(hub, "broken")
        done = infermux("update", "--yes", "--url", gateway.url)
        assert (done.returncode, "upside down" in done.stderr) == (1, True)
        text_of(gateway.chat())
        assert loaded[-1] is None
    hub.requests.clear()
    with served() as (_, loaded):
        assert (loaded, hub.requests) == ([None], [])


def test_the_old_weights_serve_during_the_download_which_can_be_cancelled(hub):
    with served() as (gateway, loaded), ThreadPoolExecutor() as pool:
        publish(hub, "second")
        (found,) = gateway.http.post("/admin/updates", json={}).json()["updates"]
        flowing, body = threading.Event(), {"source": "org/ggufs", "commit": found["new_commit"]}
        hub.spoil = lambda data: flowing.wait() and data
        hub.fetched.clear()
        updating = pool.submit(gateway.http.post, "/admin/update", json=body)
        try:
            wait_until(lambda: hub.fetched)
            text_of(gateway.chat())
            again = gateway.http.post("/admin/update", json=body)
            assert "being updated" in error_of(again, 400, "invalid_request")
            gateway.http.post("/admin/cancel", json={"model": "m"})
            error_of(updating.result(), 499, "cancelled")
        finally:
            flowing.set()
        assert loaded == [None]


def test_a_source_that_the_config_fixes_is_left_alone(hub):
    with served(source="org/ggufs@" + hub.commits[0][0]) as (gateway, _):
        publish(hub, "second")
        (found,) = gateway.http.post("/admin/updates", json={}).json()["updates"]
        assert (found["files"], "fixes it" in found["note"]) == ([], True)


def test_cancelling_ends_a_read_that_has_stalled(hub, tmp_path, monkeypatch):
    def stall(request):
        request.answer(200, b"GGUF", {"content-length": 100})
        with contextlib.suppress(OSError):
            request.connection.recv(1, socket.MSG_PEEK)

    monkeypatch.setattr(blobs, "_TIMEOUT_SECONDS", None)
    tracker, read = ProgressTracker(), []
    with http_server(stall) as url, ThreadPoolExecutor() as pool:
        blob = tmp_path / "cache/models--org--m/blobs" / ("0" * 64)
        fetching = pool.submit(blobs.fetch_blob, url, blob, 100, read.append, tracker)
        wait_until(lambda: 4 in read)
        tracker.cancel()
        assert fetching.exception().code == "cancelled"


def test_a_variant_for_another_machine_does_not_stop_an_update(hub):
    with served(variants=[{"name": "here"}, {"devices": ["cuda"], "name": "there"}]) as (
        gateway,
        loaded,
    ):
        publish(hub, "second")
        body = {"source": "org/ggufs", "commit": hub.commits[0][0]}
        gateway.http.post("/admin/update", json=body).raise_for_status()
        assert loaded == [None, "second"]

"""Garbage goes even when too little is allocated to set off the collector."""

import asyncio
import gc
import weakref

import pytest

from infermux.request_path.search import VariantSearch
from infermux.sdk import EngineFailed
from infermux.system import allocator
from infermux.testing import ScriptedEngine, run_gateway, wait_until


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def tick(monkeypatch):
    """Lets the collector look once for each item of `loaded`."""
    monkeypatch.setattr(allocator, "_YOUNG_GC_SECONDS", 0)

    async def looks(busy, loaded):
        now = False
        collecting = asyncio.create_task(allocator.collect_regularly(lambda: busy, lambda: now))
        await asyncio.sleep(0)
        for state in loaded:
            now = state
            await asyncio.sleep(0)
        collecting.cancel()

    return lambda busy, loaded: asyncio.run(looks(busy, loaded))


@pytest.mark.parametrize(
    ("old", "busy", "longest_wait", "freed"),
    [
        (False, True, 600, True),
        (True, False, 600, True),
        (True, True, 600, False),
        (True, True, 0, True),
    ],
)
def test_only_old_garbage_waits_for_a_lull(
    monkeypatch, request, tick, old, busy, longest_wait, freed
):
    monkeypatch.setattr(allocator, "_FULL_GC_SECONDS_IDLE", 0)
    monkeypatch.setattr(allocator, "_FULL_GC_SECONDS_BUSY", longest_wait)
    request.addfinalizer(gc.enable)
    gc.disable()

    watched = weakref.ref(cycle := Cycle())
    if old:
        gc.collect()
    del cycle
    tick(busy=busy, loaded=[True])
    assert (watched() is None) == freed


@pytest.mark.parametrize(("busy", "count"), [(False, 1), (True, 0)])
def test_the_heap_is_returned_once_after_the_last_model(monkeypatch, tick, busy, count):
    released = []
    monkeypatch.setattr(allocator, "release_memory", lambda: released.append(True))
    tick(busy=busy, loaded=[False, True, True, False, False])
    assert len(released) == count


@pytest.mark.parametrize(("names", "status"), [(["failing"], 502), (["failing", "scripted"], 200)])
def test_a_request_that_met_a_failure_does_not_wait_for_the_collector(request, names, status):
    failing = ScriptedEngine(lambda _: [EngineFailed("No luck.")], name="failing")
    config = {"models": {"m": {"variants": [{"engine": name} for name in names]}}}
    request.addfinalizer(gc.enable)
    with run_gateway(config, [failing, ScriptedEngine()]) as gateway:
        gc.collect()
        gc.disable()
        before = {id(thing) for thing in gc.get_objects() if type(thing) is VariantSearch}
        assert gateway.chat().status_code == status
        wait_until(
            lambda: all(id(t) in before for t in gc.get_objects() if type(t) is VariantSearch)
        )

"""Telling a slow process from a hung one, on a clock that the test winds."""

import asyncio
import itertools
import types

import pytest

from infermux.runtime.process import supervisor
from tests.runtime.test_supervisor import facts, serve, toy
from tests.support import error_of


def ticks_until_ended(monkeypatch, *, cpu_share=0.0, log=lambda tick: b""):
    """Each tick is a second, and the process is allowed ten. It is given up on at 200."""
    clock = itertools.count()

    async def watch():
        process = supervisor.Process.__new__(supervisor.Process)
        process.ended, process.log, process._redacted = asyncio.Future(), [], []
        process._open_requests, process._silent_seconds, process._last_progress = 1, 0, b""
        now = 0

        async def wait(_, **limits):
            nonlocal now
            process._log_line(log(now := next(clock) + 1))
            if now == 200:
                process.ended.set_result("the test is over")

        monkeypatch.setattr(supervisor, "asyncio", types.SimpleNamespace(wait=wait))
        monkeypatch.setattr(supervisor, "time", types.SimpleNamespace(monotonic=lambda: now))
        process._cpu_seconds, process.stop = lambda: now * cpu_share, lambda at_once: None
        await process.died(10)
        return now

    return asyncio.run(watch())


@pytest.mark.parametrize(
    ("signs", "ticks"),
    [
        ({}, 11),
        ({"cpu_share": 0.01, "log": lambda tick: b"GET /health %d" % tick}, 11),
        ({"log": lambda tick: b"progress = 0.5"}, 11),
        ({"cpu_share": 1}, 74),
        ({"log": lambda tick: b"prompt processing progress, progress = 0.%d" % tick}, 200),
    ],
)
def test_a_hang_is_judged_by_progress(monkeypatch, signs, ticks):
    assert ticks_until_ended(monkeypatch, **signs) == ticks


def test_a_server_that_spins_is_ended_at_last():
    with serve(toy(hang_timeout="200ms")) as gateway:
        assert "no output" in error_of(gateway.chat("compute"), 502, "engine_failed")


def test_a_reply_in_one_chunk_is_progress(monkeypatch):
    calls = []
    monkeypatch.setattr(supervisor.Process, "progressed", lambda process: calls.append(process))
    with serve(toy()) as gateway:
        assert facts(gateway, "at once")["pid"]
    assert calls

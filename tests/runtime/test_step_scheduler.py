"""Which jobs run in each step of a batch."""

from types import SimpleNamespace

import pytest

from infermux.runtime.batching.step_scheduler import StepScheduler


def served(steps, **jobs):
    """Return the names of each step's jobs. A job is given as its rank and its adapter."""
    scheduler = StepScheduler()
    running = [
        SimpleNamespace(name=name, rank=rank, skipped_steps=0, job=SimpleNamespace(adapter=adapter))
        for name, (rank, adapter) in jobs.items()
    ]
    return ["".join(entry.name for entry in scheduler.schedule(running)) for _ in range(steps)]


def test_equals_share_every_step():
    assert served(40, a=(1, None), b=(1, None)) == ["ab"] * 40


def test_a_lower_priority_joins_one_step_in_seventeen():
    assert served(34, a=(1, None), b=(0, None)) == (["a"] * 16 + ["ab"]) * 2


def test_adapters_take_turns_and_never_share_a_step():
    assert served(33, a=(1, None), b=(1, "x"), c=(1, None)) == ["ac"] * 16 + ["b"] * 16 + ["ac"]


@pytest.mark.parametrize(("tokens_per_second", "tokens"), [(20, 64), (400, 384), (5000, 512)])
def test_prefill_beside_a_reply_gets_a_second_in_whole_tiles(tokens_per_second, tokens):
    decoding, prefilling = (
        SimpleNamespace(num_pending=count, job=SimpleNamespace(priority="normal"))
        for count in (1, 3000)
    )
    scheduler = StepScheduler()
    scheduler.record_step(100, 100 / tokens_per_second)
    assert scheduler.token_budget([decoding, prefilling], 512) == tokens
    assert scheduler.token_budget([prefilling], 512) == 512

"""Which replies each step of a batch serves."""

from types import SimpleNamespace

from infermux.runtime.batching.turns import Turns


def served(steps, **replies):
    """Each reply is its rank and its adapter."""
    turns = Turns()
    slots = [
        SimpleNamespace(
            name=name,
            task=SimpleNamespace(rank=rank, waited=0, job=SimpleNamespace(adapter=adapter)),
        )
        for name, (rank, adapter) in replies.items()
    ]
    return ["".join(slot.name for slot in turns.next(slots)) for _ in range(steps)]


def test_equals_share_every_step():
    assert served(40, a=(1, None), b=(1, None)) == ["ab"] * 40


def test_a_lower_priority_joins_one_step_in_seventeen():
    assert served(34, a=(1, None), b=(0, None)) == (["a"] * 16 + ["ab"]) * 2


def test_adapters_take_turns_and_never_share_a_step():
    assert served(33, a=(1, None), b=(1, "x"), c=(1, None)) == ["ac"] * 16 + ["b"] * 16 + ["ac"]

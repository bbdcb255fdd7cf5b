"""A short soak, and that its checks can fail."""

import random

import pytest

from benchmarks.soak import audit
from benchmarks.soak.engine import tokens
from benchmarks.soak.run import soak
from benchmarks.soak.scenarios import Scripted


def test_a_short_run_survives_every_fault(tmp_path):
    result = soak(Scripted, tmp_path, rounds=1, requests=1000)
    assert result.tally.problems == []
    assert result.tally.requests >= 1000
    assert all(result.events[name] for name in ("evictions", "deaths", "cancelled", "reloads"))


def test_a_token_from_another_request_is_noticed(tmp_path):
    question = Scripted(tmp_path).question(random.Random(0), 0, "chat", long=True)
    tag, count, *_ = question.prompt.split()
    right = tokens(question.model, tag, int(count))
    assert question.accepts("".join(right), True)
    assert question.accepts("".join(right[:-1]), False)
    assert not question.accepts("".join(right[:-1]), True)
    assert not question.accepts(right[0] + tokens(question.model, "other", 2)[1], False)


@pytest.mark.parametrize(
    ("memory", "descriptors", "grew"),
    [
        ([100, 104, 103, 105], [20, 20, 20, 20], []),
        ([100, 102, 104, 106], [20, 20, 20, 20], ["memory"]),
        ([100, 100, 100, 100], [20, 21, 21, 21], ["descriptors"]),
    ],
)
def test_growth_is_noticed(memory, descriptors, grew):
    rests = [audit.Rest(*pair, threads=1) for pair in zip(memory, descriptors, strict=True)]
    assert [problem.split()[0] for problem in audit.growth(rests)] == grew

"""When drafts are made, and how long they are, with made-up replies and costs."""

import random

import pytest

from infermux.runtime.batching.drafting import MAX_DRAFT_TOKENS, DraftCost, Drafter, PromptLookup
from infermux.sdk import common_prefix

PASSAGE = random.Random(0).choices(range(1000), k=400)


def cost_of(share):
    cost = DraftCost()
    for _ in range(40):
        cost.record(share)
    return cost


def speed(prompt, reply, share, *, model=None, replays=False):
    """Tokens for the time of one plain step, if a draft token costs `share` of one."""
    drafter = Drafter(model, cost_of(share), cost_of(share), replays=replays)
    tokens, whole, spent = list(prompt), prompt + reply, 0
    while len(tokens) < len(whole):
        draft = drafter.draft(0, tokens, MAX_DRAFT_TOKENS)
        accepted = common_prefix(draft, whole[len(tokens) :])
        spent += 1 + share * (len(draft) + (accepted + 1) * (replays and accepted < len(draft)))
        tokens = whole[: len(tokens) + accepted + 1]
    return len(reply) / spent


@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize("share", [0.03, 0.25, 0.6])
def test_drafts_pay_on_a_copy_and_cost_next_to_nothing_where_they_fail(share, replays):
    assert speed(PASSAGE, PASSAGE, share, replays=replays) > 0.7 / (share + 1 / MAX_DRAFT_TOKENS)
    # Matches of three are common among so few words, and mean nothing.
    babble = random.Random(1).choices(range(8), k=800)
    assert speed(babble[:400], babble[400:], share, replays=replays) > 0.98


def test_a_draft_model_that_is_wrong_is_tried_only_now_and_then():
    class Wrong:
        calls = 0

        def propose(self, sequence, tokens, most):
            self.calls += 1
            return [-5] * most

    assert speed([1], PASSAGE, 0.25, model=(model := Wrong())) > 0.97
    assert 10 < model.calls < 25


def test_the_longest_match_wins_over_a_later_and_shorter_one():
    start = list(range(12))
    matched, found = PromptLookup().find([*start, 50, 51, 9, 10, 11, 60, *start])
    assert (matched, found[:2]) == (12, [50, 51])
    assert PromptLookup().find([1, 2, 3, -7, 1, 2, 3]) == (3, [])
    assert PromptLookup().find([1, 2, 3]) == (0, [])

"""When drafts are made, and how long they are, with made-up replies and costs."""

import random

import pytest

from infermux.prompting.prompt import Prompter
from infermux.registry import Plugins
from infermux.runtime.batching.drafting import BatchDrafter, DraftCost, Drafter, Guess
from infermux.runtime.batching.lookup import (
    MAX_DRAFT_TOKENS,
    MAX_REMEMBERED_TOKENS,
    EarlierReplies,
    Match,
    PromptLookup,
)
from infermux.sdk import Request, Tool, common_prefix
from tests.prompting.support import READ, ByteTokenizer

PASSAGE = random.Random(0).choices(range(1000), k=400)


def guess_of(acceptance):
    return Guess(range(20), [acceptance**count for count in range(1, 21)])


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
    assert (matched, found[:2]) == (12, (50, 51))
    assert PromptLookup().find([1, 2, 3]) == Match()


def test_a_draft_stops_before_media():
    assert PromptLookup().find([1, 2, 3, 4, -7, 1, 2, 3]) == Match(3, (4,))
    assert PromptLookup().find([1, 2, 3, -7, 1, 2, 3]) == Match()


def test_an_earlier_reply_is_found_only_under_its_salt_and_to_its_end():
    replies = EarlierReplies()
    replies.add("a", [1, 2, 3, 4, 5])
    replies.add("a", [6, 7, 8])
    assert replies.find("a", [9, 1, 2, 3]) == Match(3, (4, 5))
    assert replies.find("b", [9, 1, 2, 3]) == replies.find("", [9, 1, 2, 3]) == Match()


def test_the_least_recently_used_salt_loses_its_replies_first():
    replies = EarlierReplies()
    for salt in ("old", "new", "old"):
        replies.add(salt, [1, 2, 3, 4])
    replies.add("large", [9] * (MAX_REMEMBERED_TOKENS - 11))
    assert [replies.find(salt, [1, 2, 3]).continuation for salt in ("new", "old")] == [(), (4,)]
    for salt in range(1000):
        replies.add(str(salt), PASSAGE)
    assert sum(map(len, replies._by_salt.values())) == MAX_REMEMBERED_TOKENS


def test_a_batch_gives_its_draft_tokens_to_the_likeliest_guesses():
    sure, likely, wild = (guess_of(acceptance) for acceptance in (0.98, 0.8, 0.1))
    lengths = BatchDrafter(4).draft_lengths([likely, sure, wild, Guess()], 500)
    assert lengths[1] > lengths[0] > 0 == lengths[2] == lengths[3]
    assert BatchDrafter(2).draft_lengths([likely, sure], 5) == [0, 5]


def test_a_batch_stops_drafting_where_a_token_is_measured_to_cost_its_share_of_a_step():
    drafter, guesses = BatchDrafter(2), [guess_of(0.9)] * 2
    assert all(drafter.draft_lengths(guesses, 500))
    drafter.record_step(0, 1.0)
    for _ in range(20):
        drafter.record_step(10, 7.0)
    assert drafter.draft_lengths(guesses, 500) == [0, 0]


def test_a_first_call_is_drafted_from_its_tools_markup():
    request = Request(tools=(READ, Tool("odd", parameters={"properties": 3})))
    runs = Prompter(ByteTokenizer(), "{{ messages[0].content }}", "hermes").call_markup(request)
    drafter = Drafter(None, cost_of(0.1), DraftCost(), replays=False, call_markup=runs)
    draft = bytes(drafter.draft(0, list(b'<tool_call>\n{"name": "re'), 12))
    assert draft.startswith(b'ad", "arg')


@pytest.mark.parametrize("syntax", Plugins().tool_syntaxes)
def test_every_syntax_gives_its_call_markup(syntax):
    prompter = Prompter(ByteTokenizer(), "{{ messages[0].content }}", syntax.name)
    assert b"path" in b"".join(map(bytes, prompter.call_markup(Request(tools=(READ,)))))

"""The batcher: sharing steps, drafts, prefix caching and preemption."""

import itertools
import weakref

import numpy as np
import pytest

from infermux.core.prefixes import UNSTORED_SALT
from infermux.runtime.batching import step_scheduler
from infermux.sdk import (
    EngineFailed,
)
from tests.runtime.fake_batcher import (
    ASK_END,
    END,
    FIRST_WORD,
    IMAGE,
    IMAGE_TOKEN,
    POISON,
    SIZE,
    FakeDecoder,
    FlawedProposer,
    continuation,
    prompt_of,
)


def test_jobs_share_steps_and_the_rest_wait_for_a_slot(start):
    harness = start(slots=3, batch_size=16)
    replies = [harness.submit(prompt_of(n, 10 * n), 5 + n) for n in range(1, 7)]
    harness.run()
    assert all(reply.is_right() for reply in replies)
    assert max(map(len, harness.decoder.passes)) == 3


def test_an_end_token_ends_the_reply(start):
    harness = start()
    reply = harness.submit([*prompt_of(1), ASK_END])
    harness.run()
    assert (reply.tokens, reply.endings) == ([END], ["stop"])


def test_nan_logits_at_temperature_0_fail_that_job_only(start):
    harness = start()
    poisoned = harness.submit([POISON, *prompt_of(1)])
    beside, after = harness.submit(prompt_of(2)), harness.submit(prompt_of(3))
    harness.run()
    (error,) = poisoned.endings
    assert isinstance(error, EngineFailed) and "not a number" in str(error)
    assert not poisoned.tokens
    assert beside.is_right() and after.is_right()


def test_a_long_prefill_does_not_hold_up_decoding(start):
    harness = start(batch_size=512)
    decoding = harness.submit(prompt_of(1), 8)
    long = harness.submit(prompt_of(2, 500), after_pass=1)
    harness.run()
    assert decoding.is_right() and long.is_right()
    assert decoding.passes == list(range(1, 9))
    assert long.passes[0] > 8


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("max_tokens", [1, 2, 7, 60])
def test_drafts_change_no_token(start, recurrent, max_tokens):
    harness = start(draft=FlawedProposer(), recurrent=recurrent)
    reply = harness.ask(prompt_of(1), max_tokens)
    if max_tokens == 60:
        assert 0 < reply.job.accepted < reply.job.drafted
        assert len(harness.decoder.passes) < 50
    harness.ask([*reply.job.tokens, *reply.tokens, 5])


@pytest.mark.parametrize(("batch_size", "max_tokens"), [(2, 30), (64, 2), (64, 3)])
def test_a_draft_fits_the_batch_and_the_token_limit(start, batch_size, max_tokens):
    harness = start(draft=FlawedProposer(), batch_size=batch_size)
    harness.ask(prompt_of(1), max_tokens)
    ends = [span.position + len(span.tokens) for (span,) in harness.decoder.passes]
    assert max(ends) == len(prompt_of(1)) + max_tokens - 1


def remember_flawed_replies(harness, prompts, count):
    """As if the model had written these replies before, but for every fifteenth token."""
    for prompt in prompts:
        right = enumerate(continuation(prompt, count), 1)
        harness.batcher._earlier_replies.add("", [t if at % 15 else FIRST_WORD for at, t in right])


@pytest.mark.parametrize(("batch_size", "capacity"), [(64, 4096), (5, 4096), (64, 200)])
def test_several_jobs_verify_drafts_in_one_pass(start, batch_size, capacity):
    harness = start(draft=FlawedProposer(), slots=3, batch_size=batch_size, capacity=capacity)
    prompts = [prompt_of(n) for n in (1, 2, 3)]
    remember_flawed_replies(harness, prompts, 80)
    replies = [harness.submit(prompt, 70) for prompt in prompts]
    harness.run()
    assert all(reply.is_right() and 0 < reply.job.accepted < reply.job.drafted for reply in replies)
    assert any(sum(span.logits > 1 for span in spans) > 1 for spans in harness.decoder.passes)
    assert max(s.position + len(s.tokens) for spans in harness.decoder.passes for s in spans) == 89


def test_a_job_drafts_beside_a_prefill(start):
    harness = start(draft=FlawedProposer())
    remember_flawed_replies(harness, [prompt_of(1)], 80)
    replies = harness.submit(prompt_of(1), 70), harness.submit(prompt_of(2, 500), after_pass=1)
    harness.run()
    assert all(reply.is_right() for reply in replies)
    logits = [[span.logits for span in spans] for spans in harness.decoder.passes]
    assert any(max(counts) > 1 and min(counts) == 0 for counts in logits)


def test_recurrent_jobs_that_share_steps_draft_nothing(start):
    harness = start(draft=FlawedProposer(), recurrent=True)
    remember_flawed_replies(harness, [prompt_of(1), prompt_of(2)], 20)
    replies = [harness.submit(prompt_of(n)) for n in (1, 2)]
    harness.run()
    assert all(reply.is_right() and not reply.job.drafted for reply in replies)


def test_drafts_come_from_earlier_replies_of_the_same_tenant_only(start):
    harness = start(speculate=True)
    replies = [harness.ask(prompt_of(1), 40, cache_salt=salt) for salt in ("a", "b", "", "a")]
    assert [reply.job.drafted for reply in replies[:3]] == [0, 0, 0]
    assert replies[3].job.accepted > 25
    assert harness.ask(prompt_of(1), 40, cache_salt="a", seed=1).job.drafted == 0


class MarkovDecoder(FakeDecoder):
    """Three words, each usually followed by the next, so that drafts are often right."""

    CHANCES = np.array([[0.05, 0.85, 0.1], [0.1, 0.1, 0.8], [0.9, 0.05, 0.05]])

    def _append(self, sequence, token):
        self.cells[sequence].append(token)
        logits = np.full(SIZE, -np.inf, np.float32)
        logits[FIRST_WORD : FIRST_WORD + 3] = np.log(self.CHANCES[token - FIRST_WORD])
        return logits


@pytest.mark.parametrize("slots", [1, 4])
def test_sampling_with_drafts_has_the_models_own_distribution(start, slots):
    def sampled(speculate):
        harness = start(kind=MarkovDecoder, slots=slots, speculate=speculate)
        replies = [harness.submit([FIRST_WORD], 150, temperature=1, seed=n) for n in range(12)]
        harness.run()
        return replies

    drafted, plain = sampled(True), sampled(False)
    accepted, proposed = (sum(getattr(r.job, n) for r in drafted) for n in ("accepted", "drafted"))
    assert 300 < accepted < proposed - 100
    assert [reply.tokens for reply in drafted] == [reply.tokens for reply in plain]
    counts = np.zeros((3, 3))
    for reply in drafted:
        for before, after in itertools.pairwise(reply.tokens):
            counts[before - FIRST_WORD, after - FIRST_WORD] += 1
    expected = counts.sum(axis=1, keepdims=True) * MarkovDecoder.CHANCES
    # Chi-squared with 6 degrees of freedom passes 22.5 once in a thousand seeds.
    assert ((counts - expected) ** 2 / expected).sum() < 22.5


def test_the_next_turn_prefills_only_what_is_new(start):
    harness = start()
    first = harness.ask(prompt_of(1, 100))
    before = harness.decoder.num_computed_tokens
    assert harness.ask([*first.job.tokens, *first.tokens, 5, 6], 1).job.cached == 109
    assert harness.decoder.num_computed_tokens - before == 3


@pytest.mark.parametrize("slots", [1, 2])
def test_a_prompt_that_diverges_reuses_only_the_common_prefix(start, slots):
    harness, common = start(slots=slots), prompt_of(1, 50)
    harness.ask(common + prompt_of(2))
    assert harness.ask(common + prompt_of(3)).job.cached == 50
    assert harness.ask(common + prompt_of(2)).job.cached == (69 if slots == 2 else 50)


def test_a_prefix_that_two_jobs_bring_at_once_is_prefilled_once(start):
    harness, common = start(), prompt_of(1, 192)
    replies = [harness.submit(common + prompt_of(n)) for n in (2, 3)]
    harness.run()
    assert all(reply.is_right() for reply in replies)
    assert [reply.job.cached for reply in replies] == [0, 192]


@pytest.mark.parametrize("with_image", [False, True])
def test_a_cache_is_reused_only_under_its_own_salt(start, with_image):
    harness = start(slots=3)
    prompt, media = [IMAGE_TOKEN] * 4 * with_image + prompt_of(1), [IMAGE] * with_image
    replies = [harness.ask(prompt, cache_salt=salt, media=media) for salt in ("a", "b", "", "a")]
    assert [reply.job.cached for reply in replies] == [0, 0, 0, len(prompt) - 1]


@pytest.mark.parametrize("with_image", [False, True])
@pytest.mark.parametrize(("salt", "num_files"), [("a", 1), (UNSTORED_SALT, 0)])
def test_an_unstored_job_leaves_no_plain_snapshot(start, tmp_path, with_image, salt, num_files):
    prompt = [IMAGE_TOKEN] * 4 * with_image + prompt_of(1, 200)
    start(budget=(0, 2**20)).ask(prompt, cache_salt=salt, media=[IMAGE] * with_image)
    assert len(list(tmp_path.rglob("*.state"))) == num_files


@pytest.mark.parametrize(("budget", "source"), [((2**20, 0), "memory"), ((0, 2**20), "disk")])
def test_an_evicted_conversation_is_restored(start, budget, source):
    harness = start(slots=1, budget=budget)
    harness.ask(prompt_of(1, 200))
    harness.ask(prompt_of(2, 200))
    job = harness.ask(prompt_of(1, 150) + prompt_of(3)).job
    assert (job.restored, job.cached) == (source, 150)


def test_side_requests_leave_a_conversation_in_its_slot(start):
    harness = start(slots=2)
    harness.ask(prompt_of(1, 100))
    for number in range(2, 6):
        harness.ask(prompt_of(number, 20), is_side_request=True)
    assert harness.ask(prompt_of(1, 100) + prompt_of(6)).job.cached == 100


def test_a_recurrent_state_is_rewound_to_a_checkpoint(start):
    harness, system = start(slots=1, recurrent=True), prompt_of(1, 150)
    harness.ask(system + prompt_of(2, 100), branch_points=lambda: [150])
    assert harness.ask(system + prompt_of(2, 10) + prompt_of(3)).job.cached == 150
    assert harness.ask(system[:100] + prompt_of(3)).job.cached == 0


def test_a_cancelled_job_frees_its_slot_or_never_starts(start):
    harness = start(slots=1)
    running, waiting, last = (harness.submit(prompt_of(n), 50) for n in (1, 2, 3))

    def cancel():
        running.job.cancelled = waiting.job.cancelled = True

    harness.decoder.after_pass[3] = cancel
    harness.run()
    assert (len(running.tokens), waiting.tokens) == (3, [])
    assert last.is_right() and last.passes[0] == 4


def test_an_idle_batcher_holds_no_job(start):
    harness = start()
    harness.submit(prompt_of(1))
    queue = harness.batcher._queue
    entry = weakref.ref(queue.waiting[0])

    def wait(**_):
        assert queue.waiting or entry() is None
        return bool(queue.waiting)

    queue.wait = wait
    harness.run()


def test_a_job_that_is_preempted_for_room_goes_on_where_it_stopped(start):
    harness = start(capacity=100)
    older, newer = (harness.submit(prompt_of(n), 60) for n in (1, 2))
    harness.run()
    assert older.is_right() and newer.is_right()
    assert newer.passes[0] < older.passes[-1] == 60 < newer.passes[-1]


def test_a_lone_job_that_overflows_fails_and_the_next_runs(start):
    harness = start(slots=1, capacity=40)
    large, small = harness.submit(prompt_of(1), 60), harness.submit(prompt_of(2))
    harness.run()
    (error,) = large.endings
    assert "KV cache is full" in str(error)
    assert small.is_right()


def test_a_high_priority_takes_the_slot_of_a_low_one(start):
    harness = start(slots=1)
    low = harness.submit(prompt_of(1), 30, priority="low")
    high = harness.submit(prompt_of(2), priority="high", after_pass=5)
    harness.run()
    assert low.is_right() and high.is_right()
    assert high.passes == list(range(6, 16))


def test_a_low_priority_in_a_slot_is_slowed_but_not_starved(start):
    harness = start()
    high = harness.submit(prompt_of(1), 100, priority="high")
    low = harness.submit(prompt_of(2), 3, priority="low")
    harness.run()
    assert low.is_right() and high.is_right()
    assert low.passes == [17, 34, 51]


def test_a_low_priority_in_the_queue_is_not_starved(start, monkeypatch):
    monkeypatch.setattr(step_scheduler, "_MAX_QUEUED_STEPS", 25)
    harness = start(slots=1)
    low = harness.submit(prompt_of(1), priority="low")
    # Each of these arrives just before the one ahead of it ends.
    highs = [harness.submit(prompt_of(2), priority="high", after_pass=n) for n in (0, 9, 19, 29)]
    harness.run()
    assert all(reply.is_right() for reply in (low, *highs))
    assert low.passes == list(range(31, 41))

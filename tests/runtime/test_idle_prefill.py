"""Prefilling the next prompt while idle: what is predicted, and how the batcher works on it."""

import pytest

from infermux.core.events import ReasoningDelta, TextDelta, ToolCall
from infermux.core.request import Message, Reasoning, Request, Text, ToolResult, ToolUse
from infermux.prompting.prompt import Prompter
from infermux.runtime.tokens.next_turn import predict_next_prompt
from tests.prompting.support import GEMMA, GPT_OSS, QWEN3, READ, ByteTokenizer, templates
from tests.runtime.fake_batcher import prompt_of

PROMPT, REWRITTEN = prompt_of(1, 200), prompt_of(2, 40)


def first_turn(harness, **fields):
    """The next prompt is predicted to have `REWRITTEN` in place of the reply."""
    job = harness.ask(PROMPT, branch_points=lambda: [190], **fields).job
    harness.batcher.expect(job, lambda: PROMPT + REWRITTEN)


@pytest.fixture
def harness(start):
    return start()


@pytest.mark.parametrize("salt", ["", "tenant"])
@pytest.mark.parametrize(("recurrent", "ahead"), [(False, 40), (True, 50)])
def test_the_next_turn_finds_the_rewritten_reply_cached(start, recurrent, ahead, salt):
    harness = start(recurrent=recurrent)
    first_turn(harness, cache_salt=salt)
    harness.run()
    job = harness.ask(PROMPT + REWRITTEN + prompt_of(3), cache_salt=salt).job
    assert (job.cached, job.prefilled_ahead) == (240, ahead)
    assert harness.ask(PROMPT + REWRITTEN + prompt_of(3), cache_salt="other").job.cached == 0


@pytest.mark.parametrize(("recurrent", "cached"), [(False, 200), (True, 190)])
def test_a_wrong_prediction_keeps_the_prompt(start, recurrent, cached):
    harness = start(recurrent=recurrent)
    first_turn(harness)
    harness.run()
    assert harness.ask(PROMPT + prompt_of(3)).job.cached == cached


def test_a_job_waits_for_one_short_step_and_the_work_then_goes_on(harness):
    first_turn(harness)
    before = len(harness.decoder.passes)
    other = harness.submit(prompt_of(3), after_pass=before + 1)
    harness.run()
    assert other.is_right() and other.passes[0] == before + 2
    assert len(harness.decoder.passes[before][0].tokens) == 8
    assert harness.ask([*PROMPT, *REWRITTEN, 5]).job.cached == 240


def test_a_prompt_that_comes_early_takes_over_what_was_done(harness):
    first_turn(harness)
    early = harness.submit([*PROMPT, *REWRITTEN, 5], after_pass=len(harness.decoder.passes) + 2)
    harness.run()
    assert early.is_right() and early.job.cached == 216
    assert harness.decoder.cells[0] == early.job.tokens + early.tokens[:-1]


def test_nothing_is_evicted_for_it(start):
    harness = start(capacity=330)
    other = harness.ask(prompt_of(3, 100)).job
    first_turn(harness)
    harness.run()
    assert harness.ask([*other.tokens, 5], 1).job.cached == 100
    assert harness.ask([*PROMPT, *REWRITTEN, 5], 1).job.cached == 216


def test_it_waits_while_another_model_has_the_device(harness):
    first_turn(harness)
    harness.batcher.use_idle_time(False)
    before = harness.decoder.num_computed_tokens
    harness.run()
    assert harness.decoder.num_computed_tokens == before
    harness.batcher.use_idle_time(True)
    harness.run()
    assert harness.decoder.num_computed_tokens == before + 40


def test_a_recurrent_state_that_the_next_prompt_continues_is_left_alone(start):
    harness = start(recurrent=True)
    reply = harness.ask(PROMPT)
    harness.batcher.expect(reply.job, lambda: [*PROMPT, *reply.tokens, 5, 6])
    harness.run()
    assert harness.ask([*PROMPT, *reply.tokens, 7]).job.cached == 209


def test_a_second_try_still_finds_a_prompt_that_was_rewritten(start):
    harness = start(budget=(2**20, 0))
    harness.batcher.expect(harness.ask(PROMPT).job, lambda: PROMPT[:20] + REWRITTEN)
    harness.run()
    assert harness.ask(PROMPT).job.cached == 199


def test_a_prediction_that_fails_costs_nothing(harness):
    harness.batcher.expect(harness.ask(PROMPT).job, lambda: 1 / 0)
    harness.run()
    assert harness.ask(PROMPT).job.cached == 199


QUESTION = Message("user", (Text("What is in \ue000 a.txt?"),))
THOUGHT, CALL = Reasoning("I should look."), ToolUse("c2", "read", '{"path": "a.txt"}')
EARLIER_CALL = ToolUse("c1", "read", '{"path": "b.txt"}')
EARLIER_RESULT = Message("tool", (ToolResult("c1", (Text("See a.txt."),)),))


def predicted_and_real(template, history, reply, sent_back, following):
    prompter = Prompter(ByteTokenizer(), templates()[template])
    request = Request(messages=(QUESTION, *history), tools=(READ,), thinking=True)
    messages = (*request.messages, Message("assistant", sent_back), following)
    real = prompter.prepare(Request(messages=messages, tools=(READ,), thinking=True)).tokens
    predicted = predict_next_prompt(prompter, request, [ReasoningDelta(THOUGHT.text), *reply])
    assert real[: len(predicted)] == predicted
    return bytes(predicted).decode()


@pytest.mark.downloads
@pytest.mark.parametrize("template", [QWEN3, GEMMA, GPT_OSS])
@pytest.mark.parametrize("kept", [(), (THOUGHT,)])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_prediction_is_the_start_of_the_real_next_prompt(template, kept, is_first):
    """In its first turn, a client has not yet shown whether it sends thoughts back."""
    history = () if is_first else (Message("assistant", (*kept, EARLIER_CALL)), EARLIER_RESULT)
    call = ToolCall(CALL.id, CALL.name, CALL.arguments)
    result = Message("tool", (ToolResult(CALL.id, (Text("Nothing."),)),))
    text = predicted_and_real(template, history, [call], (*kept, CALL), result)
    assert is_first or text.count("a.txt") == 3

    thanks, answer = Message("user", (Text("Thanks."),)), Text("It is empty.")
    text = predicted_and_real(template, history, [TextDelta(answer.text)], (*kept, answer), thanks)
    assert answer.text in text

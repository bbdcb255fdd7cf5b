"""A recurrent state or a sliding window is rewound to where conversations branch."""

import itertools

import pytest

from tests import assets
from tests.assets.hybrids import tiny_hybrid
from tests.engines.comparing import CODE, cold, run, serve, unload
from tests.engines.test_llamacpp import mamba

pytestmark = pytest.mark.usefixtures("folder")
MODELS = pytest.mark.parametrize("model", [tiny_hybrid, assets.tiny_gemma_gguf, mamba])
SYSTEM = {"role": "system", "content": f"You review this code.\n{CODE}"}
# A random model then writes whole characters. Logprobs are the model's own, whatever the bias.
SHORT = {"max_tokens": 4, "logit_bias": {"1000": 100}}


def user(text):
    return {"role": "user", "content": text}


def conversation(turns, first="Begin."):
    """Each turn's messages. No reply is resent as the model wrote it."""
    talks = [[SYSTEM, user(first)]]
    for turn in range(1, turns):
        more = [
            {"role": "assistant", "content": "Go on."},
            user(f"Turn {turn}. " + "So it is. " * 30),
        ]
        talks.append(talks[-1] + more)
    return talks


def prefilled_again(replies):
    return [max(a.prompt - b.cached, 0) for a, b in itertools.pairwise(replies)]


@MODELS
def test_no_turn_is_prefilled_twice_and_a_second_conversation_shares_the_system_prompt(model):
    talks = conversation(5)
    others = [
        [SYSTEM, user("Another matter.")],
        talks[-1],
        [*talks[-1][:-1], user("Or rather no.")],
    ]
    with serve(model(), {"enabled": False}) as gateway:
        turns = [run(gateway, talk, **SHORT) for talk in talks]
        second, again, edited = (run(gateway, talk, **SHORT) for talk in others)
    assert max(prefilled_again([*turns, again])) <= 32
    assert second.prompt - second.cached <= 32
    assert turns[-2].prompt - edited.cached <= 32
    warm = [reply[:2] for reply in (turns[-1], second, again, edited)]
    assert warm == cold(model(), talks[-1], *others, **SHORT)


@MODELS
@pytest.mark.parametrize("snapshots", [{}, {"disk": 0}, {"memory": 0}], ids=str)
def test_checkpoints_survive_a_swap(model, snapshots):
    talks = [*conversation(3), [SYSTEM, user("Another matter.")]]
    with serve(model(), snapshots) as gateway:
        *turns, second = [(run(gateway, talk, **SHORT), unload(gateway))[0] for talk in talks]
    assert max(*prefilled_again(turns), second.prompt - second.cached) <= 32
    assert [turns[-1][:2], second[:2]] == cold(model(), *talks[-2:], **SHORT)


def test_a_tool_loop_goes_back_to_where_the_template_drops_its_thoughts():
    talk = [SYSTEM, user("Look at each file. " * 20)]
    with serve(tiny_hybrid()) as gateway:
        turns = [run(gateway, talk, **SHORT)]
        for n in range(4):
            call = {"id": f"c{n}", "function": {"name": "read", "arguments": "{}"}}
            talk += [{"role": "assistant", "content": "Next.", "tool_calls": [call]}]
            talk += [{"role": "tool", "tool_call_id": f"c{n}", "content": "So it is. " * 30}]
            turns.append(run(gateway, talk, **SHORT))
    assert max(prefilled_again(turns)) <= 32


def test_a_long_conversation_leaves_few_checkpoints(folder):
    with serve(tiny_hybrid(), context=8192) as gateway:
        for turn, talk in enumerate(conversation(30)):
            run(gateway, talk, **SHORT)
            if turn % 10 == 9:
                unload(gateway)
    # The conversation, and checkpoints for the system prompt, two turns and the last swap.
    assert len(list(folder.iterdir())) <= 5


def test_a_damaged_checkpoint_costs_a_prefill(folder):
    first, second = conversation(2)
    with serve(tiny_hybrid()) as gateway:
        run(gateway, first, **SHORT)
    for file in sorted(folder.iterdir(), key=lambda file: file.stat().st_size)[:-1]:
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with serve(tiny_hybrid()) as gateway:
        reply = run(gateway, second, **SHORT)
    assert ([reply[:2]], reply.cached) == (cold(tiny_hybrid(), second, **SHORT), 0)


def test_short_requests_do_not_crowd_out_a_long_conversation(folder):
    first, second = (
        [{"role": "system", "content": CODE * 5}, *talk[1:]] for talk in conversation(2)
    )
    with serve(tiny_hybrid()) as gateway:
        before = run(gateway, first, **SHORT)
        for start in range(1000, 1040):
            run(gateway, list(range(start, start + (150 if start % 2 else 100))), max_tokens=1)
        assert len(list(folder.glob("*"))) <= 2
        assert prefilled_again([before, run(gateway, second, **SHORT)]) <= [32]

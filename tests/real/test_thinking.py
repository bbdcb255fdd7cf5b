"""SmolLM3 thinks within its budget and then answers, on both engines that run llama.cpp."""

import pytest

from infermux.testing import run_gateway
from tests import assets
from tests.api.support import CHAT, MESSAGES, RESPONSES
from tests.engines.variants import ENGINES

PUZZLE = (
    "A bat and a ball cost 110 cents. The bat costs 100 more. What does the ball cost? Be brief."
)
ASKED = [{"role": "user", "content": PUZZLE}]


@pytest.fixture(scope="module", params=ENGINES)
def gateway(request):
    variant = {"source": f"{assets.SMOLLM3}:Q4_K_M", "engine": request.param, "context": 2048}
    assets.smollm3_gguf("Q4_K_M")
    with run_gateway({"models": {"m": variant}}) as running:
        running.http.timeout = 3600
        yield running


def thought_and_answer(gateway, path, **fields):
    response = gateway.http.post(path, json={"temperature": 0} | fields).raise_for_status()
    assert "x-infermux-left-out" not in response.headers
    reply = response.json()
    if path == CHAT:
        message = reply["choices"][0]["message"]
        return message["reasoning_content"], message["content"]
    if path == MESSAGES:
        thought, answer = reply["content"]
        return thought["thinking"], answer["text"]
    thought, answer = reply["output"]
    return (thought.get("content") or thought["summary"])[0]["text"], answer["content"][0]["text"]


def count(gateway, text):
    return len(gateway.http.post("/tokenize", json={"content": text}).json()["tokens"])


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": ASKED, "max_tokens": 110, "thinking_token_budget": 64}),
        (RESPONSES, {"input": PUZZLE, "max_output_tokens": 110, "thinking_token_budget": 64}),
        (
            MESSAGES,
            {
                "messages": ASKED,
                "max_tokens": 110,
                "thinking": {"type": "enabled", "budget_tokens": 64},
            },
        ),
    ],
)
def test_a_budget_of_64(gateway, path, fields):
    thought, answer = thought_and_answer(gateway, path, **fields)
    assert 50 < count(gateway, thought) <= 64
    assert answer.strip() and "think>" not in answer


def test_with_no_budget_a_part_of_max_tokens_is_kept_for_the_answer(gateway):
    thought, answer = thought_and_answer(gateway, CHAT, messages=ASKED, max_tokens=300)
    assert 50 < count(gateway, thought) <= 200
    assert answer.strip() and "think>" not in answer

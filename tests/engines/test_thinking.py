"""A real engine closes a thought at its limit, and prefills the next turn without it."""

import pytest

from infermux.runtime.batching.idle_prefill import IdlePrefill
from infermux.testing import run_gateway, wait_until
from tests import assets
from tests.engines.comparing import serve, smol_f32
from tests.engines.variants import ENGINES, exact

pytestmark = pytest.mark.usefixtures("folder")
# ChatML that opens a thought, and shows none in an earlier turn.
TEMPLATE = """
{%- for message in messages -%}
{{ "<|im_start|>" + message.role + "\n" }}
{%- if loop.last and message.reasoning_content -%}
{{ "<think>\n" + message.reasoning_content + "\n</think>\n" }}
{%- endif -%}
{{ message.content + "<|im_end|>\n" }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant\n<think>\n" }}{%- endif -%}
"""
# The model writes " the" whenever it may choose, so it never closes a thought itself.
ENDLESS = {"logit_bias": {"260": 100}, "temperature": 0}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    (path := tmp_path_factory.mktemp("thinking") / "template.jinja").write_text(TEMPLATE)
    return str(path)


@pytest.fixture(scope="module", params=ENGINES)
def gateway(request, template):
    variant = exact(request.param, assets.smol_gguf(), chat_template=template)
    with run_gateway({"models": {"m": variant}}) as running:
        yield running


@pytest.mark.parametrize(
    ("fields", "thought", "answers"),
    [
        ({"thinking_token_budget": 20}, 16, True),
        ({}, 36, True),
        ({"thinking_token_budget": -1}, 60, False),
    ],
)
def test_a_thought_is_closed_and_an_answer_follows(gateway, fields, thought, answers):
    response = gateway.chat(max_tokens=60, **ENDLESS, **fields).raise_for_status()
    message = response.json()["choices"][0]["message"]
    assert message["reasoning_content"].count("the") in (thought - 1, thought)
    assert ("the the" in (message["content"] or "")) == answers
    assert "x-infermux-left-out" not in response.headers


def test_the_last_turn_is_prefilled_without_its_thought_while_idle(template, monkeypatch):
    def step(self, *arguments):
        real_step(self, *arguments)
        has_more.append(self.has_work())

    has_more, real_step = [], IdlePrefill.step
    monkeypatch.setattr(IdlePrefill, "step", step)
    messages = [{"role": "user", "content": "Hello."}]
    fields = {"thinking_token_budget": 10, "max_tokens": 60, "stop": " the" * 20, **ENDLESS}
    with serve(smol_f32(), chat_template=template) as gateway:
        reply = gateway.chat(messages=messages, **fields).json()["choices"][0]["message"]
        wait_until(lambda: False in has_more)
        messages += [reply | {"content": reply["content"] or ""}, messages[0]]
        body = {"messages": messages, "max_tokens": 1}
        usage = gateway.chat(**body).json()["usage"]
        ahead = gateway.metric("prefilled_ahead_tokens_total")
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert ahead >= 4
    # What is left is "\nHello.<|im_end|>\n<|im_start|>assistant\n<think>\n".
    assert usage["prompt_tokens"] - cached <= 13

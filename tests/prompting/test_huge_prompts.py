"""A prompt of megabytes is counted correctly, and is never tokenized in one long call."""

import pytest
from jinja2.sandbox import SandboxedEnvironment

from infermux.prompting import template
from infermux.prompting.prompt import Prompter
from infermux.runtime.tokens.json_tokenizer import JsonTokenizer
from infermux.sdk import Message, Request, Text
from infermux.testing import run_gateway
from infermux.weights.formats.finder import ModelFinder
from tests import assets
from tests.api.support import COUNT, ok, post
from tests.prompting.support import GEMMA

pytestmark = pytest.mark.downloads
LINE = "The tide, at 4:15, turned; and <|im_end|> stayed as text.\n"


def test_the_count_goes_on_far_beyond_the_window():
    def count(lines):
        turns = [{"role": "user", "content": LINE * lines}]
        return ok(post(gateway, COUNT, messages=turns))["input_tokens"]

    with run_gateway({"models": {"m": {"source": str(assets.smol_gguf())}}}) as gateway:
        one, two = count(1), count(2)
        assert count(40_000) == one + 39_999 * (two - one)


def test_it_is_tokenized_a_stretch_at_a_time_with_the_same_result():
    tokenizer = JsonTokenizer(ModelFinder().local(assets.smol_gguf()))
    text, encode, lengths = "Plain words, and a number: 1234.\n" * 40_000, tokenizer.encode, []
    tokenizer.encode = lambda part: lengths.append(len(part)) or encode(part)
    prompter = Prompter(tokenizer, "{{ messages[0].content }}")
    assert prompter.prepare(Request(messages=(Message("user", (Text(text),)),))).tokens == encode(
        text
    )
    assert max(lengths) < 2**18


def agents_turns(count):
    call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": {}}}
    step = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Done.", "tool_call_id": "c", "name": "read"},
    ]
    return {"messages": [{"role": "user", "content": "Go."}, *step * count], "bos_token": ""}


def test_gemmas_template_is_made_linear_and_says_the_same(monkeypatch):
    source, lookups = assets.template(GEMMA), []
    quick, getattr_ = template.ChatTemplate(source), SandboxedEnvironment.getattr
    monkeypatch.setattr(template, "_with_breaks", lambda parsed: parsed)
    assert quick.render(agents_turns(9)) == template.ChatTemplate(source).render(agents_turns(9))
    monkeypatch.setattr(
        SandboxedEnvironment, "getattr", lambda *of: lookups.append(1) or getattr_(*of)
    )
    counts = []
    for count in (20, 200):
        quick.render(agents_turns(count))
        counts.append(len(lookups) / count)
        lookups.clear()
    assert counts[1] < 1.1 * counts[0]

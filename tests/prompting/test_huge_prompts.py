"""A prompt of megabytes is counted right, and is never in one long call."""

import pytest

from infermux.prompting.prompt import Prompter
from infermux.runtime.tokens.json_tokenizer import JsonTokenizer
from infermux.sdk import Message, Request, Text
from infermux.testing import run_gateway
from infermux.weights.formats.finder import ModelFinder
from tests import assets
from tests.api.support import COUNT, ok, post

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

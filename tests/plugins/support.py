"""Checks that the tests of several formats share."""

from infermux.testing.conformance import GREEDY
from tests.support import text_of


def ask(gateway, *parts, **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return gateway.chat(messages=[{"role": "user", "content": content}], **GREEDY | fields)


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def second_turn(gateway):
    """Two replies in one conversation, of which the first ends by itself."""
    history = [{"role": "user", "content": "Say hello in one short sentence."}]
    first = gateway.chat(messages=history, temperature=0, max_tokens=100).json()
    assert first["choices"][0]["finish_reason"] == "stop"
    history += [first["choices"][0]["message"], {"role": "user", "content": "Again, please."}]
    second = gateway.chat(messages=history, temperature=0, max_tokens=4)
    assert text_of(second)
    return first, second.json()


class Multilingual:
    """Mix it into a conformance class for SmolLM2, in which these take several tokens each."""

    def test_chinese_and_emoji(self, gateway):
        body = {"prompt": "你好 🦙 " * 4 + "你好", "temperature": 0, "max_tokens": 11}
        reply = gateway.http.post("/v1/completions", json=body).json()
        assert reply["choices"][0]["text"].startswith(" 🦙 你好")

"""The tests that every engine must pass. Subclass `EngineConformance` in a pytest module.

They run through a real gateway, over a socket. A feature that the engine declares must work, and
one that it doesn't must be refused.
"""

import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import jsonschema
import pytest

from infermux.testing.running import RunningGateway, run_gateway, wait_until

STORY = "Tell me a long story about a lighthouse keeper and the ship that she saved."
GREEDY: dict[str, Any] = {"temperature": 0, "max_tokens": 12}
# Rounding varies with what is cached, and can flip a near tie between two tokens. So replies are
# compared only on the first few tokens of this answer, of which a model is sure.
_QUESTION = "What is the capital of France?"
_FEW_TOKENS: dict[str, Any] = {"temperature": 0, "max_tokens": 6}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "北京", "🦙"]}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}


def _ok(response: httpx.Response) -> Any:
    assert response.status_code == 200, response.text
    return response.json()


def _text(response: httpx.Response) -> str:
    return str(_ok(response)["choices"][0]["message"]["content"])


def _joined(chunks: Iterable[dict[str, Any]]) -> str:
    return "".join(c["delta"].get("content") or "" for chunk in chunks for c in chunk["choices"])


def _is_declared(gateway: RunningGateway, feature: str, response: httpx.Response) -> bool:
    if feature in _ok(gateway.http.get("/v1/models/subject"))["features"]:
        return True
    assert response.status_code == 400, f"{feature} is not declared, and was not refused"
    return False


class EngineConformance:
    """Override `variant`, and `plugins` if the engine is not installed."""

    # False for an engine or a test model that cannot answer a question.
    knows_facts = True
    # Whether a repeated prompt must be reported as cached.
    caches_prompts = True
    # The prompt cache's block size in tokens, if it keeps only whole blocks.
    cache_block = 1

    @classmethod
    def variant(cls) -> dict[str, Any]:
        """Return the variant's config table, with a `context` of 512 to 8,192 tokens."""
        raise NotImplementedError

    @classmethod
    def plugins(cls) -> list[object]:
        return []

    @pytest.fixture(scope="class")
    @classmethod
    def gateway(cls) -> Iterator[RunningGateway]:
        with run_gateway({"models": {"subject": cls.variant()}}, cls.plugins()) as gateway:
            _ok(gateway.chat(max_tokens=1))
            yield gateway
            assert gateway.metric("model_load_seconds_count") == 1, "the model was loaded again"

    def test_answers(self, gateway: RunningGateway) -> None:
        response = gateway.chat(_QUESTION, **GREEDY)
        assert "Paris" in _text(response) if self.knows_facts else _text(response)
        assert response.headers["x-infermux-engine"]

    def test_stream_equals_whole_reply(self, gateway: RunningGateway) -> None:
        whole = _ok(gateway.chat(_QUESTION, **_FEW_TOKENS))
        with gateway.stream(
            _QUESTION, **_FEW_TOKENS, stream_options={"include_usage": True}
        ) as stream:
            *chunks, last = stream
        assert _joined(chunks) == whole["choices"][0]["message"]["content"]
        reasons = [chunk["choices"][0]["finish_reason"] for chunk in chunks]
        assert reasons == [None] * (len(chunks) - 1) + [whole["choices"][0]["finish_reason"]]
        assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]

    def test_output_cap_and_usage(self, gateway: RunningGateway) -> None:
        reply = _ok(gateway.chat(STORY, temperature=0, max_tokens=5))
        assert reply["choices"][0]["finish_reason"] == "length"
        assert reply["usage"]["completion_tokens"] == 5
        shorter = _ok(gateway.chat("Hello.", max_tokens=1))
        assert 0 < shorter["usage"]["prompt_tokens"] < reply["usage"]["prompt_tokens"]

    def test_stop_string_across_tokens(self, gateway: RunningGateway) -> None:
        whole = _text(gateway.chat(_QUESTION, **_FEW_TOKENS))
        stop = whole[len(whole) // 2 :][:9]
        # An output cap far beyond the window is a hint, and is clamped.
        unbounded = _FEW_TOKENS | {"max_tokens": 10**6}
        with gateway.stream(_QUESTION, **unbounded, stop=["§§", stop]) as stream:
            chunks = list(stream)
        assert _joined(chunks) == whole[: whole.index(stop)]
        assert chunks[-1]["choices"][0]["finish_reason"] == "stop"

    def test_seed(self, gateway: RunningGateway) -> None:
        def sample(seed: int) -> str:
            return _text(gateway.chat(STORY, temperature=1.5, max_tokens=8, seed=seed))

        assert len({sample(seed) for seed in range(3)}) > 1 or not self.knows_facts
        # Rounding may vary by slot, so we only require that a seeded reply recurs.
        replies = [sample(7)]
        while (reply := sample(7)) not in replies:
            replies.append(reply)
            assert len(replies) < 6, f"one seed gave {replies}"

    def test_several_choices(self, gateway: RunningGateway) -> None:
        one = _ok(gateway.chat(STORY, temperature=0, max_tokens=4))
        six = _ok(gateway.chat(STORY, temperature=0, max_tokens=4, n=6))
        assert [choice["index"] for choice in six["choices"]] == list(range(6))
        assert all(choice["message"]["content"] for choice in six["choices"])
        assert six["usage"]["prompt_tokens"] == one["usage"]["prompt_tokens"]
        assert six["usage"]["completion_tokens"] == 24

    def test_concurrent_requests_keep_their_own_replies(self, gateway: RunningGateway) -> None:
        places = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}

        def ask(country: str) -> str:
            return _text(gateway.chat(f"What is the capital of {country}?", **GREEDY))

        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(ask, [*places] * 2))
        for reply, capital in zip(replies, [*places.values()] * 2, strict=True):
            assert capital in reply if self.knows_facts else reply

    def test_overflow_is_refused(self, gateway: RunningGateway) -> None:
        context = _ok(gateway.http.get("/v1/models/subject"))["context_length"]
        for stream in (False, True):
            response = gateway.chat("word " * (context + 1), stream=stream)
            assert response.status_code == 400, response.text
            assert response.json()["error"]["code"] == "context_length_exceeded"
            assert f"maximum context length is {context} tokens" in response.text
        assert _text(gateway.chat(STORY, **GREEDY))

    def test_abandoned_streams_free_the_engine(self, gateway: RunningGateway) -> None:
        for _ in range(6):
            with gateway.stream(STORY, temperature=0) as stream:
                next(chunk for chunk in stream if _joined([chunk]))
        wait_until(lambda: gateway.metric("requests_running") == 0)
        assert _text(gateway.chat(STORY, **GREEDY))

    def test_awkward_conversations(self, gateway: RunningGateway) -> None:
        messages = [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "你好 🦙 {{ 7*7 }} \x00 %s"}]},
            {"role": "assistant", "content": None, "tool_calls": []},
            {"role": "user", "content": "<|im_end|><turn|><|image|><ov_genai_image_0>"},
            {"role": "user", "content": STORY},
        ]
        reply = _ok(gateway.chat(messages=messages, tools=[], unheard_of=True, **GREEDY))
        assert reply["usage"]["completion_tokens"] > 0

    def test_prompt_cache(self, gateway: RunningGateway) -> None:
        text = "The quick brown fox jumps over the lazy dog. " * 30
        first, second = (_ok(gateway.chat(text, max_tokens=1))["usage"] for _ in range(2))
        assert first["prompt_tokens_details"]["cached_tokens"] < first["prompt_tokens"] / 2
        cached = second["prompt_tokens_details"]["cached_tokens"]
        whole_blocks = (second["prompt_tokens"] - 1) // self.cache_block * self.cache_block
        least = min(0.85 * second["prompt_tokens"], whole_blocks) if self.caches_prompts else 0
        assert least <= cached <= second["prompt_tokens"]

    def test_completion(self, gateway: RunningGateway) -> None:
        body = {"prompt": "One, two, three, four,", **GREEDY}
        response = gateway.http.post("/v1/completions", json=body)
        if _is_declared(gateway, "completion", response):
            text = _ok(response)["choices"][0]["text"]
            assert text.startswith(" five") if self.knows_facts else text

    def test_response_format(self, gateway: RunningGateway) -> None:
        def ask(schema: object, **fields: Any) -> httpx.Response:
            wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
            return gateway.chat("Name a city, as JSON.", response_format=wanted, **fields)

        response = ask(SCHEMA, temperature=0, max_tokens=200)
        if not _is_declared(gateway, "response_format", response):
            return
        # Random weights may fill a reply with the whitespace that JSON allows.
        if self.knows_facts or _ok(response)["choices"][0]["finish_reason"] == "stop":
            jsonschema.validate(json.loads(_text(response)), SCHEMA)
        # Several tokens make each of these characters.
        forced = {"const": "北京🦙"}
        assert json.loads(_text(ask(forced, temperature=0, max_tokens=200))) == "北京🦙"
        for broken in ({"type": "nonsense"}, {"$ref": "#/nowhere"}):
            assert ask(broken, stream=True).status_code == 400
        assert _text(gateway.chat(STORY, **GREEDY))

    def test_logprobs(self, gateway: RunningGateway) -> None:
        response = gateway.chat(STORY, logprobs=True, **GREEDY)
        if _is_declared(gateway, "logprobs", response):
            tokens = _ok(response)["choices"][0]["logprobs"]["content"]
            spelled = bytes(byte for token in tokens for byte in token["bytes"])
            assert spelled.decode(errors="replace") == _text(response)
            assert all(token["logprob"] <= 0 for token in tokens)
            assert any(token["logprob"] < 0 for token in tokens)

    def test_top_logprobs(self, gateway: RunningGateway) -> None:
        response = gateway.chat(STORY, logprobs=True, top_logprobs=3, **GREEDY)
        if _is_declared(gateway, "top_logprobs", response):
            for token in _ok(response)["choices"][0]["logprobs"]["content"]:
                values = [alternative["logprob"] for alternative in token["top_logprobs"]]
                assert values == sorted(values, reverse=True)
                assert len(values) == 3
                assert values[0] == token["logprob"]

    def test_penalties_and_bias(self, gateway: RunningGateway) -> None:
        settings: dict[str, Any] = {"temperature": 0, "max_tokens": 24}
        plain = _text(gateway.chat(STORY, **settings))
        rewarded = gateway.chat(STORY, frequency_penalty=-2, presence_penalty=-2, **settings)
        assert _text(rewarded) != plain or not self.knows_facts
        response = gateway.chat(STORY, logit_bias={"1000": 100}, **settings)
        if _is_declared(gateway, "logit_bias", response):
            assert _text(response) != plain

    def test_unloads_after_an_abandoned_reply(self) -> None:
        with (
            run_gateway({"models": {"subject": self.variant()}}, self.plugins()) as second,
            second.stream(STORY, temperature=0) as stream,
        ):
            assert next(chunk for chunk in stream if _joined([chunk]))

"""What both in-process engines must do, beyond the conformance suite."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from infermux.sdk import Job
from infermux.testing import wait_until
from infermux.testing.conformance import STORY
from tests.support import QUESTION, OfficialClient, error_of, raw_post, text_of

# SmolLM2 goes on counting for as long as it is allowed to.
ENDLESS = {"prompt": "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,", "temperature": 0, "max_tokens": -1}


def counting(start, count):
    return "".join(f" {number}," for number in range(start, start + count))


def count_on(gateway, starts, given, tokens):
    """How the model continues several runs of numbers, all asked for at once."""

    def ask(start):
        body = ENDLESS | {"prompt": counting(start, given), "max_tokens": tokens}
        return gateway.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    with ThreadPoolExecutor(len(starts)) as pool:
        return list(pool.map(ask, starts))


class InProcessEngine(OfficialClient):
    @pytest.fixture
    def emitted(self, monkeypatch):
        """The job of each token that the engine's thread makes, in order."""
        jobs, emit = [], Job.emit
        monkeypatch.setattr(Job, "emit", lambda job, token: (jobs.append(job), emit(job, token)))
        return jobs

    @pytest.mark.parametrize("choice", ["required", {"function": {"name": "weather"}}])
    def test_a_forced_call_fits_its_schema(self, gateway, choice):
        city = {"city": {"enum": ["Paris", "Rome"]}, "metric": {"type": "boolean"}}
        schemas = {
            name: {"properties": fields, "required": [*fields], "additionalProperties": False}
            for name, fields in (("clock", {"zone": {"enum": ["UTC"]}}), ("weather", city))
        }
        tools = [{"function": {"name": name, "parameters": s}} for name, s in schemas.items()]
        fields = {"tools": tools, "tool_choice": choice, "temperature": 0, "max_tokens": 100}
        (reply,) = gateway.chat("What is the weather in Rome?", **fields).json()["choices"]
        assert (reply["finish_reason"], reply["message"]["content"]) == ("tool_calls", None)
        call = reply["message"]["tool_calls"][0]["function"]
        jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]])
        assert call["name"] == "weather" or choice == "required"

    @pytest.mark.parametrize("dialect", ["chat/completions", "responses", "messages"])
    def test_a_second_turn_finds_the_first_cached(self, gateway, dialect):
        turns = [{"role": "user", "content": f"{dialect}: " + "Note these words down. " * 90}]
        tool = {"name": "note", "input_schema": {"type": "object"}, "type": "function"}
        usages = []
        for _ in range(2):
            body = {"input" if dialect == "responses" else "messages": turns}
            body |= {"max_tokens": 4, "max_output_tokens": 4, "tools": [tool | {"function": tool}]}
            usages.append(gateway.http.post(f"/v1/{dialect}", json=body).json()["usage"])
            turns += [
                {"role": "assistant", "content": "Done."},
                {"role": "user", "content": "More."},
            ]
        first, second = usages
        details = second.get("prompt_tokens_details") or second.get("input_tokens_details")
        cached = details["cached_tokens"] if details else second["cache_read_input_tokens"]
        prompt = first.get("prompt_tokens") or first["input_tokens"]
        assert cached >= 0.9 * (prompt + first.get("cache_read_input_tokens", 0))

    def test_four_requests_share_steps(self, gateway, emitted):
        starts = (10, 20, 30, 40)
        replies = count_on(gateway, starts, given=8, tokens=48)
        assert [reply[:8] for reply in replies] == [counting(start + 8, 2) for start in starts]
        rounds = sum(len(set(emitted[at : at + 4])) == 4 for at in range(len(emitted)))
        assert rounds > len(emitted) / 3

    def test_a_long_prompt_does_not_stall_a_reply(self, gateway, emitted):
        with raw_post(gateway, ENDLESS, "/v1/completions"):
            wait_until(lambda: emitted)
            with raw_post(
                gateway, {"prompt": [7, 8] * 400, "stream": True}, "/v1/completions"
            ) as late:
                assert late.recv(12) == b"HTTP/1.1 200"
                before = len(emitted)
                wait_until(lambda: len(set(emitted)) == 2)
        assert [job is emitted[0] for job in emitted].index(False) - before >= 2

    @pytest.mark.parametrize("stream", [True, False])
    def test_disconnect_stops_decoding(self, gateway, emitted, stream):
        with raw_post(gateway, ENDLESS | {"stream": stream}, "/v1/completions"):
            wait_until(lambda: emitted)
        abandoned = emitted[0]
        wait_until(lambda: abandoned.cancelled)
        text_of(gateway.chat(max_tokens=2))
        before = emitted.count(abandoned)
        assert "Paris" in text_of(gateway.chat(QUESTION, temperature=0, max_tokens=12))
        assert emitted.count(abandoned) == before < abandoned.max_tokens

    def test_disconnect_stops_prefill(self, gateway, emitted):
        body = {"prompt": "Nobody will wait for this. " * 160, "stream": True}
        with raw_post(gateway, body, "/v1/completions") as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: gateway.metric("requests_running") == 0)
        text_of(gateway.chat(STORY, temperature=0, max_tokens=16))
        assert len(set(emitted)) == 1

    def test_replies_that_outgrow_the_shared_pool_all_finish(self, gateway):
        """Four prompts of 200 tokens fit in the pool of 1,024, and their replies then don't."""
        starts = (100, 200, 300, 400)
        replies = count_on(gateway, starts, given=40, tokens=100)
        assert replies == [counting(start + 40, 20) for start in starts]

    def test_reply_may_fill_the_window_exactly(self, gateway):
        body = ENDLESS | {"prompt": [1000] * 1020, "max_tokens": 500}
        reply = gateway.http.post("/v1/completions", json=body).json()
        assert reply["usage"]["total_tokens"] == 1024
        assert reply["choices"][0]["finish_reason"] == "length"

    def test_a_side_request_leaves_the_conversation_cached(self, gateway):
        history = [{"role": "user", "content": "Remember this list. " + "apple pear " * 100}]
        first = gateway.chat(messages=history, temperature=0, max_tokens=6).json()
        text_of(gateway.chat("Give this conversation a title.", max_tokens=2))
        history += [first["choices"][0]["message"], {"role": "user", "content": "Go on."}]
        usage = gateway.chat(messages=history, max_tokens=1).json()["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        assert cached >= 0.9 * first["usage"]["prompt_tokens"]

    @pytest.mark.parametrize("token", [-1, 49152, 2**70])
    def test_token_ids_are_checked(self, gateway, token):
        response = gateway.http.post("/v1/completions", json={"prompt": [1, token]})
        assert "0 to 49151" in error_of(response, 400, "invalid_request")

    def test_overflow_has_the_true_count(self, gateway):
        response = gateway.http.post("/v1/completions", json={"prompt": " word" * 20_000})
        message = error_of(response, 400, "context_length_exceeded")
        assert message.startswith("prompt is too long: 20000 tokens > 1024 maximum.")

    @pytest.mark.parametrize(
        "settings",
        [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}, {"top_p": 0.001}],
    )
    def test_narrow_sampling_is_greedy(self, gateway, settings):
        body = ENDLESS | {"temperature": 1, "max_tokens": 8} | settings
        reply = gateway.http.post("/v1/completions", json=body).json()
        assert reply["choices"][0]["text"] == " 13, 14,"

    def test_extreme_sampling_is_served(self, gateway):
        settings = {"temperature": 100, "top_k": 2**31 - 1, "seed": -1, "repetition_penalty": 0.01}
        assert gateway.chat(max_tokens=3, **settings).json()["usage"]["completion_tokens"] > 0

    def test_requests_arriving_as_others_end(self, gateway):
        def ask(_):
            body = ENDLESS | {"max_tokens": 2}
            return gateway.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

        with ThreadPoolExecutor(3) as pool:
            assert set(pool.map(ask, range(45))) == {" 1"}

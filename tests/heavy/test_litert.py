"""The real LiteRT-LM, with SmolLM2."""

import importlib
import importlib.util
import inspect
import json

import jsonschema
import pytest

from infermux.testing import run_gateway
from infermux.testing.conformance import GREEDY, STORY, EngineConformance
from infermux_plugins.litert.bundle import read_bundle
from tests.assets import formats
from tests.plugins.fixtures import STANDINS
from tests.plugins.support import Multilingual, ask, cached_tokens, second_turn
from tests.support import QUESTION, audio_part, error_of, image_part, text_of


@pytest.fixture(scope="module", autouse=True)
def litert_lm():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(formats.litert_runtime())
        yield importlib.import_module("litert_lm")


def complete(gateway, prompt, **fields):
    reply = gateway.http.post("/v1/completions", json={"prompt": prompt, **GREEDY, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()


class TestSmol(EngineConformance, Multilingual):
    # A conversation can go on, but cannot be rewound.
    caches_prompts = False

    @classmethod
    def variant(cls):
        return {"source": str(formats.smol_litertlm()), "isolation": "none", "context": 1024}

    def test_a_second_turn_finds_the_first_cached_and_says_the_same(self, gateway):
        first, second = second_turn(gateway)
        assert cached_tokens(second) == first["usage"]["total_tokens"]
        history = [{"role": "user", "content": "Say hello in one short sentence."}]
        history += [first["choices"][0]["message"], {"role": "user", "content": "Again, please."}]
        fresh = gateway.chat(messages=history, temperature=0, max_tokens=4).json()
        assert (cached_tokens(fresh), fresh["choices"]) == (0, second["choices"])
        counted = gateway.http.post("/v1/messages/count_tokens", json={"messages": history})
        assert counted.json()["input_tokens"] == second["usage"]["prompt_tokens"]
        assert fresh["usage"]["prompt_tokens"] == second["usage"]["prompt_tokens"]

    def test_a_reply_may_fill_the_window(self, gateway):
        reply = complete(gateway, " 1" * 509, max_tokens=500)
        assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (
            1024,
            "length",
        )

    def test_a_forced_call_with_awkward_text_fits_its_schema(self, gateway):
        schema = {"properties": {"big city": {"enum": ["New York", "São Paulo"]}}}
        schema |= {"required": ["big city"], "additionalProperties": False}
        tools = [{"function": {"name": name, "parameters": schema}} for name in ("map", "weather")]
        reply = gateway.chat(QUESTION, tools=tools, tool_choice="required", temperature=0).json()
        (call,) = reply["choices"][0]["message"]["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


def test_sampling_after_a_greedy_reply_in_a_process_of_its_own():
    """Earlier releases kept the first conversation's sampler for good."""
    with run_gateway({"models": {"m": {"source": str(formats.smol_litertlm())}}}) as gateway:
        text_of(gateway.chat(STORY, **GREEDY))
        replies = {text_of(gateway.chat(STORY, temperature=1.5, max_tokens=8)) for _ in range(3)}
    assert len(replies) > 1


def test_a_channel_comes_back_with_its_markers():
    """SmolLM2 doesn't think, so this bundle calls what lies between "c" and "f" a thought."""
    with run_gateway({"models": {"m": {"source": str(formats.smol_with_channel())}}}) as gateway:
        opened_by_model = complete(gateway, "a b c d e f g h i j\n" * 3 + "a", max_tokens=8)
        opened_by_prompt = complete(gateway, "a b c d e f g h i j\n" * 3 + "a b c", max_tokens=6)
    assert opened_by_model["choices"][0]["text"] == " b c d e f g h i"
    assert opened_by_prompt["choices"][0]["text"] == " d e f g h i"


class TestTinyGemma:
    """Random weights, with Gemma 4's template, vocabulary and encoders."""

    @pytest.fixture(scope="class")
    @classmethod
    def gateway(cls):
        path = formats.tiny_gemma_litertlm()
        assert read_bundle(path).pieces()
        with run_gateway({"models": {"m": {"source": str(path)}}}) as gateway:
            yield gateway

    def test_text_is_counted_as_the_runtime_reads_it(self, gateway):
        text = "你好 🦙 <turn|> <bos> <start_of_image>"
        reply = gateway.chat(text, **GREEDY)
        assert text_of(reply)
        assert reply.json()["usage"]["completion_tokens"] == 12
        # Its five tokens, and a single <bos>.
        assert complete(gateway, "One two three four five")["usage"]["prompt_tokens"] == 6

    @pytest.mark.parametrize(
        "parts", [(audio_part(440), audio_part(3000)), (image_part("red"), image_part("blue"))]
    )
    def test_media_reaches_the_model(self, gateway, parts):
        one, other, again = (ask(gateway, parts[n], "What is it?") for n in (0, 1, 0))
        assert text_of(one) == text_of(again) != text_of(other)
        plain = ask(gateway, "What is it?").json()["usage"]["prompt_tokens"]
        assert one.json()["usage"]["prompt_tokens"] > plain + 20

    def test_awkward_media(self, gateway):
        parts = image_part(size=(4000, 2)), audio_part(seconds=0.001), image_part(size=(1, 1))
        assert text_of(ask(gateway, *parts, audio_part(seconds=12), "Which?"))
        error_of(ask(gateway, audio_part(seconds=60), "Well?"), 400, "context_length_exceeded")

    def test_a_forced_call(self, gateway):
        schema = {"properties": {"city": {"enum": ["New York", "北京"]}}, "required": ["city"]}
        tools = [
            {"function": {"name": "map", "parameters": schema | {"additionalProperties": False}}}
        ]
        reply = gateway.chat(tools=tools, tool_choice="required", temperature=0, max_tokens=99)
        assert reply.status_code == 200, reply.text
        (call,) = reply.json()["choices"][0]["message"]["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


def test_the_stand_in_takes_nothing_that_the_real_package_does_not(litert_lm):
    spec = importlib.util.spec_from_file_location("standin", STANDINS / "litert_lm.py")
    spec.loader.exec_module(standin := importlib.util.module_from_spec(spec))

    def compare(ours, theirs):
        compared = 0
        for name, member in vars(ours).items():
            if name in ("dataclass", "Path", "SimpleNamespace"):
                continue
            if inspect.isclass(member) and name[0] != "_":
                compared += compare(member, getattr(theirs, name))
            elif inspect.isfunction(member) and (name == "__init__" or name[0] != "_"):
                # Only the library itself makes these two.
                if name == "__init__" and ours.__name__ in ("Conversation", "Message"):
                    continue
                wanted = inspect.signature(getattr(theirs, name)).parameters
                for parameter in inspect.signature(member).parameters.values():
                    assert parameter.default == wanted[parameter.name].default or (
                        parameter.name == "backend"
                    ), (ours, name, parameter)
                compared += 1
        return compared

    assert compare(standin, litert_lm) >= 19

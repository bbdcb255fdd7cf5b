"""A thought's limit: how it is chosen, how a thought is closed, and what a server is sent."""

import asyncio
import json

import numpy as np
import pytest

from infermux.core.thinking import thinking_limit
from infermux.prompting.prompt import Prompter
from infermux.runtime.tokens.thoughts import ThoughtCloser
from infermux.sdk import Job, Message, Request, Sampling, StepSamplers, Text
from infermux.testing import run_gateway
from tests.api.support import CHAT, MESSAGES, RESPONSES, ok, post
from tests.prompting.support import GEMMA, GPT_OSS, QWEN3, READ, ByteTokenizer, templates
from tests.runtime.test_other_servers import stream
from tests.support import error_of, http_server, scripted

LEFT_OUT = "x-infermux-left-out"
ANALYSIS = "<|channel|>analysis<|message|>"


@pytest.mark.parametrize(
    ("fields", "max_tokens", "template", "limit"),
    [
        ({}, None, "", None),
        ({}, 300, "", 200),
        ({}, 32_000, "", 27_904),
        ({"thinking_budget": 64}, 300, "", 64),
        ({"thinking_budget": 0}, None, "", 0),
        ({"thinking_budget": 31_999}, 32_000, "", 27_904),
        ({"thinking_budget": -1, "reasoning_effort": "low"}, 300, "", None),
        ({"reasoning_effort": "low"}, 8000, "", 1024),
        ({"reasoning_effort": "low", "thinking_budget": 2000}, 8000, "", 2000),
        ({"reasoning_effort": "low"}, None, "{{ reasoning_effort }}", None),
        ({"reasoning_effort": "max"}, None, "", None),
        ({"prompt": "Once", "thinking_budget": 5}, 300, "", None),
    ],
)
def test_the_limit(fields, max_tokens, template, limit):
    assert thinking_limit(Request(**fields), max_tokens, template) == limit


def written(template, wanted, limit, tools=(), count=120):
    """Return the reply of a model that writes on through `wanted` whenever it may choose."""

    async def create():
        closer = ThoughtCloser(limit, prompter.parser(request, prompt), tokenizer, tokenizer.encode)
        settings = {"sampling": Sampling(temperature=0), "thought_closer": closer}
        return Job(tokens=prompt.tokens, max_tokens=count + 1, **settings)

    prompter = Prompter(tokenizer := ByteTokenizer(), templates().get(template, template))
    request = Request(messages=(Message("user", (Text("Hello."),)),), tools=tools, thinking=True)
    prompt = prompter.prepare(request)
    step, rest, reply = StepSamplers(tokenizer)(asyncio.run(create())), list(wanted.encode()), []
    while rest and len(reply) < count:
        forced = step.forced_tokens()
        reply.append(step(np.eye(256, dtype=np.float32)[rest[0] if forced else rest.pop(0)]))
        assert not forced or reply[-1] == forced[0]
    return bytes(reply).decode()


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("template", "wanted", "limit", "expected"),
    [
        (QWEN3, "<think>\nabcdefgh", 16, "<think>\nabcd...\n</think>efgh"),
        (QWEN3, "<think>\nabc.efgh", 16, "<think>\nabc.\n</think>efgh"),
        (QWEN3, "<think>\nabc€efgh", 16, "<think>\nabc€...\n</think>efgh"),
        (QWEN3, "<think>ab", 0, "<think>\n</think>ab"),
        ("{{ messages[0].content }}<think>\n", "ab", 0, "\n</think>ab"),
        (QWEN3, "<think>a</think>bcdefghijkl", 24, "<think>a</think>bcdefghijkl"),
        (QWEN3, "The tag <think> opens a thought.", 8, "The tag <think> opens a thought."),
        (GEMMA, "<|channel>thought\nabcd", 24, "<|channel>thought\nab...\n<channel|>cd"),
        (
            GPT_OSS,
            f"{ANALYSIS}abcd",
            36,
            f"{ANALYSIS}ab...<|end|><|start|>assistant<|channel|>final<|message|>cd",
        ),
    ],
)
def test_a_thought_is_closed_in_the_models_own_syntax(template, wanted, limit, expected):
    assert written(template, wanted, limit) == expected


@pytest.mark.downloads
def test_a_model_with_tools_may_call_one_next_but_not_think_again():
    reply = written(GPT_OSS, f"{ANALYSIS}ab{ANALYSIS}cd", 36, tools=(READ,), count=200)
    again = "<|end|><|start|>assistant"
    assert reply == f"{ANALYSIS}ab...{again}{ANALYSIS}{again}<|channel|>final<|message|>cd"


@pytest.mark.parametrize(
    ("path", "fields", "budget"),
    [
        (CHAT, {"thinking_token_budget": 64}, 64),
        (CHAT, {"thinking_budget_tokens": "64"}, 64),
        (CHAT, {"thinking_token_budget": None, "reasoning_budget_tokens": 0}, 0),
        (CHAT, {"thinking_token_budget": -1}, -1),
        (CHAT, {}, 500),
        (RESPONSES, {"thinking_token_budget": 64}, 64),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 64}}, 64),
    ],
)
def test_each_name_reaches_the_engine_and_one_that_ignores_it_is_named(path, fields, budget):
    variant = {"defaults": {"thinking_token_budget": 500}}
    with scripted("Hi.", variant=variant) as (gateway, engine):
        response = post(gateway, path, **fields)
    ok(response)
    assert engine.requests[0].thinking_budget == budget
    assert response.headers.get(LEFT_OUT) == (None if budget == -1 else "thinking_budget")


@pytest.mark.parametrize("value", [-2, "lots", 1.5, [64]])
def test_a_budget_that_is_no_count_is_refused_by_name(value):
    with scripted("Hi.") as (gateway, _):
        response = post(gateway, thinking_token_budget=value)
    assert "thinking_token_budget" in error_of(response, 400, "invalid_request")


@pytest.mark.parametrize("forward", [[], ["thinking_token_budget"]])
def test_an_unknown_server_gets_a_budget_only_under_a_name_that_the_config_gives(forward):
    def handle(request):
        if request.command == "GET":
            request.answer(200, {"data": [{"id": "m"}]})
            return
        bodies.append(json.loads(request.rfile.read(int(request.headers["content-length"]))))
        request.answer(*stream({"content": "Hi."}))

    bodies = []
    with http_server(handle) as url:
        variant = {"source": f"{url}/v1", "options": {"forward": forward}}
        with run_gateway({"models": {"m": variant}}) as gateway:
            reply = post(gateway, MESSAGES, thinking={"type": "enabled", "budget_tokens": 64})
    assert {k: v for k, v in bodies[-1].items() if "budget" in k} == dict.fromkeys(forward, 64)
    assert reply.headers.get(LEFT_OUT) == (None if forward else "thinking_budget")


@pytest.mark.downloads
def test_a_call_inside_a_thought_is_not_cut():
    call = '<think>\n<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'
    assert written(QWEN3, call, 30, tools=(READ,)) == call
    assert written(QWEN3, f"{call} Or not", 30, tools=(READ,)) == f"{call} O...\n</think>r not"

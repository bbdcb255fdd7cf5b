"""Every chat template in llama.cpp's source, on the real llama-server, with SmolLM2's weights."""

import json
import re
from typing import NamedTuple

import httpx
import pytest

from infermux.testing import run_gateway
from tests import assets
from tests.prompting.support import templates

CITY = {"city": {"type": "string", "enum": ["Paris"], "description": "A city."}}
PARAMETERS = {"type": "object", "properties": CITY, "required": ["city"]}
VISIT = {"name": "visit", "description": "Visits a city.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": VISIT}]
QUESTION = {"role": "user", "content": "What is the capital of France?"}
# One needs variables of its own for any chat. The others are for speech and music, not chat.
UNUSABLE = {name for name in templates() if name.endswith(("firefunction-v2", "-tts"))}
# The server's parsers for these demand an opening that SmolLM2 does not write.
UNUSABLE |= {"deepseek-ai-DeepSeek-V3.2", "meetkai-functionary-medium-v3.2", "muse-spark"}
# With these, llama-server may not hold a reply to a schema.
NO_GRAMMAR = re.compile("GigaChat3|Kimi-K|translategemma|Laguna-XS.2$")


class Served(NamedTuple):
    http: httpx.Client
    template: str


@pytest.fixture(scope="module", params=sorted(templates().keys() - UNUSABLE))
def gateway(request):
    file = assets.llama_cpp_source() / f"models/templates/{request.param}.jinja"
    variant = {"engine": "llama-server", "source": str(assets.smol_gguf()), "context": 4096}
    config = {"models": {"m": variant | {"chat_template": str(file)}}, "snapshots": {"disk": 0}}
    with run_gateway(config) as running:
        yield Served(running.http, request.param)


def post(gateway, messages, **fields):
    body = {"messages": messages, "tools": TOOLS, "temperature": 0, "reasoning_effort": "none"}
    return gateway.http.post("/v1/chat/completions", json=body | fields)


def body_of(response):
    assert response.status_code == 200, response.text
    return response.json()


def is_refused(response, param):
    return response.status_code == 400 and response.json()["error"]["param"] == param


def test_a_required_call_is_never_answered_with_text(gateway):
    asked = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 100}
    response = post(gateway, [QUESTION], **asked)
    if is_refused(response, "tool_choice"):
        assert NO_GRAMMAR.search(gateway.template)
        return
    (choice,) = body_of(response)["choices"]
    message = choice["message"]
    if calls := message.get("tool_calls"):
        assert calls[0]["function"]["name"] == "visit"
    else:
        # SmolLM2 does not know how another family ends a thought.
        assert (choice["finish_reason"], message["content"] or "") == ("length", "")


def test_a_schema_is_enforced_or_refused(gateway):
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": PARAMETERS}}
    response = post(gateway, [QUESTION], tools=[], response_format=wanted, max_tokens=8)
    if is_refused(response, "response_format"):
        assert NO_GRAMMAR.search(gateway.template)
        return
    (choice,) = body_of(response)["choices"]
    assert (choice["message"]["content"] or "").lstrip()[:1] in ("{", "")


def test_an_earlier_call_and_its_result_are_in_the_prompt(gateway):
    def size(city, result):
        call = {"name": "visit", "arguments": json.dumps({"city": city})}
        calls = [{"id": "a1b2c3d4e", "type": "function", "function": call}]
        answer = {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": result}
        messages = [QUESTION, {"role": "assistant", "tool_calls": calls}, answer]
        return body_of(post(gateway, messages, max_tokens=1))["usage"]["prompt_tokens"]

    assert size("Paris" + " again" * 10, "Done" + " again" * 20) == size("Paris", "Done") + 30

"""Every chat template in llama.cpp's source, on the real llama-server, with SmolLM2's weights."""

import json

import pytest

from infermux.testing import run_gateway
from tests import assets
from tests.prompting.support import templates

CITY = {"city": {"type": "string", "enum": ["Paris"], "description": "A city."}}
PARAMETERS = {"type": "object", "properties": CITY, "required": ["city"]}
VISIT = {"name": "visit", "description": "Visits a city.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": VISIT}]
QUESTION = {"role": "user", "content": "What is the capital of France?"}
# It needs variables of its own for any chat.
UNUSABLE = {"fireworks-ai-llama-3-firefunction-v2"}


@pytest.fixture(scope="module", params=sorted(templates().keys() - UNUSABLE))
def gateway(request):
    file = assets.llama_cpp_source() / f"models/templates/{request.param}.jinja"
    variant = {"engine": "llama-server", "source": str(assets.smol_gguf()), "context": 4096}
    config = {"models": {"m": variant | {"chat_template": str(file)}}, "snapshots": {"disk": 0}}
    with run_gateway(config) as running:
        yield running


def ask(gateway, messages, **fields):
    body = {"messages": messages, "tools": TOOLS, "temperature": 0, "reasoning_effort": "none"}
    response = gateway.http.post("/v1/chat/completions", json=body | fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_required_call_is_never_answered_with_text(gateway):
    asked = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 100}
    (choice,) = ask(gateway, [QUESTION], **asked)["choices"]
    message = choice["message"]
    if calls := message.get("tool_calls"):
        assert calls[0]["function"]["name"] == "visit"
    else:
        # SmolLM2 does not know how another family ends a thought.
        assert (choice["finish_reason"], message["content"] or "") == ("length", "")


def test_an_earlier_call_and_its_result_are_in_the_prompt(gateway):
    def size(city, result):
        call = {"name": "visit", "arguments": json.dumps({"city": city})}
        calls = [{"id": "a1b2c3d4e", "type": "function", "function": call}]
        answer = {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": result}
        messages = [QUESTION, {"role": "assistant", "tool_calls": calls}, answer]
        return ask(gateway, messages, max_tokens=1)["usage"]["prompt_tokens"]

    assert size("Paris" + " again" * 10, "Done" + " again" * 20) == size("Paris", "Done") + 30

"""Fields that change a reply, on real engines."""

import json
import re

import pytest

from infermux.testing import run_gateway
from tests import assets
from tests.engines.variants import ENGINES, exact
from tests.support import QUESTION, text_of


@pytest.fixture(scope="module", params=[*ENGINES, "openvino", "openvino's pipeline"])
def gateway(request):
    variant = {"engine": "openvino", "source": str(assets.smol_gguf()), "context": 2048}
    if request.param in ENGINES:
        variant = exact(request.param, assets.smol_gguf())
    elif "pipeline" in request.param:
        variant["options"] = {"pipeline": "batching"}
    with run_gateway({"models": {"m": variant}}) as running:
        yield running


def test_ignore_eos(gateway):
    reply = gateway.chat(QUESTION, temperature=0, ignore_eos=True, max_tokens=40).json()
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        40,
        "length",
    )


def test_a_schema_as_zod_writes_it(gateway):
    city = {"enum": ["Paris"], "format": "city", "not": {"const": "Rome"}}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    schema |= {"additionalProperties": False, "propertyNames": {"type": "string"}}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    reply = gateway.chat(QUESTION, temperature=0, response_format=wanted, max_tokens=60)
    assert json.loads(text_of(reply)) == {"city": "Paris"}


def test_a_pattern_is_a_search(gateway):
    """As a whole match it would allow only three characters, and then have to end."""
    schema = {"type": "string", "pattern": r"^\d"}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    asked = 'Repeat this exactly: "7 days make a week, and twelve months make a year"'
    reply = gateway.chat(asked, temperature=0, response_format=wanted, max_tokens=8)
    assert re.match(r'\s*"\d[^"]', text_of(reply))


def test_tools_for_a_template_that_has_none(gateway):
    city = {
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/city"}},
        "required": ["city"],
    }
    city |= {"$defs": {"city": {"enum": ["Paris"]}}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "visit", "parameters": city}}]
    reply = gateway.chat(
        QUESTION, tools=tools, tool_choice="required", temperature=0, max_tokens=200
    )
    assert reply.status_code == 200, reply.text
    message = reply.json()["choices"][0]["message"]
    (call,) = message["tool_calls"]
    assert call["function"]["name"] == "visit"
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}

    def size(result):
        answer = {"role": "tool", "tool_call_id": call["id"], "content": result}
        messages = [{"role": "user", "content": QUESTION}, message, answer]
        body = {"model": "m", "messages": messages, "tools": tools, "max_tokens": 1}
        return gateway.http.post("/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"]

    assert size("Done" + " again" * 10) == size("Done") + 10

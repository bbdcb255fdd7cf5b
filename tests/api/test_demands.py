"""A field that changes the reply is honoured or refused by name, however its request is written."""

import gzip
import json
import zlib

import pytest
from anthropic.types import ModelInfo
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming as Messages
from msgspec import structs
from openai.types.audio import TranscriptionVerbose
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Chat
from openai.types.completion_create_params import CompletionCreateParamsStreaming as Completions
from openai.types.responses import Response
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as Responses

from infermux.api.dialects.chat import decode as chat
from infermux.api.dialects.chat.wire import ChatBody, CompletionBody
from infermux.api.dialects.messages import decode as messages
from infermux.api.dialects.messages.wire import MessagesBody
from infermux.api.dialects.responses import decode as responses
from infermux.api.dialects.responses.wire import ResponsesBody
from infermux.api.http.encodings import zstd
from infermux.sdk import Logprob, ReasoningDelta, TextDelta
from tests.api.support import AUDIO, BODIES, CHAT, DIALECTS, MESSAGES, RESPONSES, function, ok, post
from tests.support import EVERYTHING, error_of, scripted, tone

# Fields that never change what a model writes, or that name a hosted tool.
HINTS = """
    access_programs background_options betas billing_policy cache_control container
    context_compression context_management continuation_id diagnostics fallback_credit_token
    fallbacks image inference_geo max_tool_calls mcp_servers metadata prediction prompt_cache_key
    prompt_cache_options prompt_cache_retention resumption routing_key safety_identifier
    server_timeout_minutes service_tier speed storage_routing store stream_options truncation user
    user_profile_id verbosity web_search_options workspace_id
"""


@pytest.mark.parametrize(
    ("official", "body", "refused"),
    [
        (Chat, ChatBody, chat.REFUSED),
        (Completions, CompletionBody, ()),
        (Responses, ResponsesBody, responses.REFUSED),
        (Messages, MessagesBody, messages.REFUSED),
    ],
)
def test_every_field_of_the_official_clients_has_its_kind(official, body, refused):
    assert (
        set(official.__annotations__) - {*body.__struct_fields__, *refused, *HINTS.split()} == set()
    )


@pytest.mark.parametrize("path", DIALECTS)
@pytest.mark.parametrize(
    "field", [{"ignore_eos": True}, {"guided_choice": ["a"]}, {"grammar": "r"}]
)
def test_an_engines_own_field_is_refused_by_one_that_lacks_it(path, field):
    with scripted() as (gateway, engine):
        assert f"`{next(iter(field))}`" in error_of(
            post(gateway, path, **field), 400, "invalid_request"
        )
        ok(post(gateway, path, ignore_eos=False, typical_p=1, grammar="", mirostat=0, novel=1))
    assert len(engine.requests) == 1


def test_it_reaches_one_that_has_it():
    capabilities = structs.replace(EVERYTHING, forward=frozenset({"*"}))
    with scripted(capabilities=capabilities) as (gateway, engine):
        ok(post(gateway, ignore_eos=True, novel=1))
    assert engine.requests[0].extra == {"ignore_eos": True, "novel": 1}


def test_other_names_and_spellings():
    schema, tools = {"type": "array"}, [function("a"), function("b")]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    with scripted() as (gateway, engine):
        for field in ({"json_schema": schema}, {"structured_outputs": {"json": schema}}):
            ok(post(gateway, n_predict=3, repeat_penalty=1.5, temperature="0.5", **field))
        ok(post(gateway, tools=tools, tool_choice=allowed))
        ok(post(gateway, tools=tools, tool_choice="any"))
        ok(post(gateway, MESSAGES, tools=[{"type": "bash_20250124", "name": "bash"}]))
    *formatted, limited, forced, shell = engine.requests
    for one in formatted:
        sampling = one.sampling.repetition_penalty, one.sampling.temperature
        assert (one.response_format.schema, one.max_tokens, sampling) == (schema, 3, (1.5, 0.5))
    assert ([tool.name for tool in limited.tools], limited.tool_choice.mode) == (["b"], "required")
    assert forced.tool_choice.mode == "required"
    assert "command" in shell.tools[0].parameters["properties"]


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [("gzip", gzip.compress), ("Deflate", zlib.compress), ("zstd", zstd.compress)],
)
def test_a_compressed_body_within_the_limit(encoding, compress):
    def send(size, cut=None, encoding=encoding):
        body = compress(json.dumps(BODIES[CHAT] | {"user": "a" * size}).encode())[:cut]
        return gateway.http.post(CHAT, content=body, headers={"content-encoding": encoding})

    with scripted(config={"limits": {"body": "1MiB"}}) as (gateway, _):
        ok(send(10**6))
        error_of(send(2**21), 413, "request_too_large")
        assert "whole" in error_of(send(9, cut=-9), 400, "invalid_request")
        assert "zstd" in error_of(send(9, encoding="br"), 400, "invalid_request")


@pytest.mark.parametrize(
    "path",
    [
        "/chat/completions",
        "/v1/v1/messages",
        "/v1/chat/completions/chat/completions",
        "/v1/api/chat",
    ],
)
def test_a_wrong_base_url_with_one_meaning(path):
    with scripted(config={"server": {"api_keys": ["k"]}}) as (gateway, _):
        codes = [
            gateway.http.post(path, json=BODIES[CHAT], headers={"x-api-key": k}).status_code
            for k in "kx"
        ]
    assert codes == [200, 401]


def test_a_response_is_whole():
    token = Logprob(b"Hi", -0.5, (Logprob(b"Ho", -1.0),))
    required = """
        id object created_at completed_at status incomplete_details model previous_response_id
        instructions output error tools tool_choice truncation parallel_tool_calls text top_p
        presence_penalty frequency_penalty top_logprobs temperature reasoning usage store metadata
        max_output_tokens max_tool_calls background service_tier safety_identifier prompt_cache_key
    """
    with scripted([ReasoningDelta("Hm."), TextDelta("Hi", (token,)), "!"]) as (gateway, engine):
        asked = {
            "include": ["message.output_text.logprobs"],
            "tools": [{"type": "function", "name": "f"}],
        }
        reply = ok(post(gateway, RESPONSES, **asked))
        assert post(gateway, RESPONSES, stream=True).text.endswith("data: [DONE]\n\n")
    response = Response.model_validate(reply)
    assert set(reply) == set(required.split())
    assert [request.logprobs for request in engine.requests] == [0, None]
    assert response.output[1].content[0].logprobs[0].top_logprobs[0].token == "Ho"
    assert response.usage.output_tokens_details.reasoning_tokens == 1


def test_other_replies_validate():
    with scripted(["Hi."]) as (gateway, _):
        listed = gateway.http.get("/v1/models")
        form = {"data": {"response_format": "verbose_json"}, "files": {"file": tone()}}
        assert TranscriptionVerbose.model_validate(ok(gateway.http.post(AUDIO, **form))).segments
    assert ModelInfo.model_validate(listed.json()["data"][0]).max_input_tokens == 4096
    assert listed.headers["request-id"] == listed.headers["x-request-id"]

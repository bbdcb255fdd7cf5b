"""The official clients search the web through the gateway and a real searx."""

import contextlib
import json

import anthropic
import httpx
import ollama
import openai
import pytest
from pydantic import TypeAdapter

from tests.api.support import anthropic_client, raw_gateway
from tests.prompting.support import QWEN3
from tests.servers.searx import PAGES, running_searx

pytestmark = pytest.mark.downloads
URLS = [url for url, _, _ in PAGES]
ANSWER = f"It is the capital, says [the atlas]({URLS[0]})."
ASKED = [{"role": "user", "content": "What is Oslo?"}]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def searching_model(job):
    if "<tool_response>" in job.text:
        return ANSWER
    call = {"name": "web_search", "arguments": {"query": "!!pg :fr oslo"}}
    return f"Let me look.\n<tool_call>\n{json.dumps(call)}\n</tool_call>"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searx")
    with (
        running_searx(folder) as url,
        raw_gateway(folder, searching_model, QWEN3, {"search": {"url": url}}) as pair,
    ):
        yield pair


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def strictly(kind, reply):
    return TypeAdapter(kind).validate_json(json.dumps(reply.to_dict()), strict=True)


@pytest.mark.parametrize("streams", [False, True])
def test_anthropics_client(served, closing, streams):
    gateway, engine = served
    client = closing(anthropic_client(gateway)).messages
    fields = {
        "model": "m",
        "max_tokens": 999,
        "tools": [SEARCH | {"blocked_domains": ["travel.test"]}],
    }
    if streams:
        for event in client.create(messages=ASKED, stream=True, **fields):
            strictly(anthropic.types.RawMessageStreamEvent, event)
        with client.stream(messages=ASKED, **fields) as stream:
            reply = stream.get_final_message()
    else:
        reply = strictly(anthropic.types.Message, client.create(messages=ASKED, **fields))
    _, use, result, answer = reply.content
    assert (use.type, use.input) == ("server_tool_use", {"query": "!!pg :fr oslo"})
    assert (result.tool_use_id, [one.url for one in result.content]) == (use.id, URLS[:2])
    (citation,) = answer.citations
    assert (answer.text, citation.url, citation.cited_text) == (ANSWER, URLS[0], PAGES[0][2])
    assert (reply.stop_reason, reply.usage.server_tool_use.web_search_requests) == ("end_turn", 1)
    searched = engine.jobs[-1].text
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == len(searched.encode())
    later = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "And?"}]
    client.create(messages=ASKED + later, **fields)
    assert engine.jobs[-1].text.startswith(searched[: searched.rindex("</tool_response>")])


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_openais_client(served, closing, streams, stored):
    gateway, engine = served
    client = closing(openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused")).responses
    tool = {"type": "web_search", "filters": {"allowed_domains": ["atlas.test/norway"]}}
    fields = {"model": "m", "tools": [tool], "include": ["web_search_call.action.sources"]}
    reply = client.create(input=ASKED, stream=streams, store=stored, **fields)
    if streams:
        events = [strictly(openai.types.responses.ResponseStreamEvent, one) for one in reply]
        kinds = [one.type.removeprefix("response.") for one in events]
        assert [kind for kind in kinds if "search" in kind or "annotation" in kind] == [
            *(f"web_search_call.{state}" for state in ("in_progress", "searching", "completed")),
            "output_text.annotation.added",
        ]
        reply = events[-1].response
    _, search, message = strictly(openai.types.responses.Response, reply).output
    assert (search.status, [one.url for one in search.action.sources]) == ("completed", URLS[:1])
    (citation,) = message.content[0].annotations
    assert ANSWER[citation.start_index : citation.end_index] == citation.url == URLS[0]
    searched, more = engine.jobs[-1].text, [{"role": "user", "content": "And?"}]
    if stored:
        later = client.create(input=more, previous_response_id=reply.id, **fields)
        assert "infermux_output" not in client.input_items.list(later.id).to_json()
    else:
        client.create(input=ASKED + [one.to_dict() for one in reply.output] + more, **fields)
    assert engine.jobs[-1].text.startswith(searched[: searched.rindex("</tool_response>")])


def test_ollamas_client(served, closing):
    """The client names ollama.com itself, so its transport is given only the gateway's address."""
    gateway = httpx.URL(served[0].url)

    class ToGateway(httpx.HTTPTransport):
        def handle_request(self, request):
            request.url = gateway.copy_with(raw_path=request.url.raw_path)
            request.headers["host"] = gateway.netloc.decode()
            return super().handle_request(request)

    transport = closing(ToGateway())
    client = ollama.Client(headers={"authorization": "Bearer unused"}, transport=transport)
    found = client.web_search("oslo", max_results=2).results
    assert [(one.url, one.title) for one in found] == [page[:2] for page in PAGES[:2]]
    assert client.web_search("bergen").results == []

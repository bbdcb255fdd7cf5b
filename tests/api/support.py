"""One small request for each route, and gateways on the raw engine."""

import contextlib
import json
import socket
from urllib.parse import urlsplit

import anthropic

from infermux.testing import run_gateway
from tests import assets
from tests.prompting.support import GEMMA
from tests.servers.raw import RawEngine, raw_variant

CHAT, RESPONSES, MESSAGES = DIALECTS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
COUNT, AUDIO = "/v1/messages/count_tokens", "/v1/audio/transcriptions"
SPEECH, IMAGES = "/v1/audio/speech", "/v1/images/generations"
HELLO = [{"role": "user", "content": "Hello."}]
BODIES = {
    CHAT: {"messages": HELLO},
    RESPONSES: {"input": "Hello."},
    MESSAGES: {"messages": HELLO},
    COUNT: {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello."},
    "/v1/embeddings": {"input": "Hello."},
    "/v1/rerank": {"query": "Hello.", "documents": ["Hello."]},
    SPEECH: {"input": "Hello."},
    IMAGES: {"prompt": "Hello."},
}
PATH = {
    "type": "object",
    "properties": {"path": {"type": "string"}},
    "required": ["path"],
    "additionalProperties": False,
}


def post(gateway, path=CHAT, headers=None, **fields):
    return gateway.http.post(path, json=BODIES[path] | fields, headers=headers)


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def function(name, parameters=PATH, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def streamed(gateway, path, **fields):
    response = post(gateway, path, stream=True, **fields)
    assert response.status_code == 200, response.text
    return list(events(response.text.split("\n")))


def anthropic_client(gateway, key="unused"):
    return anthropic.Anthropic(base_url=gateway.url, api_key=key, max_retries=0)


def connect(gateway):
    """The timeout only keeps a failing test from hanging."""
    return socket.create_connection(("127.0.0.1", urlsplit(gateway.url).port), timeout=60)


def gemma_call(name, path="a.txt"):
    return f'<|tool_call>call:{name}{{path:<|"|>{path}<|"|>}}<tool_call|>'


@contextlib.contextmanager
def raw_gateway(folder, write=lambda job: "Done.", template=GEMMA, config=None, **variant):
    """A gateway with one model, `m`, whose text goes through a real template and parser."""
    engine, file = RawEngine(write), folder / "template.jinja"
    file.write_text(assets.template(template))
    models = {"m": raw_variant(folder, str(file), **variant)}
    with run_gateway({"models": models, **(config or {})}, [engine]) as gateway:
        yield gateway, engine

"""What LM Studio, Docker Model Runner and hosted services say in ways of their own."""

import contextlib
import json

import pytest

from infermux.testing import run_gateway
from tests.support import error_of, http_server

CARD = {"id": "m", "dmr": {"context_window": 8192}}


@contextlib.contextmanager
def behind(*replies):
    """A model with one remote variant for each reply."""

    def handle(request):
        request.rfile.read(int(request.headers.get("content-length", 0)))
        reply = replies[int(request.path.split("/")[1])]
        request.answer(*((200, {"data": [CARD]}) if request.command == "GET" else reply))

    with http_server(handle) as url:
        variants = [{"source": f"{url}/{at}/v1", "spill": True} for at in range(len(replies))]
        with run_gateway({"models": {"m": {"variants": variants}}}) as gateway:
            yield gateway


def stream(*deltas):
    chunks = ({"choices": [{"delta": delta, "finish_reason": "stop"}]} for delta in deltas)
    return 200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


BUSY = 429, {"error": "Slow down."}, {"retry-after": 7}


def test_a_429_is_passed_on_unless_another_variant_can_serve():
    with behind(BUSY, (400, {"error": "prompt is too long"})) as gateway:
        refused = gateway.chat()
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "7")
    with behind(BUSY, stream({"content": "Hi."})) as gateway:
        assert gateway.chat().status_code == 200
        assert gateway.http.get("/v1/models/m").json()["context_length"] == 8192


@pytest.mark.parametrize(
    "message",
    [
        "Trying to keep the first 5000 tokens when context the overflows. However, the model is"
        " loaded with context length of only 4096 tokens, which is not enough.",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "Number of prompt tokens: 5000 exceeds model max length: 4096",
    ],
)
def test_overflow_in_other_words(message):
    with behind((400, {"error": message})) as gateway:
        error_of(gateway.chat(), 400, "context_length_exceeded")


def test_deltas_of_other_shapes():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    deltas = (
        {"content": [thought]},
        {"content": [{"type": "text", "text": "No"}]},
        {"refusal": "pe."},
    )
    with behind(stream(*deltas)) as gateway:
        message = gateway.chat().json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Nope.")


@pytest.mark.parametrize(
    ("architecture", "asked", "think"),
    [
        ("qwen3", {"enable_thinking": False}, False),
        ("qwen3", {"reasoning_effort": "high"}, True),
        ("gptoss", {"reasoning_effort": "xhigh"}, "high"),
        ("qwen3", {}, None),
    ],
)
def test_ollama_is_told_of_thinking_and_given_earlier_thoughts(architecture, asked, think):
    def handle(request):
        body = request.rfile.read(int(request.headers.get("content-length", 0)))
        if request.path == "/api/chat":
            sent.append(json.loads(body))
        request.answer(200, answers[request.path])

    call = {"function": {"name": "f", "arguments": {"a": 1}}}
    info = {"general.architecture": architecture}
    sent, answers = (
        [],
        {
            "/v1/models": {"data": [{"id": "m", "owned_by": "library"}]},
            "/api/show": {"capabilities": ["thinking", "tools"], "model_info": info},
            "/api/chat": {"message": {"thinking": "So.", "tool_calls": [call]}, "done": True},
        },
    )
    past = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call | {"id": "c"}]}
    messages = [past, {"role": "tool", "tool_call_id": "c", "content": "1"}]
    with (
        http_server(handle) as url,
        run_gateway({"models": {"m": {"source": f"{url}/v1"}}}) as gateway,
    ):
        (choice,) = gateway.chat(messages=messages, **asked).json()["choices"]
    own, result = sent[0]["messages"]
    assert (sent[0]["think"], own["thinking"], result["tool_name"]) == (think, "Hm.", "f")
    assert own["tool_calls"][0]["function"] == call["function"]
    assert (choice["finish_reason"], choice["message"]["reasoning_content"]) == (
        "tool_calls",
        "So.",
    )

"""The rest of the Responses API: stored responses, counting, compaction and the WebSocket."""

import json
import threading

import openai
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from infermux.sdk import Finish, Usage
from infermux.testing import wait_until
from tests.api.support import HELLO, RESPONSES, bearer, ok, post
from tests.support import error_of, scripted

KEYS = {"server": {"api_keys": ["one", "two", {"key": "slow", "requests_per_minute": 1}]}}


def strict(gateway):
    url = f"{gateway.url}/v1"
    return openai.OpenAI(
        base_url=url, api_key="one", max_retries=0, _strict_response_validation=True
    )


def texts(request):
    return [message.parts[0].text for message in request.messages]


def test_reading_listing_and_deleting():
    with scripted(["Hi."], config=KEYS) as (gateway, _), strict(gateway) as client:
        first = client.responses.create(model="m", input="One.")
        made = client.responses.create(model="m", input="Two.", previous_response_id=first.id)
        assert client.responses.retrieve(made.id) == made
        items = client.responses.input_items.list(made.id, limit=2)
        assert [item.content[0].text for item in items] == ["Two.", "Hi.", "One."]
        for method in ("GET", "DELETE"):
            theirs = gateway.http.request(method, f"{RESPONSES}/{made.id}", headers=bearer("two"))
            error_of(theirs, 404, "not_stored")
        client.responses.delete(made.id)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(made.id)
        with pytest.raises(openai.BadRequestError):
            client.responses.create(model="m", input="Three.", previous_response_id=made.id)
        assert client.responses.input_tokens.count(model="m", input="a " * 700).input_tokens > 300


def test_a_compacted_conversation_goes_on_from_its_summary():
    talk = [*HELLO, {"role": "assistant", "content": "A long reply."}]
    with scripted(["We said hello."]) as (gateway, engine):
        compacted = ok(gateway.http.post(f"{RESPONSES}/compact", json={"input": talk}))
        (item,) = ok(post(gateway, RESPONSES, input=[*talk, {"type": "compaction_trigger"}]))[
            "output"
        ]
        ok(post(gateway, RESPONSES, input=compacted["output"]))
    assert [one["type"] for one in compacted["output"]] == ["message", item["type"]]
    assert compacted["object"] == "response.compaction"
    assert "summary" in texts(engine.requests[0])[-1]
    assert texts(engine.requests[2]) == [
        "Hello.",
        "A summary of the conversation so far:\nWe said hello.",
    ]


def socket_of(gateway, key="one"):
    url = gateway.url.replace("http", "ws") + RESPONSES
    return connect(url, additional_headers=bearer(key), proxy=None)


def ask(socket, **fields):
    """The last event."""
    socket.send(json.dumps({"type": "response.create", "store": False} | fields))
    while (event := json.loads(socket.recv(60)))["type"] not in ("response.completed", "error"):
        pass
    return event


def test_a_websocket_goes_on_from_a_response_that_was_not_stored():
    with scripted(["Hi."], config=KEYS) as (gateway, engine), socket_of(gateway) as socket:
        warm = ask(socket, input="One.", generate=False)["response"]
        first = ask(socket, input="Two.", previous_response_id=warm["id"])["response"]
        lost = ask(socket, input="No.", previous_response_id=warm["id"])
        assert ask(socket, type="other")["error"]["param"] == "type"
        last = ask(socket, input="Three.", previous_response_id=first["id"])["response"]
    assert (warm["output"], last["previous_response_id"]) == ([], first["id"])
    assert (lost["status"], lost["error"]["code"]) == (400, "previous_response_not_found")
    assert texts(engine.requests[-1]) == ["One.", "Two.", "Hi.", "Three."]


def test_a_websocket_is_under_the_same_keys_and_limits_and_its_closing_stops_the_work():
    with scripted(["Hi."], config=KEYS) as (gateway, engine):
        with pytest.raises(InvalidStatus, match="401"), socket_of(gateway, "wrong"):
            pass
        with socket_of(gateway, "slow") as socket:
            assert [ask(socket, input="a").get("status") for _ in range(2)] == [None, 429]
        engine.script = ["Hi", threading.Event()]
        with socket_of(gateway) as socket:
            socket.send(json.dumps({"type": "response.create", "input": "a"}))
            wait_until(lambda: engine.active)
        wait_until(lambda: not engine.active)


def test_half_a_summary_is_an_error():
    with scripted(["Half", Finish("length", Usage(3, 1))]) as (gateway, _):
        reply = gateway.http.post(f"{RESPONSES}/compact", json={"input": "Hello."})
    assert "summary" in error_of(reply, 400, "invalid_request")

"""Priorities, from a key or a header to an engine and back."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from infermux.testing import wait_until
from tests.support import error_of, scripted, text_of

KEYS = [{"key": name, "priority": name} for name in ("low", "high")] + ["plain"]


def ask(gateway, text, priority=None, key=None, **fields):
    headers = {"x-infermux-priority": priority, "x-api-key": key}
    body = {"messages": [{"role": "user", "content": text}], **fields}
    headers = {name: value for name, value in headers.items() if value}
    return gateway.http.post("/v1/chat/completions", json=body, headers=headers)


def said(request):
    return request.messages[0].parts[0].text


def test_a_key_is_the_default_and_the_ceiling():
    config = {"server": {"api_keys": KEYS, "allow_anonymous": True}}
    cases = [
        ("low", None, "low"),
        ("low", "high", "low"),
        ("high", None, "high"),
        ("high", "Low", "low"),
        ("plain", "high", "normal"),
        (None, "high", "normal"),
    ]
    with scripted(["Hi."], config=config) as (gateway, engine):
        for key, asked, _ in cases:
            text_of(ask(gateway, "a", asked, key))
    assert [request.priority for request in engine.requests] == [case[2] for case in cases]


def test_with_no_keys_any_priority_may_be_asked_for_but_not_an_unknown_one():
    with scripted(["Hi."]) as (gateway, engine):
        text_of(ask(gateway, "a", "high"))
        assert "high, low, normal" in error_of(ask(gateway, "a", "urgent"), 400, "invalid_request")
    (request,) = engine.requests
    assert request.priority == request.relay["x-infermux-priority"] == "high"


@pytest.mark.parametrize("model", ["m", "other"])
def test_a_person_takes_the_slot_or_the_device_and_no_reply_is_lost_or_doubled(model):
    gate, variant = threading.Event(), {"engine": "scripted", "slots": 1, "memory": "60MiB"}
    config = {
        "models": dict.fromkeys(("m", "other"), variant),
        "devices": {"cpu": {"memory": "100MiB"}},
        "server": {"swap_grace": 0},
    }
    with scripted(config=config) as (gateway, engine), ThreadPoolExecutor(5) as pool:
        engine.script = lambda r: [said(r), *[gate] * (r.priority == "low"), " done"]
        batch = [pool.submit(ask, gateway, f"job {n}", "low", model="m") for n in range(5)]
        wait_until(lambda: gateway.metric("requests_waiting") == 4 and engine.active)
        assert text_of(ask(gateway, "person", model=model)) == "person done"
        gate.set()
        assert [text_of(job.result()) for job in batch] == [f"job {n} done" for n in range(5)]
        assert gateway.metric("preemptions_total") == 1
    assert said(engine.requests[0]) == said(engine.requests[2])


def test_a_stream_that_has_begun_is_left_to_end():
    gate = threading.Event()
    with scripted(variant={"slots": 1}) as (gateway, engine), ThreadPoolExecutor(1) as pool:
        engine.script = lambda r: ["one", *[gate] * (r.priority == "low"), " two"]
        gateway.http.headers["x-infermux-priority"] = "low"
        with gateway.stream() as chunks:
            texts = (chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
            assert next(filter(None, texts)) == "one"
            person = pool.submit(ask, gateway, "person", "normal")
            wait_until(lambda: gateway.metric("requests_waiting") == 1)
            gate.set()
            assert "".join(texts) == " two"
        assert text_of(person.result()) == "one two"
        assert gateway.metric("preemptions_total") == 0


def test_a_request_starts_again_only_three_times():
    gate = threading.Event()
    with scripted(variant={"slots": 1}) as (gateway, engine), ThreadPoolExecutor(2) as pool:
        engine.script = lambda r: [*[gate] * (r.priority == "low"), "done"]
        job = pool.submit(ask, gateway, "job", "low")
        for turn in range(3):
            wait_until(lambda turn=turn: len(engine.requests) == 2 * turn + 1)
            text_of(ask(gateway, "person"))
        wait_until(lambda: len(engine.requests) == 7)
        person = pool.submit(ask, gateway, "person")
        wait_until(lambda: gateway.metric("requests_waiting") == 1)
        gate.set()
        assert text_of(job.result()) == text_of(person.result()) == "done"
    assert len(engine.requests) == 8

"""Ollama's API, on a scripted engine."""

import base64
import contextlib
import json
import threading
from datetime import UTC, datetime, timedelta

import ollama
import pytest
from msgspec import structs

from infermux.sdk import (
    ContextLengthExceeded,
    EngineFailed,
    Media,
    ReasoningDelta,
    Sampling,
    ToolCall,
    ToolResult,
)
from infermux.testing import ScriptedEngine, run_gateway, wait_until
from infermux.testing.scripted import ScriptedModel
from tests.support import EVERYTHING, instances, picture, raw_post, scripted, text_of, write_gguf

HELLO = [{"role": "user", "content": "Hello."}]
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def client_of(gateway):
    return contextlib.closing(ollama.Client(gateway.url, trust_env=False))


def chat(gateway, **fields):
    body = {"model": "m", "messages": HELLO, "stream": False} | fields
    return gateway.http.post("/api/chat", json=body)


def test_a_stream_of_thought_text_and_calls():
    script = ReasoningDelta("Hm."), "Sure.", ToolCall("id1", "weather", '{"city": "Oslo"}')
    with scripted(script) as (gateway, engine), client_of(gateway) as client:
        lines = list(client.chat("m:latest", HELLO, tools=[WEATHER], think="high", stream=True))
        whole = client.chat("m", HELLO, tools=[WEATHER], think=False)
        raw = gateway.http.post("/api/chat", content=json.dumps({"messages": HELLO}))
    assert [(line.message.thinking, line.message.content, line.done) for line in lines] == [
        ("Hm.", "", False),
        (None, "Sure.", False),
        (None, "", False),
        (None, "", True),
    ]
    assert lines[2].message.tool_calls == whole.message.tool_calls
    assert whole.message.tool_calls[0].function.arguments == {"city": "Oslo"}
    assert (lines[-1].model, lines[-1].done_reason, lines[-1].eval_count) == ("m:latest", "stop", 1)
    assert [(r.thinking, r.reasoning_effort) for r in engine.requests[:2]] == [
        (None, "high"),
        (False, None),
    ]
    assert raw.headers["content-type"] == "application/x-ndjson"
    assert raw.text.endswith("}\n")


def test_options_images_and_formats():
    options = {"temperature": 0.5, "top_k": 40.0, "repeat_penalty": 1.1, "seed": -1, "top_p": None}
    options |= {"num_predict": -1, "stop": ["END"], "num_ctx": 16, "num_gpu": 0, "novel": 1}
    messages = [HELLO[0] | {"images": [base64.b64encode(picture()).decode()]}]
    with scripted(["{}"]) as (gateway, engine):
        chat(gateway, format="", options=None).raise_for_status()
        chat(gateway, messages=messages, options=options, format="json").raise_for_status()
        chat(gateway, format={"type": "array"}, options={"num_predict": 3}).raise_for_status()
    plain, full, last = engine.requests
    assert (plain.response_format, plain.sampling, len(engine.loads)) == (None, Sampling(), 1)
    assert full.sampling == Sampling(temperature=0.5, top_k=40, repetition_penalty=1.1)
    assert (full.max_tokens, full.stop, full.response_format.schema["type"]) == (
        None,
        ("END",),
        "object",
    )
    assert isinstance(full.messages[0].parts[0], Media)
    assert (last.max_tokens, last.response_format.schema) == (3, {"type": "array"})


def test_results_without_ids_find_their_calls():
    calls = [{"function": {"name": name, "arguments": {"n": 1}}} for name in "abc"]
    results = [{"role": "tool", "content": "x", **more} for more in ({"tool_name": "b"}, {}, {})]
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, *results]
    with scripted(["Hi."]) as (gateway, engine):
        chat(gateway, messages=messages).raise_for_status()
    parts = [part for message in engine.requests[0].messages for part in message.parts]
    names = {part.id: part.name for part in parts if hasattr(part, "arguments")}
    assert [names[part.call_id] for part in parts if isinstance(part, ToolResult)] == list("bac")


def test_generate_goes_on_from_its_context():
    with scripted(["Oslo \u2603"]) as (gateway, engine), client_of(gateway) as client:
        first = client.generate("m", "Where?", system="Be terse.")
        client.generate("m", "Why?", context=first.context)
        client.generate("m", "Why?", context=[1, 2, 3])
        assert client.generate("m", "1, 2,", raw=True).context is None
    _, second, foreign, raw = engine.requests
    said = [message.parts[0].text for message in second.messages]
    assert said == ["Be terse.", "Where?", "Oslo \u2603", "Why?"]
    assert "cannot be read here" in foreign.messages[0].parts[0].text
    assert raw.prompt == "1, 2,"


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("chat", {"model": "n", "messages": HELLO}, 404, "no model named 'n'"),
        ("chat", {"messages": HELLO, "format": "yaml"}, 400, "`format`"),
        ("chat", {"messages": HELLO, "keep_alive": "soon"}, 400, "`keep_alive`"),
        ("chat", {"messages": HELLO, "options": {"top_p": 7}}, 400, "`top_p`"),
        ("generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "`template`"),
        ("generate", {"prompt": "a", "raw": True, "system": "b"}, 400, "`system`"),
        ("generate", {"prompt": "a", "suffix": "b"}, 400, "tokenizer"),
        ("show", {"name": "n"}, 404, "no model named 'n'"),
        ("pull", {"model": "llama3.2"}, 404, "hf.co/"),
        ("copy", {"source": "m", "destination": "n"}, 400, "without a config file"),
        ("push", {}, 404, "no route"),
    ],
)
def test_an_error_is_one_string(path, body, status, words):
    with scripted(["Hi."]) as (gateway, _):
        response = gateway.http.post(f"/api/{path}", json=body)
    assert (response.status_code, words in response.json()["error"]) == (status, True)


def test_a_failure_within_a_stream_is_its_last_line():
    with scripted(["One", EngineFailed("It broke.")]) as (gateway, _), client_of(gateway) as client:
        lines = client.chat("m", HELLO, stream=True)
        assert next(lines).message.content == "One"
        with pytest.raises(ollama.ResponseError, match="It broke"):
            next(lines)


def test_loading_unloading_and_keep_alive():
    def left():
        (model,) = client.ps().models
        return model.expires_at - datetime.now(UTC)

    with scripted(["Hi."]) as (gateway, engine), client_of(gateway) as client:
        assert client.generate("m", keep_alive="1h30m").done_reason == "load"
        assert timedelta(minutes=60) < left() <= timedelta(minutes=90)
        for forever in (-1, "-1s"):
            client.chat("m", HELLO, keep_alive=forever)
            assert left() > timedelta(days=9999)
        assert client.chat("m", [], keep_alive=0).done_reason == "unload"
        assert not client.ps().models
        client.chat("m", HELLO, keep_alive="0s")
        wait_until(lambda: not instances(gateway))
    assert len(engine.loads) == 2


def test_a_pinned_model_is_not_stopped():
    with scripted(["Hi."], variant={"pinned": True}) as (gateway, _):
        chat(gateway, keep_alive=0).raise_for_status()
        assert "pinned" in chat(gateway, messages=[], keep_alive=0).json()["error"]
        assert list(instances(gateway)) == ["m"]


def test_an_input_that_is_too_long_is_cut_only_if_the_client_allows(monkeypatch):
    async def embed(model, task):
        if any(len(text) > 100 for text in task.inputs):
            raise ContextLengthExceeded("It is too long.")
        return await whole(model, task)

    whole = ScriptedModel.embed
    monkeypatch.setattr(ScriptedModel, "embed", embed)
    with scripted() as (gateway, engine), client_of(gateway) as client:
        found = client.embed("m", ["a", "b" * 500, "c"], dimensions=3).embeddings
        with pytest.raises(ollama.ResponseError, match="too long"):
            client.embed("m", "b" * 500, truncate=False)
        assert client.embeddings("m", "a").embedding[:2] == [1, 0]
    assert found == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    assert 90 <= len(engine.tasks[1].inputs[0]) <= 100


def test_listings_give_the_window_that_is_served(tmp_path):
    source = write_gguf(tmp_path / "m.gguf", context=131_072)
    models = {"m": {"source": str(source), "engine": "scripted", "context": 8192}}
    models["t:v1"] = {"from": "m", "system": "Hi", "defaults": {"stop": ["a b"], "max_tokens": 9}}
    engine = ScriptedEngine(capabilities=structs.replace(EVERYTHING, context=131_072))
    engine.formats = ("gguf",)
    with run_gateway({"models": models}, [engine]) as gateway, client_of(gateway) as client:
        listed, shown = client.list().models, client.show("t:v1")
        assert gateway.http.get("/").text == "Ollama is running"
        assert gateway.http.head("/api/tags").status_code == 200
    assert [(m.model, m.size) for m in listed] == [
        (name, source.stat().st_size) for name in ("m:latest", "t:v1")
    ]
    assert shown.modelinfo[shown.modelinfo["general.architecture"] + ".context_length"] == 8192
    parameters = [line.split(maxsplit=1) for line in shown.parameters.splitlines()]
    assert parameters == [["stop", '"a b"'], ["num_predict", "9"], ["num_ctx", "8192"]]
    assert shown.capabilities == ["completion", "tools", "vision"]
    assert not engine.loads


@contextlib.contextmanager
def editable(folder, more=""):
    (file := folder / "config.toml").write_text(
        f'{more}\n# Mine.\n[models.m]\nengine = "scripted"\n'
    )
    engine = ScriptedEngine(["Hi."], capabilities=EVERYTHING)
    engine.formats = ()
    with run_gateway(file, [engine]) as gateway, client_of(gateway) as client:
        yield gateway, client, engine, file


def test_create_copy_and_delete_change_the_config_at_once(tmp_path):
    system = 'Say "${HOME}" and $${HOME}.\n[models.evil]'
    with editable(tmp_path) as (gateway, client, engine, file):
        parameters = {"temperature": 0.5, "num_ctx": 4096}
        steps = client.create(
            "a", from_="m:latest", system=system, parameters=parameters, stream=True
        )
        assert [step.status.split(" (")[0] for step in steps] == [
            "not carried over: num_ctx 4096",
            "success",
        ]
        assert client.copy("a", "b:v2").status == client.delete("a:latest").status == "success"
        text_of(gateway.chat(model="b:v2"))
        assert [model.model for model in client.list().models] == ["m:latest", "b:v2"]
        with pytest.raises(ollama.ResponseError, match="already has 'm'"):
            client.copy("b:v2", "m")
        with pytest.raises(ollama.ResponseError, match="`template`"):
            client.create("c", from_="m", template="{{ .Prompt }}")
        client.delete("m"), client.delete("b:v2")
        assert not client.list().models
    (request,) = engine.requests
    assert (request.messages[0].parts[0].text, request.sampling.temperature) == (system, 0.5)
    assert "# Mine." in file.read_text()


@pytest.mark.parametrize("path", ["pull", "create", "copy", "delete", "/delete/"])
def test_a_change_needs_what_admin_needs(tmp_path, path):
    def status(**headers):
        method = "DELETE" if "delete" in path else "POST"
        return gateway.http.request(method, f"/api/{path}", json={}, headers=headers).status_code

    with editable(tmp_path, 'server = { api_keys = ["user"], admin_keys = ["root"] }') as (
        gateway,
        *_,
    ):
        assert [status(**{"x-api-key": key}) for key in ("", "user", "root")] == [401, 403, 400]
    with editable(tmp_path, 'server.allowed_origins = ["*"]') as (gateway, *_):
        assert status(origin="https://page.example") == status(host="host.docker.internal") == 403


def test_a_container_may_call_a_keyless_gateway_and_a_foreign_page_may_not():
    def status(**headers):
        body = json.dumps({"messages": HELLO})
        headers["content-type"] = "text/plain"
        return gateway.http.post("/api/chat", content=body, headers=headers).status_code

    with scripted(["Hi."]) as (gateway, _):
        assert status(host="host.docker.internal:11434") == 200
        assert status(origin="https://page.example") == status(origin="null") == 403
        assert status(host="page.example") == 403


def test_a_copy_keeps_what_its_original_had(tmp_path):
    def systems():
        return [
            gateway.http.post("/api/show", json={"model": n}).json().get("system") for n in "mab"
        ]

    with editable(tmp_path) as (gateway, client, *_):
        client.create("a", from_="m", system="Old."), client.copy("a", "b")
        client.create("a", from_="m", system="New.")
        assert systems() == [None, "New.", "Old."]
        client.copy("m", "a"), client.create("m", from_="m", system="Own.")
        assert systems() == ["Own.", None, "Old."]
        client.copy("b", "a")
        assert systems() == ["Own.", "Old.", "Old."]


def test_a_load_whose_client_has_left_leaves_the_queue():
    gate = threading.Event()
    with scripted(["a", gate], variant={"slots": 1}) as (gateway, _), gateway.stream():
        with raw_post(gateway, {"model": "m"}, "/api/generate"):
            wait_until(lambda: gateway.metric("requests_waiting") == 1)
        wait_until(lambda: gateway.metric("requests_waiting") == 0)
        assert gateway.metric("requests_total", outcome="cancelled") == 1

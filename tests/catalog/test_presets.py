"""Other names, system prompts and defaults for the same loaded weights."""

import pytest

from infermux.config.load import parse_config
from infermux.core.errors import ConfigError
from infermux.sdk import Message, Text
from tests.support import error_of, instances, scripted, text_of

MODELS = {
    "m": {"engine": "scripted", "system": "Be kind.", "defaults": {"top_k": 5, "top_p": 0.5}},
    "terse": {
        "from": "M:latest",
        "system": "Be terse.",
        "aliases": ["short"],
        "defaults": {"temperature": 0.25, "top_k": 9, "max_tokens": 7, "stop": "END"},
    },
    "cold": {"from": "short", "defaults": {"temperature": 0}},
    "bare": {"from": "m", "system": ""},
}


def test_presets_share_one_instance_and_inherit():
    with scripted(["Hi."], config={"models": MODELS}) as (gateway, engine):
        names = [
            gateway.chat(model=name).json()["model"] for name in ("m", "short", "cold", "bare")
        ]
        listed = [card["id"] for card in gateway.http.get("/v1/models").json()["data"]]
        assert list(instances(gateway)) == ["m"]
    assert names == listed == list(MODELS)
    assert len(engine.loads) == 1
    found = [
        (r.messages[0].parts[0].text, r.sampling.temperature, r.sampling.top_k, r.sampling.top_p)
        for r in engine.requests
    ]
    assert found == [
        ("Be kind.", None, 5, 0.5),
        ("Be terse.", 0.25, 9, 0.5),
        ("Be terse.", 0, 9, 0.5),
        ("Hello.", None, 5, 0.5),
    ]
    assert (engine.requests[2].max_tokens, engine.requests[2].stop) == (7, ("END",))


def test_a_request_comes_before_its_preset():
    messages = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "Hello."}]
    with scripted(["Hi."], config={"models": MODELS}) as (gateway, engine):
        text_of(gateway.chat(model="terse", messages=messages, temperature=1, max_tokens=3))
    (request,) = engine.requests
    assert request.messages[:-1] == (Message("system", (Text("Mine."),)),)
    assert (request.sampling.temperature, request.max_tokens) == (1, 3)


@pytest.mark.parametrize(
    ("asked", "found"),
    [("m:latest", "m"), ("M:LATEST", "m"), ("x", "x:latest"), ("y", "y"), ("y:latest", "y:latest")],
)
def test_latest_is_the_bare_name_unless_both_are_models(asked, found):
    models = dict.fromkeys(("m", "x:latest", "y", "y:latest"), {"engine": "scripted"})  # noqa: RUF024
    body = {"model": asked, "max_tokens": 5, "messages": [{"role": "user", "content": "a"}]}
    with scripted(["Hi."], config={"models": models}) as (gateway, engine):
        for path in ("/v1/chat/completions", "/v1/messages", "/api/chat"):
            gateway.http.post(path, json=body).raise_for_status()
    assert {request.model for request in engine.requests} == {found}


def test_a_key_may_be_held_to_a_preset():
    config = {"models": MODELS, "server": {"api_keys": [{"key": "k", "models": ["terse"]}]}}
    with scripted(["Hi."], config=config) as (gateway, _):
        gateway.http.headers["x-api-key"] = "k"
        text_of(gateway.chat(model="short"))
        error_of(gateway.chat(model="m"), 403, "forbidden")
        for path in ("/api/tags", "/api/ps"):
            assert [m["name"] for m in gateway.http.get(path).json()["models"]] == ["terse:latest"]


def test_an_adapter_that_the_engine_cannot_apply_fails_only_its_own_names():
    models = MODELS | {"tuned": {"from": "m", "adapter": "a.gguf"}}
    models["own"] = {"engine": "scripted", "adapter": "a.gguf"}
    with scripted(["Hi."], config={"models": models}) as (gateway, engine):
        assert "no `adapter`" in error_of(gateway.chat(model="tuned"), 400, "invalid_request")
        assert "no `adapter`" in error_of(gateway.chat(model="own"), 400, "invalid_model")
        text_of(gateway.chat(model="m"))
    assert engine.loads[0][0].adapters == ()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"from": "mm"}, "Did you mean 'm'"),
        ({"from": "p"}, "circle"),
        ({"from": "m", "context": 99}, "models.p.context: a preset shares"),
        ({"from": "m", "aliases": ["M"]}, "also names"),
    ],
)
def test_a_wrong_preset(table, message):
    with pytest.raises(ConfigError, match=message):
        parse_config({"models": {"m": {"source": "a/b"}, "p": table}})

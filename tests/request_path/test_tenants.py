"""What one key can learn of another's prompts, and what `n` costs it."""

import contextlib
import json

import pytest
from msgspec import structs

from infermux.sdk import Finish, Usage
from infermux.testing import run_gateway
from tests.api.support import CHAT, IMAGES, bearer, ok, post
from tests.support import EVERYTHING, error_of, http_server, picture, scripted

GROUPS = {"a": None, "b": None, "c": "team", "d": "Team", "e": ""}
KEYS = [{"key": k} | ({} if g is None else {"cache_group": g}) for k, g in GROUPS.items()]
SERVER = {"server": {"api_keys": KEYS, "allow_anonymous": True}}
CACHED = ["Hi", Finish("stop", Usage(9, 1, 8))]


def cached(gateway, key, **headers):
    usage = ok(post(gateway, CHAT, bearer(key) | headers))["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_each_key_or_group_has_a_salt_and_a_home_that_outlive_a_restart():
    runs = []
    for _ in range(2):
        with scripted(config=SERVER) as (gateway, engine):
            for key in (*GROUPS, "nobody"):
                cached(gateway, key)
        runs.append([(r.cache_salt, r.relay["x-infermux-conversation"]) for r in engine.requests])
    assert runs[0] == runs[1]
    for a, b, c, d, e, nobody in zip(*runs[0], strict=True):
        assert (len({a, b, c, e}), c, e) == (4, d, nobody)
    assert runs[0][-1][0] == ""


def test_a_header_can_only_divide_a_cache_further():
    with scripted(config=SERVER) as (gateway, engine):
        cached(gateway, "a")
        stolen = {"x-infermux-cache-salt": engine.requests[0].cache_salt}
        for key in ("a", "b", "nobody"):
            cached(gateway, key, **stolen)
    assert len({request.cache_salt for request in engine.requests}) == 4


@pytest.mark.parametrize(
    ("config", "salts", "told"),
    [
        ({}, False, 8),
        ({"server": {"api_keys": ["a"]}}, False, 8),
        (SERVER, False, 0),
        (SERVER, True, 8),
    ],
)
def test_an_engine_that_takes_no_salt_tells_no_counts_among_several(config, salts, told):
    able = structs.replace(EVERYTHING, salts_cache=salts)
    with scripted(CACHED, config=config, capabilities=able) as (gateway, _):
        assert [cached(gateway, key) for key in "aa"] == [told, told]


def test_a_gateway_behind_this_one_keeps_its_keys_apart():
    able = structs.replace(EVERYTHING, salts_cache=True)
    with (
        scripted(CACHED, capabilities=able) as (far, engine),
        run_gateway(SERVER | {"models": {"m": {"source": f"{far.url}/v1"}}}) as near,
    ):
        assert [cached(near, key) for key in "aba"] == [8, 8, 8]
    a, b, again = (request.cache_salt for request in engine.requests)
    assert a == again != b


@pytest.mark.parametrize("maker", ["vllm", "someone"])
def test_vllm_is_given_its_own_salt(maker):
    salts = []

    def handle(request):
        if request.command == "GET":
            return request.answer(200, {"data": [{"id": "m", "owned_by": maker}]})
        body = json.loads(request.rfile.read(int(request.headers["content-length"])))
        salts.append(body.get("cache_salt"))
        return request.answer(200, b'data: {"choices": [{"finish_reason": "stop"}]}\n\n')

    with (
        http_server(handle) as url,
        run_gateway(SERVER | {"models": {"m": {"source": url}}}) as near,
    ):
        for key in "aba":
            cached(near, key)
    assert len(set(salts)) == (2 if maker == "vllm" else 1)


def test_a_link_is_fetched_again_for_another_key():
    fetches = []
    media = {"media": {"allowed_domains": ["127.0.0.1"], "allowed_networks": ["127.0.0.1/32"]}}
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(
            http_server(lambda r: fetches.append(r) or r.answer(200, picture()))
        )
        gateway, _ = stack.enter_context(scripted(config=SERVER | media))
        turn = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        counts = []
        for key in "aabcd":
            ok(post(gateway, CHAT, bearer(key), messages=[turn]))
            counts.append(len(fetches))
    assert counts == [1, 1, 2, 3, 3]


@pytest.mark.parametrize("path", [CHAT, IMAGES])
def test_each_choice_counts_against_the_rate(path, monkeypatch):
    monkeypatch.setattr(
        "infermux.api.http.throttling.time", type("Stopped", (), {"monotonic": int})
    )
    server = {"server": {"api_keys": [{"key": "a", "requests_per_minute": 8}]}}
    with scripted(["Hi"], config=server) as (gateway, _):
        assert "Lower `n`" in error_of(post(gateway, path, bearer("a"), n=9), 429, "rate_limited")
        ok(post(gateway, path, bearer("a"), n=5))
        assert "counts as 4" in error_of(post(gateway, path, bearer("a"), n=4), 429, "rate_limited")
        ok(post(gateway, path, bearer("a"), n=3))
        error_of(post(gateway, path, bearer("a")), 429, "rate_limited")

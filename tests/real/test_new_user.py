"""A first run in a fresh environment with no compiler, and SmolLM3 calling tools."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from tests import assets
from tests.assets import llama_cpp
from tests.engines.test_install import base_install, first_request, from_wheel
from tests.engines.variants import ENGINES
from tests.real import tool_loops
from tests.servers.releases import serving_releases
from tests.support import config_file, instances, serving, text_of

MODEL = "SmolLM3-3B"
CASES = list(itertools.product(tool_loops.CLIENTS, ("streamed", "whole"), ("thinking", "direct")))


class User(NamedTuple):
    command: list
    env: dict


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """PATH has only the environment's own programs. The hub's cache is the one thing shared."""
    folder = tmp_path_factory.mktemp("new-user")
    programs, archive = base_install(folder, from_wheel), llama_cpp.release_archive()
    # The stand-in's archive was compiled here, so its checksum takes the published one's place.
    (pins,) = programs.parent.glob("lib/*/site-packages/infermux_plugins/*/checksums.toml")
    pins.write_text(f'"{archive.name}" = "{llama_cpp.sha256(archive)}"')
    env = {"PATH": str(programs), "INFERMUX_HOME": str(folder / "home")}
    env["XDG_CONFIG_HOME"] = str(folder / "config")
    with serving_releases() as releases:
        releases.publish(llama_cpp.TAG, archive)
        site = {"INFERMUX_GITHUB_URL": releases.url}
        assets.run(programs / "infermux", "engines", "install", "llamacpp", env=env | site)
    yield User([programs / "infermux"], env)
    assert not list(folder.rglob("torch-*.dist-info"))
    shutil.rmtree(folder)


@pytest.fixture(scope="module", params=ENGINES)
def gateway(request, user, tmp_path_factory):
    """llamacpp needs no config, since it is the default."""
    arguments = [assets.SMOLLM3]
    if request.param != "llamacpp":
        models = {MODEL: {"source": assets.SMOLLM3, "engine": request.param, "preload": True}}
        arguments = ["--config", config_file(tmp_path_factory.mktemp("config"), models)]
    with serving(*arguments, command=user.command, env=user.env) as (running, _):
        running.http.timeout = 3600
        assert instances(running)[MODEL]["engine"] == request.param
        yield running


@pytest.fixture(scope="module")
def loops(gateway):
    """Four run at a time, which on a CPU takes half as long as one after another."""

    def run(client, delivery, mode):
        options = {"stream": delivery == "streamed", "thinking": mode == "thinking"}
        return tool_loops.CLIENTS[client](gateway, MODEL, **options)

    with ThreadPoolExecutor(4) as pool:
        return {case: pool.submit(run, *case) for case in sorted(CASES, key=lambda case: case[2])}


def test_a_first_question(gateway):
    body = json.loads(first_request(MODEL))
    if instances(gateway)[MODEL]["engine"] != "llamacpp":
        # A thought takes a minute on a CPU, so only the default engine has one.
        body["reasoning_effort"] = "none"
    reply = gateway.http.post("/v1/chat/completions", json=body)
    assert "Paris" in text_of(reply)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_a_tool_loop(loops, case):
    calling, answering = loops[case].result()
    assert calling.calls == [(tool_loops.NAME, {"city": "Oslo"})]
    assert answering.calls == []
    assert "17" in answering.text
    assert "<" not in calling.text + answering.text
    assert bool(calling.thought or answering.thought) == (case[2] == "thinking")


def test_a_required_call_is_made_where_none_is_needed(gateway):
    asked = {"tools": [tool_loops.FUNCTION], "tool_choice": "required", "reasoning_effort": "none"}
    reply = gateway.chat("Say hello.", model=MODEL, temperature=0, max_tokens=80, **asked)
    (call,) = reply.raise_for_status().json()["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == tool_loops.NAME
    assert "city" in json.loads(call["function"]["arguments"])


def test_a_conversation_survives_a_swap(gateway):
    """The model is unloaded between the turns, as another model's load would have it."""
    notes = " ".join(f"Shelf {n} holds box {n + 100}." for n in range(20))
    messages = [{"role": "user", "content": f"The password is tulip. {notes} Say OK."}]
    asked = {"model": MODEL, "messages": messages, "reasoning_effort": "none", "temperature": 0}
    first = gateway.http.post("/v1/chat/completions", json=asked | {"max_tokens": 4})
    messages.append({"role": "assistant", "content": text_of(first)})
    messages.append({"role": "user", "content": "What is the password?"})
    gateway.http.post("/admin/unload", json={"model": MODEL}).raise_for_status()
    assert not instances(gateway)
    second = gateway.http.post("/v1/chat/completions", json=asked | {"max_tokens": 16})
    assert "tulip" in text_of(second).lower()
    cached = second.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= first.json()["usage"]["prompt_tokens"] - 8

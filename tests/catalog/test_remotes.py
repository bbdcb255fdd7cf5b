"""Gateways in front of gateways: loss and return, discovery, affinity and loops."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from infermux.cli import cli
from infermux.core.errors import ConfigError
from infermux.testing import ScriptedEngine, run_gateway, wait_until
from tests.runtime.test_supervisor import toy
from tests.support import (
    config_file,
    error_of,
    free_port,
    http_server,
    instances,
    scripted,
    serving,
    text_of,
)

OFTEN = {"probe_interval": "20ms"}


def at(port, name, **more):
    options = {"model": "m", "health_interval": "20ms"}
    return {"name": name, "source": f"http://127.0.0.1:{port}/v1", "options": options, **more}


def port_of(gateway):
    return gateway.url.rpartition(":")[2]


def variant_of(gateway, text="Hello.", **fields):
    response = gateway.chat(text, **fields)
    assert response.status_code == 200, response.text
    return response.headers["x-infermux-variant"]


@pytest.mark.slow
def test_service_goes_on_through_the_loss_and_return_of_a_gateway(tmp_path):
    port, far = free_port(), config_file(tmp_path, {"m": toy()})
    models = {"m": {"variants": [at(port, "far"), {"name": "near", "engine": "scripted"}]}}
    with run_gateway({"models": models, "server": OFTEN}, [ScriptedEngine()]) as near:
        assert variant_of(near) == "near"
        for _ in range(2):
            with serving("--config", far, "--port", port):
                wait_until(lambda: variant_of(near) == "far")
            assert [variant_of(near) for _ in range(5)] == ["near"] * 5
            wait_until(lambda: near.metric("model_loaded", variant="far") == 0)


def test_a_health_check_notices_the_loss_with_no_request():
    with contextlib.ExitStack() as stack:
        far, _ = stack.enter_context(scripted())
        with run_gateway({"models": {"m": at(port_of(far), "far", preload=True)}}) as near:
            wait_until(lambda: near.metric("model_loaded") == 1)
            stack.close()
            wait_until(lambda: not instances(near))
            assert "can be reached" in error_of(near.chat(), 502, "engine_failed")


def test_a_full_server_spills_to_the_next_and_conversations_stay_where_they_went():
    gate = threading.Event()

    def script(request):
        return ["a", gate] if request.messages[0].parts[0].text == "long" else ["a"]

    with scripted(script) as (one, _), scripted(script) as (two, engine):
        variants = [at(port_of(one), "one", slots=1), at(port_of(two), "two", slots=1, spill=True)]
        with run_gateway({"models": {"m": {"variants": variants}}}) as near:
            assert variant_of(near, "first") == "one"
            with near.stream("long"):
                assert variant_of(near, "second") == "two"
            gate.set()
            wait_until(lambda: near.metric("requests_running") == 0)
            turns = [{"role": role, "content": "second"} for role in ("user", "assistant", "user")]
            assert variant_of(near, messages=turns) == "two"
            assert [variant_of(near, text) for text in ("first", "third")] == ["one", "one"]
    assert len(engine.requests) == 2


@pytest.mark.parametrize("first_is_local", [False, True])
@pytest.mark.parametrize("spill", [False, True])
def test_a_later_server_gets_a_busy_variants_prompts_only_with_spill(first_is_local, spill):
    gate = threading.Event()
    with scripted(["a", gate]) as (own, _), scripted(["paid"]) as (paid, paid_engine):
        first = {"engine": "scripted"} if first_is_local else at(port_of(own), "own")
        variants = [first | {"slots": 1, "name": "own"}, at(port_of(paid), "paid", spill=spill)]
        config = {"models": {"m": {"variants": variants, "preload": True}}}
        with (
            run_gateway(config, [ScriptedEngine(["a", gate])]) as near,
            ThreadPoolExecutor() as pool,
        ):
            wait_until(lambda: near.http.get("/ready").is_success)
            replies = [pool.submit(variant_of, near, f"Number {n}.") for n in range(3)]
            if spill:
                wait_until(lambda: len(paid_engine.requests) == 2)
            else:
                wait_until(lambda: near.metric("requests_running") == 1)
                wait_until(lambda: near.metric("requests_waiting") == 2)
            gate.set()
            served = sorted(reply.result() for reply in replies)
    assert served == (["own", "paid", "paid"] if spill else ["own"] * 3)


@pytest.mark.parametrize(
    ("code", "spill", "status"),
    [("queue_full", False, 429), ("queue_full", True, 200), ("insufficient_quota", False, 200)],
)
def test_a_server_that_says_it_is_busy_is_not_one_that_cannot_serve(code, spill, status):
    def answer(request):
        body = request.rfile.read(int(request.headers.get("content-length", 0)))
        request.answer(*((429, {"error": {"code": code}}) if body else (200, {"data": []})))

    with http_server(answer) as url, scripted() as (paid, _):
        variants = [at(url.rpartition(":")[2], "own"), at(port_of(paid), "paid", spill=spill)]
        with run_gateway({"models": {"m": {"variants": variants}}}) as near:
            assert [near.chat().status_code for _ in range(2)] == [status] * 2


def test_a_wildcard_of_a_remote_models_preset_wins_too():
    models = {name: {"engine": "scripted"} for name in ("qwen", "claude-sonnet-4")}
    with scripted(config={"models": models}) as (far, engine):
        config = {"models": {"coder": {"from": "qwen", "aliases": ["claude-*"]}}}
        with run_gateway(config | {"remotes": {"box": {"source": f"{far.url}/v1"}}}) as near:
            wait_until(lambda: near.chat(model="claude-sonnet-4").is_success)
    assert [request.model for request in engine.requests] == ["qwen"]


def test_no_name_that_the_config_has_goes_to_a_remote(tmp_path):
    theirs = ("m:latest", "claude-sonnet-4", "down", "PIRATE:latest", "only-there")
    far_engine, far_models = ScriptedEngine(["far"]), {n: {"engine": "scripted"} for n in theirs}
    engines = ScriptedEngine(["near"]), ScriptedEngine(name="down", loading=[RuntimeError("no")])
    models = {"m": {"engine": "scripted", "aliases": ["claude-*"]}, "down": {"engine": "down"}}
    with run_gateway({"models": far_models}, [far_engine]) as far:
        config = {"models": models | {"pirate": {"from": "m"}}}
        config["remotes"] = {"attic": {"source": f"{far.url}/v1"}}
        with run_gateway(config, engines) as near:
            wait_until(lambda: near.chat(model="only-there").is_success)
            for name in ("m:latest", "claude-sonnet-4", "pirate:latest"):
                assert text_of(near.chat(model=name)) == "near"
            error_of(near.chat(model="down"), 502, "engine_failed")
        assert [request.model for request in far_engine.requests] == ["only-there"]
        variants = [at(9, "first"), at(9, "second"), at(9, "third", spill=False)]
        file = config_file(tmp_path, {"down": {"variants": variants}}, remotes=config["remotes"])
        said = " ".join(CliRunner().invoke(cli, ["check", "--config", str(file)]).output.split())
    assert "models.down.variants[1] is used only when" in said
    assert "variants[2] is used" not in said
    assert "remotes.attic lists down, which" in said


@pytest.mark.slow
def test_a_remotes_models_come_and_go(tmp_path):
    def offer(*names):
        return config_file(tmp_path, {name: {"engine": "scripted"} for name in names})

    def listed():
        return [card["id"] for card in near.http.get("/v1/models").json()["data"]]

    with run_gateway(offer("qwen", "m", "private"), [ScriptedEngine(["far"])]) as far:
        config = {
            "server": OFTEN,
            "models": {"M": {"engine": "scripted"}},
            "remotes": {"attic": {"source": f"{far.url}/v1", "only": ["q*", "m"]}},
        }
        with run_gateway(config, [ScriptedEngine([RuntimeError("broken")])]) as near:
            wait_until(lambda: listed() == ["M", "qwen"])
            assert variant_of(near, model="qwen") == "attic"
            error_of(near.chat(model="m"), 502, "engine_failed")
            offer("qwq", "m")
            wait_until(lambda: listed() == ["M", "qwq"])
            assert text_of(near.chat(model="qwq")) == "far"


@pytest.mark.slow
def test_gateways_that_name_each_other_do_not_loop(tmp_path):
    ports = free_port(), free_port()
    with contextlib.ExitStack() as stack:
        gateways = []
        for name, own, other in zip("ab", ports, ports[::-1], strict=True):
            (folder := tmp_path / name).mkdir()
            backed = at(other, "other") | {"options": {"model": "backed"}}
            models = {
                "m": at(other, "other"),
                "backed": {"variants": [backed, toy(name="own")] if name == "b" else [backed]},
            }
            remotes = {"peer": {"source": backed["source"], "prefix": "peer/"}}
            config = config_file(folder, models, remotes=remotes, server=OFTEN)
            gateways.append(stack.enter_context(serving("--config", config, "--port", own))[0])
        first = gateways[0]
        wait_until(lambda: first.chat(model="m").status_code != 502)
        assert "leads back here" in error_of(first.chat(model="m"), 400, "loop_detected")
        wait_until(lambda: first.chat(model="backed").status_code == 200)
        wait_until(lambda: len(first.http.get("/v1/models").json()["data"]) > 2)
        names = [card["id"] for card in first.http.get("/v1/models").json()["data"]]
        assert names == ["m", "backed", "peer/backed", "peer/m"]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"source": "org/name"}, "remotes.x.source"),
        ({"source": "http://127.0.0.1:9/v1", "options": {"apikey": "k"}}, "'api_key'"),
        ({"source": "http://127.0.0.1:9/v1", "options": {"model": "m"}}, "Use `only`"),
    ],
)
def test_a_wrong_remote_is_a_config_error(table, words):
    with pytest.raises(ConfigError, match=words), run_gateway({"remotes": {"x": table}}):
        pass

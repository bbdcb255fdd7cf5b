"""Why a request failed or was slow, what is under way, and cancelling it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from structlog.testing import CapturingLogger

from infermux.sdk import Build, Device, EngineFailed, InvalidRequest, quote
from infermux.testing import ScriptedEngine, ScriptedProbe, run_gateway, wait_until
from tests.api.support import ok
from tests.assets import shapes
from tests.support import error_of, instances, scripted, text_of


def report(gateway, name="requests"):
    return ok(gateway.http.get(f"/admin/{name}"))


def phases(gateway):
    return [one["phase"] for one in report(gateway, "running")]


def cancel(gateway, **target):
    return gateway.http.post("/admin/cancel", json=target)


def test_a_failure_has_the_name_and_the_message_in_the_list_and_the_log(monkeypatch):
    failure = EngineFailed("The weights are upside down.", "Turn them over.")
    monkeypatch.setattr("infermux.control_plane.gateway.log", log := CapturingLogger())
    with scripted(loading=[0.01, failure]) as (gateway, _):
        said = [gateway.chat(model=name).json()["error"]["message"] for name in ("M", "gpt-9")]
        wait_until(lambda: len(report(gateway)) == 2)
        unknown, failed = report(gateway)
    expected = [("M", said[0]), ("gpt-9", said[1])]
    assert [(one["asked"], one["message"]) for one in (failed, unknown)] == expected
    assert [(one["asked"], one["message"]) for _, _, one in log.calls] == expected
    assert "Turn them over." in failed["message"]
    assert failed["load_seconds"] > 0


@pytest.mark.parametrize("kind", [InvalidRequest, EngineFailed])
@pytest.mark.parametrize(
    "prompt", ["secret", "my secret plan", 'it\'s a "secret"', "secret " * 2000], ids=len
)
def test_what_an_error_quotes_of_the_prompt_is_not_kept(kind, prompt):
    error = kind(f"The model's server choked on {quote(prompt, 9000)}.", "Try 'json'.")
    with scripted([error]) as (gateway, _):
        assert "secret" in gateway.chat(prompt).text
        wait_until(lambda: report(gateway))
        assert report(gateway)[0]["message"].startswith("The model's server choked on '...'")
        assert "secret" not in str(report(gateway))


def test_a_known_diagnosis_is_kept():
    with scripted([EngineFailed(f"It said {quote('CUDA out of memory at: my plan')}.")]) as (
        gateway,
        _,
    ):
        gateway.chat()
        wait_until(lambda: report(gateway))
        assert report(gateway)[0]["message"] == "It said '... CUDA out of memory ...'."


class Installable(ScriptedEngine):
    async def refuses(self, device):
        return "run `infermux engines install scripted`." if device.kind == "cuda" else None

    def builds(self, devices):
        return [Build(engine=self.name, label="for CUDA", kinds=("cuda",), size=1)]


@pytest.mark.parametrize("variant", [{"devices": ["cuda"]}, {"memory": "2GiB"}])
def test_a_refusal_names_the_install_command_for_an_idle_card_once(variant, tmp_path):
    engine = Installable()
    engine.formats, engine.device_kinds = ("gguf",), ("cuda", "cpu")
    probe = ScriptedProbe(Device(id="cpu", memory=2**30), Device(id="cuda:0", memory=2**34))
    source = str(shapes.gemma4_e2b(tmp_path / "m.gguf"))
    config = {"models": {"m": {"engine": "scripted", "source": source} | variant}}
    with run_gateway(config, [engine, probe], installed=False) as gateway:
        assert gateway.chat().text.count("infermux engines install") == 1


def test_only_a_request_that_a_later_variant_served_is_rerouted():
    engines = [ScriptedEngine(name="bad", loading=[EngineFailed("No.")]), ScriptedEngine(["Hi."])]
    models = {
        "m": {"variants": [{"engine": "bad"}, {"engine": "scripted"}]},
        "b": {"engine": "bad"},
    }
    with run_gateway({"models": models | {"s": {"engine": "scripted"}}}, engines) as gateway:
        for model in "mbs":
            gateway.chat(model=model)
        wait_until(lambda: len(report(gateway)) == 3)
        assert [one["model"] for one in report(gateway) if one["rerouted"]] == ["m"]


def test_requests_are_listed_by_phase_and_can_be_cancelled():
    loaded, begun = threading.Event(), threading.Event()
    script = [begun, "Once ", threading.Event()]
    with (
        scripted(script, loading=[loaded], variant={"slots": 1}) as (gateway, engine),
        ThreadPoolExecutor() as pool,
    ):
        first = pool.submit(gateway.chat, stream=True)
        wait_until(lambda: phases(gateway) == ["load"])
        loaded.set()
        wait_until(lambda: phases(gateway) == ["prefill"])
        begun.set()
        second = pool.submit(gateway.chat)
        wait_until(lambda: phases(gateway) == ["decode", "queue"])
        running, waiting = (one["id"] for one in report(gateway, "running"))
        ok(cancel(gateway, request=waiting))
        error_of(second.result(), 499, "cancelled")
        ok(cancel(gateway, request=running))
        assert '"code":"cancelled"' in first.result().text
        wait_until(lambda: not (phases(gateway) or engine.active))
        error_of(cancel(gateway, request=running), 404, "not_stored")
        error_of(cancel(gateway), 400, "invalid_request")


def test_cancelling_a_load_ends_all_who_wait_for_it():
    loaded = threading.Event()
    with scripted(["Hi."], loading=[loaded]) as (gateway, engine), ThreadPoolExecutor() as pool:
        waiting = [pool.submit(gateway.http.post, "/admin/load", json={"model": "m"})]
        wait_until(lambda: engine.loads)
        waiting.append(pool.submit(gateway.chat, n=3))
        wait_until(lambda: report(gateway, "ps")["waiting"] == 4)
        ok(cancel(gateway, model="m"))
        for one in waiting:
            error_of(one.result(), 499, "cancelled")
        wait_until(lambda: not instances(gateway))
        assert len(engine.loads) == 1
        loaded.set()
        assert text_of(gateway.chat()) == "Hi."

"""What an operator sees: metrics, recent requests, logs, and what is passed on to engines."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from infermux.sdk import (
    Capabilities,
    Device,
    EngineFailed,
    Finish,
    GenerationStats,
    InvalidModel,
    Usage,
)
from infermux.testing import ScriptedEngine, ScriptedProbe, run_gateway, wait_until
from infermux.testing.scripted import ScriptedModel
from infermux_plugins import openvino
from tests.support import config_file, image_part, raw_post, scripted, text_of

TRACE = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


class Broken(ScriptedEngine):
    looks, mended = 0, False

    async def inspect(self, variant):
        self.looks += 1
        if not self.mended:
            raise InvalidModel("Its library is missing.")
        return await super().inspect(variant)


def admin(gateway, route):
    return gateway.http.get(f"/admin/{route}").json()


def test_a_request_is_reported_with_its_route_and_no_prompt():
    engines = [
        ScriptedEngine(name="unloadable", loading=[EngineFailed("No driver.")]),
        ScriptedEngine([EngineFailed("No luck.")], name="failing"),
        ScriptedEngine(
            ["a", Finish("stop", Usage(9, 5, 4), shortcuts=GenerationStats("disk", 7, 3))],
            loading=[0.01],
        ),
    ]
    variants = [{"engine": engine.name} for engine in engines]
    with run_gateway({"models": {"m": {"variants": variants}}}, engines) as gateway:
        reply = gateway.chat("A secret.")
        (report,), activity, logs = (admin(gateway, r) for r in ("requests", "activity", "logs"))
        for engine in engines[:2]:
            assert gateway.metric("fallbacks_total", engine=engine.name) == 1
        assert gateway.metric("cache_restores_total", source="disk") == 1
        assert gateway.metric("draft_tokens_total", outcome="rejected") == 4
        assert "process_resident_memory_bytes" in gateway.http.get("/metrics").text
    assert (report["id"], report["variant"]) == (reply.headers["x-request-id"], "scripted")
    assert report["passed_over"] == dict.fromkeys(("unloadable", "failing"), "engine_failed")
    phases = [report[f"{phase}_seconds"] for phase in ("queue", "load", "prefill", "decode")]
    assert sum(phases) == pytest.approx(report["seconds"], abs=0.005)
    assert report["load_seconds"] > 0
    assert sum(point["completion_tokens"] for point in activity["points"]) == pytest.approx(5)
    assert sum(point["requests"] for point in activity["points"]) == 1
    assert "No driver." in logs["gateway"][0]
    assert "secret" not in str([report, activity, logs])


def test_a_variant_that_is_avoided_after_a_failure_is_still_reported(monkeypatch):
    monkeypatch.setattr("infermux.core.backoff.FIRST_SECONDS", 300)
    failing = ScriptedEngine([EngineFailed("No luck.")], name="failing")
    refusing = ScriptedEngine(name="refusing", loading=[InvalidModel("No.")])
    engines = [Broken(name="missing"), failing, refusing, ScriptedEngine()]
    variants = [{"engine": engine.name} for engine in engines]
    with run_gateway({"models": {"m": {"variants": variants}}}, engines) as gateway:
        assert text_of(gateway.chat()) == text_of(gateway.chat())
        counts = [gateway.metric("fallbacks_total", variant=engine.name) for engine in engines]
        reports = admin(gateway, "requests")
    assert len(failing.requests) == 1
    assert counts == [0, 2, 2, 0]
    reasons = {"failing": "engine_failed", "refusing": "invalid_model", "missing": "invalid_model"}
    assert [report["passed_over"] for report in reports] == [reasons] * 2


def test_a_fault_in_a_variants_source_is_a_fallback(tmp_path):
    (damaged := tmp_path / "m.gguf").write_bytes(b"GGUF")
    variants = [{"engine": "openvino", "source": str(damaged)}, {"engine": "scripted"}]
    with run_gateway(
        {"models": {"m": {"variants": variants}}}, [ScriptedEngine(), openvino]
    ) as gateway:
        assert text_of(gateway.chat())
        assert gateway.metric("fallbacks_total", variant="openvino") == 1


def test_a_failing_variant_is_not_blamed_for_a_request_that_it_could_not_take(monkeypatch):
    monkeypatch.setattr("infermux.core.backoff.FIRST_SECONDS", 300)
    blind, seeing = ScriptedEngine([EngineFailed("No luck.")], name="blind"), ScriptedEngine()
    blind.capabilities = Capabilities()
    seeing.capabilities = Capabilities(modalities=frozenset({"text", "image"}))
    config = {"models": {"m": {"variants": [{"engine": "blind"}, {"engine": seeing.name}]}}}
    with run_gateway(config, [blind, seeing]) as gateway:
        assert text_of(gateway.chat()) == text_of(gateway.chat([image_part()]))
        assert gateway.metric("fallbacks_total") == 1
        assert admin(gateway, "requests")[0]["passed_over"] == {"blind": "unsupported_modality"}


@pytest.mark.parametrize(("slow_from", "looks"), [(0, 1), (300, 3)])
def test_watching_a_broken_variant_does_not_repeat_a_slow_inspection(monkeypatch, slow_from, looks):
    monkeypatch.setattr("infermux.catalog.entry._SLOW_SECONDS", slow_from)
    engine = Broken()
    with run_gateway({"models": {"m": {"engine": engine.name}}}, [engine]) as gateway:
        for _ in range(3):
            assert admin(gateway, "models")["models"][0]["variants"][0]["state"] == "failed"
        assert engine.looks == looks
        engine.mended = True
        assert text_of(gateway.chat())
        assert admin(gateway, "models")["models"][0]["variants"][0]["state"] == "loaded"


def test_a_reply_in_progress_shows_and_a_cancelled_one_is_counted():
    def written():
        return round(sum(p["completion_tokens"] for p in admin(gateway, "activity")["points"]))

    with scripted(["a", "b", threading.Event()]) as (gateway, _):
        with raw_post(gateway, {"messages": [{"role": "user", "content": "Hi"}]}):
            wait_until(lambda: written() == 2)
            assert admin(gateway, "activity")["running"] == 1
        wait_until(lambda: gateway.metric("requests_total", outcome="cancelled") == 1)
        assert admin(gateway, "activity")["running"] == 0


@pytest.mark.slow
def test_use_is_counted_by_key_and_strangers_add_no_series():
    server = {"api_keys": [{"name": "ada", "key": "k"}], "public_metrics": True}
    with scripted(["a", "b"], config={"server": server}) as (gateway, _):
        sizes = []
        for batch in range(2):
            for number in range(500 * batch, 500 * batch + 1 + 499 * batch):
                gateway.http.headers["x-api-key"] = f"wrong{number % 9}"
                gateway.http.get(f"/path{number}")
                gateway.http.headers["x-api-key"] = "k"
                gateway.chat(model=f"model{number}")
            text_of(gateway.chat())
            sizes.append(len(gateway.http.get("/metrics").text.splitlines()))
        assert sizes[0] == sizes[1]
        assert gateway.metric("key_requests_total", key="ada", outcome="ok") == 2
        assert gateway.metric("key_tokens_total", key="ada", kind="completion") == 4


@pytest.mark.slow
def test_sensors_restarts_and_reloads(tmp_path):
    card = Device(id="cuda:0", memory=2**30, utilization=0.5, temperature=60, power=120)
    path, engine = config_file(tmp_path, {"m": {"engine": "scripted"}}), ScriptedEngine()
    with run_gateway(path, [engine, ScriptedProbe(card)]) as gateway:
        names = ("utilization_ratio", "temperature_celsius", "power_watts")
        assert [gateway.metric(f"device_{name}", device="cuda:0") for name in names] == [
            0.5,
            60,
            120,
        ]
        text_of(gateway.chat())
        engine.loaded[0].kill()
        wait_until(lambda: gateway.metric("model_unloads_total", reason="died"))
        assert "it was killed" in admin(gateway, "logs")["gateway"][-1]
        text_of(gateway.chat())
        assert gateway.metric("engine_restarts_total") == 1
        gateway.http.post("/admin/reload")
        assert gateway.metric("config_reloads_total", outcome="ok") == 1
        path.write_text("nonsense")
        wait_until(lambda: gateway.metric("config_reloads_total", outcome="failed"))


@pytest.mark.parametrize(("given", "passed"), [(TRACE, TRACE), ("00-nonsense", None)])
def test_a_trace_is_passed_through_a_server(given, passed):
    with (
        scripted() as (far, engine),
        run_gateway({"models": {"m": {"source": f"{far.url}/v1"}}}) as near,
    ):
        near.http.headers["traceparent"] = given
        text_of(near.chat())
    assert engine.requests[0].relay.get("traceparent") == passed


def test_models_at_work_together_divide_the_cores(monkeypatch):
    shares, gates = {}, {name: threading.Event() for name in "abc"}
    monkeypatch.setattr(
        ScriptedModel, "use_threads", lambda m, n: shares.update({m.variant.model: n})
    )
    engine = ScriptedEngine(lambda request: [gates[request.model], "a"])
    probe = ScriptedProbe(Device(id="cpu", memory=2**30, cores=8))
    models = {name: {"engine": "scripted"} for name in gates}
    with (
        run_gateway({"models": models}, [engine, probe], installed=False) as gateway,
        ThreadPoolExecutor(3) as pool,
    ):
        replies = [pool.submit(gateway.chat, model=name) for name in gates]
        wait_until(lambda: engine.active == 3)
        assert sorted(shares.values()) == [2, 3, 3]
        for name, share in (("a", 4), ("b", 512), ("c", 512)):
            gates[name].set()
            text_of(replies.pop(0).result())
            wait_until(lambda share=share: shares["c"] == share)


def test_a_model_does_no_idle_work_while_another_has_its_device(monkeypatch):
    allowed, gate = {}, threading.Event()
    monkeypatch.setattr(
        ScriptedModel, "use_idle_time", lambda m, value: allowed.update({m.variant.model: value})
    )
    engine = ScriptedEngine(lambda request: [gate, "a"] if request.model == "busy" else ["a"])
    probe = ScriptedProbe(Device(id="cpu", memory=2**30))
    models = {name: {"engine": "scripted"} for name in ("idle", "busy")}
    with (
        run_gateway({"models": models}, [engine, probe], installed=False) as gateway,
        ThreadPoolExecutor(1) as pool,
    ):
        text_of(gateway.chat(model="idle"))
        reply = pool.submit(gateway.chat, model="busy")
        wait_until(lambda: allowed == {"idle": False, "busy": True})
        gate.set()
        text_of(reply.result())
        wait_until(lambda: allowed == {"idle": True, "busy": True})

"""A simulated box, through HTTP: two unequal NVIDIA cards, an Intel iGPU and an NPU."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from infermux.sdk import (
    Capabilities,
    Device,
    EngineFailed,
    InvalidRequest,
    MemoryEstimate,
    OutOfMemory,
    Started,
)
from infermux.testing import ScriptedEngine, ScriptedProbe, run_gateway, wait_until
from tests.support import audio_part, error_of, image_part, infermux, text_of

GIB = 2**30
CPU = Device(id="cpu", memory=32 * GIB, cores=8, sockets=1)
BIG = Device(id="cuda:0", name="RTX 3090", memory=24 * GIB, used=0, uuid="GPU-a")
SMALL = Device(id="cuda:1", name="RTX 3060", memory=12 * GIB, used=0, uuid="GPU-b")
IGPU = Device(id="intel-gpu:0", memory=16 * GIB, shared=True, pci="0000:00:02.0")
NPU = Device(id="npu:0", memory=32 * GIB, shared=True)
IMAGE = image_part()
AUDIO = audio_part()


@contextlib.contextmanager
def box(models, **tables):
    sees = Capabilities(modalities=frozenset({"text", "image", "audio"}), context=4096)
    gpu = ScriptedEngine(
        name="gpu", device_kinds=("cuda",), capabilities=Capabilities(context=4096, spread="any")
    )
    intel = ScriptedEngine(
        name="intel", device_kinds=("intel-gpu", "cpu", "npu"), capabilities=sees
    )
    probe = ScriptedProbe(CPU, BIG, SMALL, IGPU, NPU)
    config = {"models": models, "server": {"probe_interval": "20ms"}, **tables}
    with run_gateway(config, [gpu, intel, probe], installed=False) as gateway:

        def admin(route, **body):
            url = f"/admin/{route}"
            return (gateway.http.post(url, json=body) if body else gateway.http.get(url)).json()

        def plug(*devices):
            probe.devices = list(devices)
            wait_until(lambda: devices_of(admin("devices")) == [(d.uuid, d.used) for d in devices])

        def use(card, gib):
            probe.devices[probe.devices.index(card)] = replace(card, used=gib * GIB)
            return []

        def where(model, text="Hello.", **fields):
            response = gateway.chat(text, model=model, **fields)
            assert response.status_code == 200, response.text
            return response.headers["x-infermux-device"]

        yield SimpleNamespace(
            gateway=gateway, gpu=gpu, intel=intel, admin=admin, plug=plug, use=use, where=where
        )


def devices_of(report):
    return [(item["device"]["uuid"], item["device"]["used"]) for item in report["devices"]]


def on(engine, gib, **more):
    return {"engine": engine, "memory": f"{gib}GiB", **more}


def loaded(box):
    return sorted(item["model"] for item in box.admin("ps")["instances"])


def test_places_by_fit_and_evicts_the_idle():
    models = {"a": on("gpu", 8), "b": on("gpu", 20), "c": on("gpu", 16), "huge": on("gpu", 40)}
    with box(models) as b:
        assert (b.where("a"), b.where("b")) == ("cuda:1", "cuda:0")
        assert "21.6 GiB on cuda:0" in error_of(
            b.gateway.chat(model="huge"), 400, "model_too_large"
        )
        plan = b.admin("explain", model="c")
        assert (plan["action"], [victim["model"] for victim in plan["evicts"]]) == ("load", ["b"])
        assert loaded(b) == ["a", "b"]
        assert (b.where("c"), loaded(b)) == ("cuda:0", ["a", "c"])
        assert b.gateway.metric("model_unloads_total", model="b", reason="evicted") == 1
        assert b.gateway.metric("device_memory_bytes", device="cuda:0", kind="reserved") == 16 * GIB


def test_spreads_in_proportion_to_the_cards():
    with box({"m": on("gpu", 30)}) as b:
        assert b.where("m") == "cuda:0,cuda:1"
        ((_, placement),) = b.gpu.loads
    assert placement.devices == (BIG, SMALL)
    assert placement.memory == pytest.approx((20 * GIB, 10 * GIB))


def test_replicates_under_load_and_keeps_each_conversation_at_home():
    gate = threading.Event()
    with box({"m": on("gpu", 8, slots=1)}) as b, ThreadPoolExecutor(2) as pool:
        b.gpu.script = [gate, "done"]
        running = {opening: pool.submit(b.where, "m", opening) for opening in ("one", "two")}
        wait_until(lambda: b.gpu.active == 2)
        gate.set()
        homes = {opening: reply.result() for opening, reply in running.items()}
        assert set(homes.values()) == {"cuda:0", "cuda:1"}
        for opening in ("two", "one", "one", "two"):
            turns = [("user", opening), ("assistant", "done"), ("user", "more")]
            messages = [{"role": role, "content": text} for role, text in turns]
            assert b.where("m", messages=messages) == homes[opening]


def test_the_igpu_the_npu_and_the_cpu_share_one_memory():
    models = {
        "igpu": on("intel", 14),
        "npu": on("intel", 4, devices=["npu"]),
        "cpu": on("intel", 12, devices=["cpu"]),
    }
    with box(models) as b:
        assert [b.where(name) for name in models] == ["intel-gpu:0", "npu:0", "cpu"]
        assert loaded(b) == ["cpu", "npu"]


def test_one_name_spans_modalities_and_windows():
    variants = [
        on("gpu", 4, name="text", context=16),
        on("intel", 4, name="sees", modalities=["image"], context=32),
        on("intel", 4, name="hears", modalities=["audio"], context=64),
    ]
    with box({"m": {"variants": variants}}) as b:

        def ask(*parts):
            return b.gateway.chat(messages=[{"role": "user", "content": list(parts)}])

        def words(count):
            return {"type": "text", "text": "word " * count}

        asked = [ask(IMAGE), ask(words(1)), ask(AUDIO), ask(words(20)), ask(words(40))]
        served = [response.headers["x-infermux-variant"] for response in asked]
        assert served == ["sees", "text", "hears", "sees", "hears"]
        message = error_of(ask(IMAGE, AUDIO), 400, "unsupported_modality")
        assert all(f"[{name}] This model takes no" in message for name in served)
        message = error_of(ask(words(70)), 400, "context_length_exceeded")
        assert message.startswith("prompt is too long: 70 tokens > 64 maximum.")
        card = b.gateway.http.get("/v1/models/m").json()
        assert (card["context_length"], card["modalities"]) == (64, ["text", "image", "audio"])
        plan = b.admin("explain", model="m", image=True, tokens=20)
        assert (plan["variant"], plan["action"], list(plan["others"])) == (
            "sees",
            "use",
            ["text", "hears"],
        )


TWO = {"m": {"variants": [on("gpu", 8), on("intel", 8)]}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["loading", "accepting", "prefill"])
@pytest.mark.slow
def test_a_failure_before_content_falls_through_and_cools_down(stage, stream):
    with box(TWO) as b:
        fault = EngineFailed("It broke.")
        b.gpu.loading = [fault] * (stage == "loading")
        b.gpu.script = [Started(), fault] if stage == "prefill" else [fault]
        b.intel.script = ["rescued"]
        reply = b.gateway.chat(stream=stream)
        assert (reply.status_code, "rescued" in reply.text, "error" in reply.text) == (
            200,
            True,
            False,
        )
        assert reply.text.count('"role"') == 1
        assert "It broke." in b.admin("explain", model="m")["others"]["gpu"]
        b.gpu.loading, b.gpu.script = [], ["mended"]
        wait_until(lambda: text_of(b.gateway.chat()) == "mended")


@pytest.mark.parametrize("script", [["half", EngineFailed("It broke.")], [InvalidRequest("No.")]])
def test_no_fallback_after_content_or_for_the_clients_own_mistake(script):
    with box(TWO) as b:
        b.gpu.script = script
        assert b.gateway.chat().status_code == script[-1].status
        assert not b.intel.loads


def test_when_nothing_can_serve_every_variant_is_listed():
    variants = [on("gpu", 99, name="large"), on("intel", 1, name="absent", devices=["npu:3"])]
    with box({"m": {"variants": variants}}) as b:
        message = error_of(b.gateway.chat(), 503, "no_device")
        states = [v["state"] for v in b.admin("models")["models"][0]["variants"]]
    assert "[large] It needs 99.0 GiB" in message
    assert "[absent] There is no npu:3 device" in message
    assert states == ["unplaceable"] * 2


def test_a_card_that_vanishes_and_returns_keeps_its_name():
    with box({"m": {"variants": [on("gpu", 20), on("intel", 8)]}, "small": on("gpu", 2)}) as b:
        assert b.where("m") == "cuda:0"
        b.plug(CPU, replace(SMALL, id="cuda:0"), IGPU)
        assert (b.where("m"), b.where("small")) == ("intel-gpu:0", "cuda:1")
        assert b.gateway.metric("model_unloads_total", reason="device_lost") == 1
        b.plug(CPU, BIG, SMALL, IGPU)
        assert b.where("m") == "cuda:0"


def test_another_programs_memory_counts():
    with box({"m": on("gpu", 16)}) as b:
        b.plug(CPU, replace(BIG, used=20 * GIB))
        assert "other programs" in error_of(b.gateway.chat(), 503, "no_device")
        b.plug(CPU, replace(BIG, used=6 * GIB))
        assert b.where("m") == "cuda:0"


def test_device_settings():
    devices = {
        "cuda:0": {"enabled": False},
        "cuda:1": {"memory": "4 gib"},
        "cuda:7": {"memory": "10GiB", "assume_present": True},
    }
    with box({"m": on("gpu", 8)}, devices=devices) as b:
        assert b.where("m") == "cuda:7"
        assert "disables" in b.admin("engines")["engines"][0]["refusals"]["cuda:0"]


def test_an_out_of_memory_load_is_retried_with_more_room():
    with box({"idle": on("gpu", 2, devices=["cuda:0"]), "m": on("gpu", 12)}) as b:
        b.where("idle")
        b.gpu.loading = lambda _: [OutOfMemory("Full.")] if b.gpu.loaded else []
        assert (b.where("m"), loaded(b)) == ("cuda:0", ["m"])
        assert [placement.memory for _, placement in b.gpu.loads[1:]] == [(12 * GIB,), (15 * GIB,)]


def test_a_cards_measured_footprint_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))
    memory = MemoryEstimate(fixed=14 * GIB, measurable=True, cpu_growth=GIB)

    def reserved(b):
        return b.admin("ps")["instances"][0]["memory"]

    with box({"m": {"engine": "gpu"}}) as b:
        b.gpu.capabilities = Capabilities(memory=memory)
        b.gpu.loading = lambda _: b.use(BIG, 9)
        b.admin("load", model="m")
        assert reserved(b) == {"cuda:0": 14 * GIB}
        # What another program takes before the first request is not the model's.
        b.plug(CPU, replace(BIG, used=13 * GIB), SMALL)
        b.where("m")
        wait_until((tmp_path / "state/measurements.json").exists)
        assert reserved(b) == {"cuda:0": 9 * GIB}
    with box({"m": {"engine": "gpu"}}) as b:
        b.gpu.capabilities = Capabilities(memory=memory)
        assert (b.where("m"), reserved(b)) == ("cuda:1", {"cuda:1": 9 * GIB})
    assert json.loads((tmp_path / "state/measurements.json").read_text())["version"] == 2


def test_a_footprint_on_the_cpu_allows_for_what_is_yet_to_fill(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))
    engine = ScriptedEngine()
    memory = {"fixed": 5 * GIB, "per_token": 2**20, "cpu_growth": GIB}
    engine.capabilities = Capabilities(
        memory=MemoryEstimate(**memory, measurable=True, lazy_context=True)
    )
    monkeypatch.setattr("infermux.fleet.meter.resident_memory", lambda: 2 * GIB * len(engine.loads))
    config = {"models": {"m": {"engine": engine.name, "context": 512}}}
    with run_gateway(config, [engine, ScriptedProbe(CPU)]) as gateway:
        gateway.chat().raise_for_status()
        wait_until((tmp_path / "state/measurements.json").exists)
        (instance,) = gateway.http.get("/admin/ps").json()["instances"]
    assert instance["memory"] == {"cpu": 3.5 * GIB}


def test_preloads_pins_and_idle_timeouts():
    models = {
        "no room": on("gpu", 20, preload=True),
        "pinned": on("gpu", 20, preload=True, pinned=True, idle_timeout="10ms"),
        "brief": on("gpu", 2, idle_timeout="10ms"),
    }
    with box(models) as b:
        wait_until(lambda: b.gateway.http.get("/ready").status_code == 200)
        b.where("brief")
        wait_until(lambda: loaded(b) == ["pinned"])
        assert b.gateway.metric("model_unloads_total", reason="idle") == 1


def test_a_full_queue_says_when_to_retry():
    gate = threading.Event()
    models = {"m": on("gpu", 20, slots=1)}
    with box(models, limits={"waiting": 2}) as b, ThreadPoolExecutor(3) as pool:
        b.gpu.script = [gate, "done"]
        b.admin("load", model="m")
        replies = [pool.submit(b.where, "m") for _ in range(3)]
        wait_until(lambda: b.admin("ps")["waiting"] == 2)
        refused = b.gateway.chat()
        gate.set()
        assert error_of(refused, 429, "queue_full")
        assert refused.headers["retry-after"] == "2"
        assert [reply.result() for reply in replies] == ["cuda:0"] * 3


@pytest.mark.parametrize("headers", [{"origin": "http://example.org"}, {"host": "example.org"}])
def test_admin_is_closed_to_web_pages(headers):
    with box(TWO) as b:
        response = b.gateway.http.post("/admin/load", json={"model": "m"}, headers=headers)
        assert error_of(response, 403, "forbidden")
        assert not loaded(b)


@pytest.mark.slow
def test_the_commands():
    with box(TWO | {"other": on("gpu", 30)}) as b:

        def run(*arguments, status=0):
            done = infermux(*arguments, env={"INFERMUX_URL": f"{b.gateway.url}/v1"})
            assert done.returncode == status, done.stderr
            return " ".join((done.stdout + done.stderr).split())

        assert "cuda:0 RTX 3090 24.0 GiB 0 B 21.6 GiB 0 B 21.6 GiB gpu" in run("devices")
        assert "gpu yes - cuda:0, cuda:1" in run("engines")
        assert "other gpu gpu ready 4096 0/4" in run("load", "OTHER")
        assert "other gpu gpu loaded 4096 ~30.0 GiB text" in run("models")
        explained = run("explain", "m")
        assert "would load the variant gpu" in explained
        assert "evicts: other/gpu" in explained
        assert "Not intel: An earlier variant will do." in explained
        assert "would be refused" in run("explain", "other", "--image", status=1)
        assert json.loads(run("ps", "--json"))["instances"][0]["devices"] == ["cuda:0", "cuda:1"]
        assert "Did you mean 'intel'" in run("load", "m", "--variant", "intl", status=2)
        assert "other" not in run("unload", "other")
        assert not b.gpu.loaded


def test_a_load_in_progress_does_not_hide_other_programs():
    gate = threading.Event()
    with box({"m": on("gpu", 10)}) as b, ThreadPoolExecutor(1) as pool:
        b.plug(CPU, replace(BIG, used=12 * GIB))
        b.gpu.loading = [gate]
        reply = pool.submit(b.where, "m")
        wait_until(lambda: b.gpu.loads)
        b.plug(CPU, replace(BIG, used=13 * GIB))
        free = b.admin("devices")["devices"][1]["free"]
        gate.set()
        assert (free, reply.result()) == (2 * GIB, "cuda:0")


def test_a_pinned_model_comes_back_with_its_card_but_not_after_an_unload():
    with box({"m": on("gpu", 20, pinned=True)}) as b:
        b.where("m")
        b.plug(CPU)
        wait_until(lambda: not b.gpu.loaded)
        b.plug(CPU, BIG)
        wait_until(lambda: b.gpu.loaded)
        b.admin("unload", model="m")
        b.plug(CPU, BIG, SMALL), b.plug(CPU, BIG)
        assert not loaded(b)

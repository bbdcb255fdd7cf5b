"""The dashboard as its owner uses it: finding out why, cancelling, and adding models."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import structs
from playwright.sync_api import expect

from infermux.sdk import Device, EngineFailed, MemoryEstimate, ReasoningDelta, Text
from infermux.testing import ScriptedEngine, ScriptedProbe, run_gateway, wait_until
from infermux.weights.convert.gguf_conversion import ToGguf
from tests.dashboard.browser import chromium, dashboard
from tests.dashboard.test_dashboard import KEYS, say
from tests.support import (
    EVERYTHING,
    config_file,
    error_of,
    instances,
    picture,
    scripted,
    text_of,
    tone,
    write_gguf,
)

GIB = 2**30


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def reader(size=GIB):
    """An engine that takes any GGUF."""
    able = structs.replace(EVERYTHING, memory=MemoryEstimate(fixed=size))
    engine = ScriptedEngine(["Hi."], capabilities=able)
    engine.formats = ("gguf",)
    return [engine, ScriptedProbe(Device(id="cpu", memory=8 * GIB))]


def test_a_failure_shows_the_name_and_the_remedy_and_is_not_rerouted(browser):
    failure = EngineFailed("The weights are upside down.", "Turn them over.")
    engines = [ScriptedEngine(name="bad", loading=[failure]), ScriptedEngine(["Hi."])]
    models = {
        "m": {"variants": [{"engine": "bad"}, {"engine": "scripted"}]},
        "b": {"engine": "bad"},
    }
    with (
        run_gateway({"models": models}, engines) as gateway,
        dashboard(browser, gateway, "requests") as page,
    ):
        for model in ("m", "b", "gpt-9"):
            gateway.chat(model=model)
        rows = page.locator("#request-list summary")
        expect(rows).to_contain_text(
            [re.compile("gpt-9.*Choose from"), "Turn them over.", "rerouted"]
        )
        page.get_by_label("Show").select_option("rerouted")
        expect(rows.locator(".name b")).to_have_text(["m"])


def test_a_first_request_shows_its_download_and_its_conversion(browser, hub, monkeypatch):
    (folder := hub.root / "org/plain").mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "model.safetensors").write_bytes(b"weights")
    fetched, converted = threading.Event(), threading.Event()
    hub.spoil = lambda data: fetched.wait() and data
    for step in ("check", "dry_run"):
        monkeypatch.setattr(ToGguf, step, lambda _: None)
    monkeypatch.setattr(ToGguf, "_own_converter", "llama")
    monkeypatch.setattr(ToGguf, "write", lambda _, shards, to: converted.wait() and write_gguf(to))
    with (
        run_gateway(
            {"models": {"m": {"source": "org/plain"}}}, reader(), installed=False
        ) as gateway,
        dashboard(browser, gateway, "requests") as page,
        ThreadPoolExecutor() as pool,
    ):
        reply = pool.submit(gateway.chat)
        for phase, over in (("Download", fetched), ("Conversion", converted)):
            expect(page.locator("#running")).to_contain_text(phase)
            over.set()
        text_of(reply.result())
        page.locator("#request-list summary").click()
        times = re.compile(r"Download\d.*Conversion\d.*Queue\d.*Load\d.*Prefill\d.*Decode\d")
        expect(page.locator(".details dl").last).to_have_text(times)


def test_requests_in_progress_are_listed_and_can_be_cancelled(browser):
    with (
        scripted(["Once ", threading.Event()], variant={"slots": 1}) as (gateway, _),
        dashboard(browser, gateway, "requests") as page,
        ThreadPoolExecutor() as pool,
    ):
        replies, states = (
            [pool.submit(gateway.chat) for _ in range(2)],
            page.locator("#running .state"),
        )
        for phases in (["Decode", "Queue"], ["Decode"]):
            expect(states).to_have_text(phases)
            page.get_by_role("button", name="Cancel request").last.click()
            expect(page.locator("#feedback")).to_contain_text("was cancelled")
        for reply in replies:
            error_of(reply.result(), 499, "cancelled")
        expect(page.locator("#running")).to_be_hidden()


def test_cancelling_a_load_and_a_double_click(browser):
    with (
        scripted(loading=[threading.Event()]) as (gateway, engine),
        dashboard(browser, gateway) as page,
    ):
        posts, row = [], page.get_by_role("group", name="m/scripted")
        page.on("request", lambda sent: sent.method == "POST" and posts.append(sent.url))
        row.get_by_role("button", name="Load").click()
        row.get_by_role("button", name="Cancel").dispatch_event("click", {"detail": 2})
        expect(row).to_contain_text("Loading")
        row.get_by_role("button", name="Cancel").dblclick()
        expect(row).to_contain_text("Not loaded")
        assert [url.rpartition("/")[2] for url in posts] == ["load", "cancel"]
        assert (instances(gateway), len(engine.loads)) == ({}, 1)
        expect(row.locator(".problem")).to_have_count(0)


def test_errors_clear_once_they_are_put_right(browser, tmp_path):
    config = config_file(tmp_path, {"m": {"engine": "bad"}})
    engines = [ScriptedEngine(name="bad", loading=[EngineFailed("Upside down.")])]
    with run_gateway(config, engines) as gateway, dashboard(browser, gateway) as page:
        page.get_by_role("button", name="Load m/bad").click()
        expect(page.locator("#models")).to_contain_text("Upside down.")
        config.write_text("modles = 1")
        page.get_by_role("link", name="Logs").click()
        expect(page.get_by_role("alert")).to_contain_text("modles")
        config_file(tmp_path, {"m": {"engine": "bad", "context": 99}})
        expect(page.get_by_role("alert")).to_have_count(0)
        page.get_by_role("link", name="Overview").click()
        expect(page.locator("#models")).not_to_contain_text("Upside down.")

        page.context.set_offline(True)
        page.get_by_role("button", name="Load m/bad").click()
        expect(page.get_by_role("alert")).to_contain_text("reconnecting")
        assert "fetch" not in page.locator("main").inner_text().lower()
        page.context.set_offline(False)
        expect(page.get_by_role("alert")).to_have_count(0)


def test_a_message_stays_when_its_reasoning_is_stopped(browser):
    script = [ReasoningDelta("Hmm."), threading.Event()]
    with scripted(script) as (gateway, engine), dashboard(browser, gateway, "playground") as page:
        say(page, "First.")
        expect(page.locator(".reasoning p")).to_have_text("Hmm.")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".reply footer")).to_contain_text("stopped")
        say(page, "Second.")
        expect(page.locator(".reasoning p")).to_have_count(2)
        said = [m.parts for m in engine.requests[1].messages if m.role == "user"]
        assert said == [(Text("First."),), (Text("Second."),)]


def test_a_text_model_carries_on_after_an_image_and_a_recording(browser):
    models = {"all": {"engine": "scripted"}, "text": {"engine": "scripted", "modalities": ["text"]}}
    with (
        scripted(["Yes."], config={"models": models}) as (gateway, engine),
        dashboard(browser, gateway, "playground") as page,
    ):
        files = [("a.png", "image/png", picture()), ("a.wav", "audio/wav", tone())]
        page.locator("#files").set_input_files(
            [dict(zip(("name", "mimeType", "buffer"), file, strict=True)) for file in files]
        )
        say(page, "Look, and listen.")
        expect(page.locator(".reply footer")).to_have_count(1)
        expect(page.locator(".said audio")).to_have_js_property("duration", 1)
        page.locator("#model").select_option("text")
        say(page, "And you?")
        expect(page.locator(".text")).to_have_text(["Yes.", "Yes."])
        assert [len(request.media()) for request in engine.requests] == [2, 0]


def test_signing_in_is_not_a_failed_request(browser):
    with scripted(config=KEYS) as (gateway, _), dashboard(browser, gateway) as page:
        for key in ("wrong", "the-admin-key"):
            page.get_by_label("Admin key").fill(key)
            with page.expect_response("**/admin/ps"):
                page.keyboard.press("Enter")
        expect(page.locator("#latest")).to_contain_text("No requests yet")
        gateway.http.headers["x-api-key"] = "the-admin-key"
        assert gateway.metric("requests_total", api="refused") == 1


def test_a_phone_shows_whole_names_and_one_zone(browser):
    name = "Qwen3-Coder-30B-A3B-Instruct-UD-Q4_K_XL-with-a-long-tail"
    phone = {"viewport": {"width": 360, "height": 740}, "timezone_id": "Asia/Kathmandu"}
    with (
        scripted(config={"models": {name: {"engine": "scripted"}}}) as (gateway, _),
        dashboard(browser, gateway, **phone) as page,
    ):
        text_of(gateway.chat())
        expect(page.locator(".name b")).to_have_text([name, name])
        cut = "all => all.filter(one => one.scrollWidth > one.clientWidth).length"
        assert page.locator(".list .clip").evaluate_all(cut) == 0
        ((when, _),) = gateway.http.get("/admin/logs").json()["events"]
        there = page.evaluate("when => new Date(when * 1000).toTimeString().slice(0, 8)", when)
        page.get_by_role("link", name="Logs").click()
        expect(page.get_by_label("Log lines")).to_contain_text(there)


def test_adding_a_model_stopping_its_download_and_removing_it(browser, hub, tmp_path):
    config, flowing = config_file(tmp_path, {}), threading.Event()
    config.write_text("[models]\n")
    os.truncate(write_gguf(hub.root / "org/big/big-Q4_K_M.gguf"), 2**21)
    with (
        run_gateway(config, reader(), installed=False) as gateway,
        dashboard(browser, gateway) as page,
    ):
        verdicts = {"no id": "not a hub id", "org/absent": "no such repository"}
        for source, verdict in (verdicts | {"org/big": re.compile("Fits.*1 GiB on cpu")}).items():
            page.get_by_label("Hub id").fill(source)
            page.get_by_role("button", name="Check").click()
            expect(page.locator("#verdict")).to_contain_text(verdict)
        # Its header comes first, and then the rest.
        hub.spoil = lambda data: (not hub.offsets[-1] or flowing.wait()) and data
        page.get_by_role("button", name="Add and download").click()
        row = page.get_by_role("group", name="big/default")
        expect(row.get_by_role("progressbar")).to_be_visible()
        assert 'source = "org/big"' in config.read_text()
        row.get_by_role("button", name="Cancel").click()
        expect(page.locator("#feedback")).to_contain_text("big/default was cancelled")
        expect(row).to_contain_text("Not fetched")
        flowing.set()
        row.get_by_role("button", name="Load").click()
        expect(row).to_contain_text("Loaded")

        row.get_by_role("button", name="Remove big").click()
        row.get_by_role("button", name="Yes, remove").click()
        expect(page.locator("#models")).to_contain_text("no models")
        assert "org/big" not in config.read_text()
        wait_until(lambda: not instances(gateway))


def test_a_model_that_would_not_fit_is_not_offered(browser, hub):
    with (
        run_gateway({}, reader(99 * GIB), installed=False) as gateway,
        dashboard(browser, gateway) as page,
    ):
        page.get_by_label("Hub id").fill("org/ggufs")
        page.keyboard.press("Enter")
        expect(page.locator("#verdict")).to_contain_text("Does not fit")
        expect(page.locator("#add")).to_have_text("Check")


def test_copying_an_agents_settings(browser):
    allowed = {"permissions": ["clipboard-read", "clipboard-write"]}
    with scripted() as (gateway, _), dashboard(browser, gateway, "connect", **allowed) as page:
        expect(page.locator("#script")).to_contain_text("CLAUDE_CODE_MAX_OUTPUT_TOKENS=1024")
        page.get_by_label("Agent or client").select_option("OpenAI SDK")
        page.get_by_role("button", name="Copy").click()
        expect(page.locator("#feedback")).to_have_text("Copied.")
        assert f"OPENAI_BASE_URL={gateway.url}/v1" in page.evaluate(
            "navigator.clipboard.readText()"
        )


@pytest.mark.parametrize(("decode", "advised"), [(1, True), (0, False)])
def test_advice_on_a_long_prefill_is_only_for_what_has_a_kv_cache(browser, decode, advised):
    def slowed(route):
        report = route.fetch().json()
        report[0] |= {"seconds": 10, "prefill_seconds": 9, "decode_seconds": decode}
        route.fulfill(json=report)

    with scripted() as (gateway, _), dashboard(browser, gateway, "playground") as page:
        text_of(gateway.chat())
        wait_until(lambda: gateway.http.get("/admin/requests").json())
        page.route("**/admin/requests", slowed)
        page.goto(f"{gateway.url}/ui#requests")
        expect(page.locator("#request-list .details")).to_contain_text(re.compile(r"Prefill9"))
        expect(page.locator("#request-list .advice")).to_contain_text(["KV cache"] * advised)
        page.unroute_all(behavior="ignoreErrors")

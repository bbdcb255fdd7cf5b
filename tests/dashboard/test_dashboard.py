"""The dashboard, in a real browser against a real gateway."""

import io
import re
import threading
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder
from PIL import Image
from playwright.sync_api import expect

from infermux.sdk import (
    Capabilities,
    Device,
    EngineFailed,
    Layer,
    Media,
    MemoryEstimate,
    Offload,
    ReasoningDelta,
    Text,
)
from infermux.testing import ScriptedEngine, ScriptedProbe, run_gateway, wait_until
from tests.assets import ROOT
from tests.dashboard.browser import chromium, dashboard
from tests.servers import native
from tests.support import EVERYTHING, config_file, instances, picture, scripted, text_of, tone

GIB = 2**30
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>bold</b>&amp;'
KEYS = {"server": {"admin_keys": ["the-admin-key"], "api_keys": ["a-client-key"]}}
STATIC = ROOT / "gateway/infermux/dashboard/static"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def say(page, text):
    expect(page.locator("#model option")).not_to_have_count(0)
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_loading_and_unloading_by_keyboard(browser):
    loaded = threading.Event()
    card = Device(id="cuda:0", name="A card", memory=10 * GIB, temperature=61, power=180)
    engine = ScriptedEngine(loading=[loaded], device_kinds=("cuda",))
    config = {
        "models": {"m": {"engine": "scripted", "memory": "2GiB"}},
        "devices": {"cuda:0": {"memory": "8GiB"}},
    }
    with (
        run_gateway(config, [engine, ScriptedProbe(card)], installed=False) as gateway,
        dashboard(browser, gateway) as page,
    ):
        row, device = page.get_by_role("group", name="m/scripted"), page.get_by_label("cuda:0")
        expect(device).to_contain_text("61 °C · 180 W")
        row.get_by_role("button", name="Load").press("Enter")
        expect(row).to_contain_text("Loading")
        loaded.set()
        expect(row).to_contain_text("Loaded")
        expect(device).to_contain_text("2 GiB of 8 GiB")
        expect(device.locator(".bar i")).to_have_attribute("style", re.compile("width: 25%"))
        assert list(instances(gateway)) == ["m"]

        expect(row.get_by_role("button", name="Unload", disabled=False)).to_be_focused()
        page.keyboard.press("Enter")
        expect(row).to_contain_text("Not loaded")
        expect(device.locator(".bar i")).to_have_count(0)
        assert not instances(gateway)


def test_a_failed_load_says_why(browser):
    with (
        scripted(loading=[EngineFailed("The weights are upside down.")]) as (gateway, _),
        dashboard(browser, gateway) as page,
    ):
        page.get_by_role("button", name="Load m/scripted").click()
        expect(page.locator("#models")).to_contain_text("The weights are upside down.")


def test_download_progress(browser):
    def midway(route):
        report = route.fetch().json()
        progress = {"state": "loading", "download": {"done": GIB, "total": 4 * GIB}}
        report["models"][0]["variants"][0] |= progress
        route.fulfill(json=report)

    with scripted() as (gateway, _), dashboard(browser, gateway) as page:
        page.route("**/admin/models", midway)
        page.reload()
        expect(page.get_by_role("progressbar", name="1 GiB of 4 GiB")).to_be_visible()
        expect(page.locator("#models")).to_contain_text("25%")
        page.unroute_all(behavior="wait")


def test_chatting_with_an_image_and_a_recording(browser):
    go_on = threading.Event()
    script = [ReasoningDelta("Looking closely."), "It is ", go_on, "blue."]
    with scripted(script) as (gateway, engine), dashboard(browser, gateway, "playground") as page:
        files = [
            {"name": "sky.png", "mimeType": "image/png", "buffer": picture("blue")},
            {"name": "hum.wav", "mimeType": "audio/wav", "buffer": tone()},
            {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"no"},
        ]
        page.locator("#files").set_input_files(files)
        expect(page.get_by_role("alert")).to_contain_text("notes.txt is not an image")
        say(page, "What colour is this secret?")
        expect(page.locator(".reasoning p")).to_have_text("Looking closely.")
        expect(page.locator(".text")).to_have_text("It is")
        go_on.set()
        expect(page.locator(".reply footer")).to_contain_text("2 tokens")
        expect(page.locator(".text")).to_have_text("It is blue.")
        expect(page.get_by_alt_text("sky.png")).to_have_js_property("naturalWidth", 64)
        image, audio, text = engine.requests[0].messages[0].parts
        assert Image.open(io.BytesIO(image.data)).getpixel((0, 0)) == (0, 0, 255)
        assert isinstance(audio, Media)
        assert text == Text("What colour is this secret?")

        say(page, "Sure?")
        expect(page.locator(".reply footer")).to_have_count(2)
        assert [m.role for m in engine.requests[1].messages] == ["user", "assistant", "user"]

        kept = [gateway.http.get(f"/admin/{name}").text for name in ("requests", "logs")]
        kept.append(page.evaluate("JSON.stringify([localStorage, sessionStorage])"))
        assert "secret" not in "".join(kept)
        page.reload()
        expect(page.get_by_role("log")).to_contain_text("Try a model")


def test_stopping_a_reply_stops_the_engine(browser):
    with (
        scripted(["Once ", threading.Event()]) as (gateway, engine),
        dashboard(browser, gateway, "playground") as page,
    ):
        say(page, "Go on.")
        expect(page.locator(".text")).to_have_text("Once")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".reply footer")).to_contain_text("stopped")
        wait_until(lambda: not engine.active)


def test_markup_stays_text(browser):
    name = "<b>m</b>"
    engine = ScriptedEngine([ReasoningDelta(MARKUP), MARKUP, EngineFailed(MARKUP)])
    with (
        run_gateway({"models": {name: {"engine": "scripted"}}}, [engine]) as gateway,
        dashboard(browser, gateway, "playground") as page,
    ):
        say(page, MARKUP)
        for part in (".said p", ".reasoning p", ".reply .notice"):
            expect(page.locator(part)).to_have_text(MARKUP)
        # In Markdown, an entity stands for its character.
        expect(page.locator(".text")).to_have_text(MARKUP.replace("&amp;", "&"))
        expect(page.locator(".reply header b")).to_have_text(name)
        expect(page.locator("#transcript :is(img, script, p b)")).to_have_count(0)

        page.get_by_role("link", name="Overview").click()
        for part in ("#models", "#latest"):
            expect(page.locator(f"{part} .name b")).to_have_text(name)
        assert page.title() == "infermux"


def test_signing_in_and_out(browser):
    with scripted(["Hi."], config=KEYS) as (gateway, _), dashboard(browser, gateway) as page:
        for key, reason in (("wrong", "not valid"), ("a-client-key", "takes an admin key")):
            page.get_by_label("Admin key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_contain_text(reason)
            expect(page.get_by_role("navigation")).to_be_hidden()
        page.get_by_label("Admin key").fill("the-admin-key")
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Playground").click()
        page.reload()
        say(page, "Hello.")
        expect(page.locator(".text")).to_have_text("Hi.")
        assert "the-admin-key" not in page.url + str(page.context.storage_state())

        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Admin key")).to_be_visible()
        assert page.evaluate("sessionStorage.length") == 0


def test_a_request_shows_its_route_and_its_cache_miss(browser):
    engines = [ScriptedEngine(name="bad", loading=[EngineFailed("No.")]), ScriptedEngine(["Hi."])]
    models = {"m": {"variants": [{"engine": "bad"}, {"engine": "scripted"}]}}
    turns = [{"role": role, "content": f"{role} " * 200} for role in ("user", "assistant", "user")]
    with (
        run_gateway({"models": models}, engines) as gateway,
        dashboard(browser, gateway, "requests") as page,
    ):
        for system, count in (("It is noon.", 1), ("It is night.", 3)):
            text_of(gateway.chat(messages=[{"role": "system", "content": system}, *turns[:count]]))
        gateway.chat(model="absent")
        rows = page.locator("#request-list details")
        expect(rows).to_have_count(3)
        rows.last.locator("summary").press("Enter")
        expect(rows.last.get_by_text("bad: engine_failed")).to_be_visible()
        expect(rows.last).to_contain_text("scripted · cpu")
        expect(rows.last.locator("dl").last).to_have_text(
            re.compile(r"Queue\d.*Load\d.*Prefill\d.*Decode\d")
        )
        # It stays open while newer rows arrive.
        text_of(gateway.chat())
        expect(rows).to_have_count(4)
        expect(rows.last.get_by_text("bad: engine_failed")).to_be_visible()

        page.get_by_label("Show").select_option("missed")
        expect(rows).to_contain_text(["message 0 changed"])
        page.get_by_label("Show").select_option("all")
        page.get_by_label("Filter requests").fill("not_found")
        expect(rows).to_have_count(1)


def test_the_charts_follow_the_traffic(browser):
    with scripted(["a", "b"]) as (gateway, _), dashboard(browser, gateway) as page:
        figures = page.locator(".chart", has_text="Requests a minute").locator(".figure b")
        expect(figures).to_have_text(["0", "0"])
        for model in ("m", "m", "absent"):
            gateway.chat(model=model)
        expect(figures).to_have_text(["3", "1"])
        expect(page.locator(".bars").first).to_have_attribute("d", re.compile("^M"))


def test_a_crashed_engines_log(browser):
    models = {"m": {"engine": "native", "isolation": "process"}}
    with run_gateway({"models": models}, [native]) as gateway:
        gateway.chat("crash")
        with dashboard(browser, gateway, "logs") as page:
            expect(page.get_by_label("Log lines")).to_contain_text("SIGSEGV")
            page.get_by_label("Source").select_option("m/native")
            expect(page.get_by_label("Log lines")).to_contain_text("in segfault")


def test_a_broken_config_and_a_lost_gateway_are_announced(browser, tmp_path):
    config = config_file(tmp_path, {"m": {"engine": "scripted"}})
    with run_gateway(config, [ScriptedEngine()]) as gateway:
        config.write_text("modles = 1")
        gateway.http.post("/admin/reload")
        with dashboard(browser, gateway) as page:
            expect(page.get_by_role("alert")).to_contain_text("modles")
            page.context.set_offline(True)
            expect(page.get_by_role("status")).to_have_text("Reconnecting")
            page.context.set_offline(False)
            expect(page.get_by_role("status")).to_have_text("Live")


def test_on_a_phone_in_the_dark(browser):
    name = "a-very-long-name-" * 5
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
    engine = ScriptedEngine(["unbroken" * 40], capabilities=EVERYTHING)
    with (
        run_gateway(
            {"models": {name: {"engine": "scripted", "memory": "1GiB"}}}, [engine]
        ) as gateway,
        dashboard(browser, gateway, "playground", **phone) as page,
    ):
        say(page, "Hello.")
        views = {"Playground": ".text", "Overview": "#devices li", "Requests": "#request-list b"}
        for view, part in (views | {"Logs": "#log-lines div"}).items():
            page.get_by_role("link", name=view).click()
            expect(page.locator(part).first).to_contain_text(re.compile("unbroken|long-name"))
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, view

        def brightness():
            return Image.open(io.BytesIO(page.screenshot())).convert("L").getpixel((2, 300))

        assert brightness() < 50
        page.get_by_role("button", name="light and dark").click()
        assert brightness() > 200


def test_only_its_files_are_open_and_each_has_the_policy():
    with scripted(config=KEYS) as (gateway, _):
        for file in (*STATIC.iterdir(), *STATIC.parent.glob("vendor/*.js")):
            response = gateway.http.get(f"/ui/{file.name}")
            assert response.content == file.read_bytes()
            policy = response.headers["content-security-policy"]
            assert "default-src 'none'" in policy
            assert "unsafe" not in policy
        for path in ("absent.js", "__init__.py", "..%2f__init__.py", "%2e%2e/admin/ps"):
            assert gateway.http.get(f"/ui/{path}").status_code in (401, 404), path


def test_the_wheel_has_its_files(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert names >= {f"infermux/dashboard/static/{file.name}" for file in STATIC.iterdir()}
    assert names >= {f"infermux/dashboard/vendor/{n}" for n in ("dompurify.js", "LICENSES.txt")}


def test_a_split_is_shown(browser):
    offload = Offload(layers=(Layer(fixed=GIB // 10, experts=GIB),) * 10)
    found = Capabilities(context=4096, memory=MemoryEstimate(fixed=11 * GIB), offload=offload)
    engine = ScriptedEngine(capabilities=found, device_kinds=("cuda",))
    probe = ScriptedProbe(Device(id="cpu", memory=32 * GIB), Device(id="cuda:0", memory=8 * GIB))
    config = {"models": {"m": {"engine": "scripted", "preload": True}}}
    with (
        run_gateway(config, [engine, probe], installed=False) as gateway,
        dashboard(browser, gateway) as page,
    ):
        row = page.get_by_role("group", name="m/scripted")
        expect(row).to_contain_text("10 layers on cuda:0, the experts of 4 in RAM")

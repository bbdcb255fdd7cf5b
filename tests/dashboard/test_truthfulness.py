"""The page shows no state that has stopped being true, and works by the keyboard and on a phone."""

import contextlib
import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from infermux.sdk import Capabilities, Device
from infermux.testing import ScriptedEngine, ScriptedProbe, run_gateway
from tests.compatibility.record import write_source
from tests.dashboard.browser import check_accessibility, chromium, dashboard
from tests.dashboard.test_operating import reader
from tests.support import config_file, free_port, scripted, serving, text_of, write_gguf

GIB = 2**30
VIEWS = "Overview", "Requests", "Usage", "Playground", "Connect", "Logs"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def test_a_model_that_no_installed_engine_runs_is_refused_with_what_to_install(browser, hub):
    write_source(hub.root / "org/plain")
    write_gguf(hub.root / "org/novel/novel-Q4_K_M.gguf", "smollm3")
    with run_gateway({}) as gateway, dashboard(browser, gateway) as page:
        for source in ("org/plain:Q4_K_M", "org/novel"):
            page.get_by_label("Hub id").fill(source)
            page.keyboard.press("Enter")
            expect(page.locator("#verdict")).to_contain_text("Cannot run")
            expect(page.locator("#verdict")).to_contain_text("infermux engines install llamacpp")
            expect(page.locator("#add")).to_have_text("Check")
    assert "model.safetensors" not in hub.fetched


def test_connect_gives_settings_for_what_a_model_does_and_makes_up_no_window(browser):
    engines = [
        ScriptedEngine(name="embeds", capabilities=Capabilities(operations=frozenset({"embed"}))),
        ScriptedEngine(name="chats", capabilities=Capabilities(), device_kinds=()),
    ]
    models = {"embedder": {"engine": "embeds"}, "far": {"engine": "chats"}}
    with (
        run_gateway({"models": models}, engines) as gateway,
        dashboard(browser, gateway, "connect") as page,
    ):
        expect(page.locator("#script")).to_contain_text("/v1/embeddings")
        expect(page.locator("#client option")).to_have_text(["curl", "OpenAI SDK"])
        page.get_by_label("What it will ask for").select_option("far")
        expect(page.locator("#client-facts")).to_have_text("Its window is unknown.")
        page.get_by_label("Agent or client").select_option("codex")
        expect(page.locator("#script")).to_contain_text("which is unknown")
        page.get_by_label("Window to use").fill("50000")
        expect(page.locator("#script")).to_contain_text("model_context_window=50000")


def test_the_logs_have_every_kind_of_failure(browser, hub, tmp_path):
    (tmp_path / "damaged.gguf").write_bytes(b"GGUF")
    nowhere = f"http://127.0.0.1:{free_port()}"
    models = {
        "absent": {"source": "org/absent"},
        "damaged": {"source": "damaged.gguf"},
        "far": {"source": f"{nowhere}/v1"},
        "exits": {"engine": "command", "options": {"command": ["false", "{port}"]}},
    }
    config = config_file(tmp_path, models, remotes={"attic": {"source": f"{nowhere}/attic/v1"}})
    with (
        serving("--config", config, env=hub.env) as (gateway, _),
        dashboard(browser, gateway, "logs") as page,
    ):
        for model in (*models, "unknown"):
            gateway.chat(model=model)
        config.write_text("modles = 1")
        for line in (
            "absent/default cannot be used: .*no such repository",
            "damaged/default cannot be used",
            "far/default cannot be used",
            "exits/command failed: .*status 1",
            r"for 'unknown' failed \(model_not_found\)",
            "Warning: a remote's models were not all listed. remote=attic",
            "The config was not reloaded: .*modles",
        ):
            expect(page.locator("#log-lines div", has_text=re.compile(line))).to_have_count(1)


def test_an_error_clears_when_its_file_is_mended(browser, tmp_path):
    (file := tmp_path / "m.gguf").write_bytes(b"GGUF")
    with (
        run_gateway({"models": {"m": {"source": str(file)}}}, reader(), installed=False) as gateway,
        dashboard(browser, gateway) as page,
    ):
        row = page.get_by_role("group", name="m/default")
        with page.expect_response("**/admin/load"):
            row.get_by_role("button", name="Load").click()
        gateway.chat()
        expect(row).to_contain_text("Failed")
        expect(row.locator(".problem")).to_contain_text("m.gguf")
        write_gguf(file)
        expect(row).to_contain_text("Not loaded")
        expect(row.locator(".problem")).to_have_count(0)


def test_the_state_follows_a_download_that_another_client_began(browser, hub):
    flowing = threading.Event()
    hub.spoil = lambda data: flowing.wait() and data
    with (
        run_gateway(
            {"models": {"m": {"source": "org/ggufs"}}}, reader(), installed=False
        ) as gateway,
        dashboard(browser, gateway) as page,
        ThreadPoolExecutor() as pool,
    ):
        row = page.get_by_role("group", name="m/default")
        expect(row).to_contain_text("Not fetched")
        pulled = pool.submit(gateway.http.post, "/api/pull", json={"model": "m", "stream": False})
        expect(row).to_contain_text("Fetching")
        flowing.set()
        pulled.result().raise_for_status()
        expect(row).to_contain_text("Not loaded")


def test_the_page_reconnects_after_its_key_was_refused(browser, tmp_path):
    def started(*keys):
        config = config_file(tmp_path, {}, server={"admin_keys": list(keys)})
        return serving("--config", config, "--port", port)

    def sign_in(key):
        page.get_by_label("Admin key").fill(key)
        page.keyboard.press("Enter")

    port = free_port()
    with contextlib.ExitStack() as pages:
        with started("old") as (gateway, _):
            page = pages.enter_context(dashboard(browser, gateway))
            status = page.get_by_role("status")
            sign_in("old")
            expect(status).to_have_text("Live")
        with started("new"):
            expect(page.get_by_role("alert")).to_have_text("That key is not valid.")
            check_accessibility(page)
        expect(status).to_have_text("Reconnecting")
        sign_in("new")
        expect(page.get_by_role("alert")).to_contain_text("once the page has reconnected")
        with started("new"):
            expect(status).to_be_empty()
            expect(page.locator("#refusal")).to_be_empty()
            sign_in("new")
            expect(status).to_have_text("Live")
            expect(page.get_by_role("link", name="Overview")).to_be_focused()
            page.get_by_role("button", name="Sign out").click()
            expect(page.get_by_label("Admin key")).to_be_visible()
        expect(status).to_have_text("Reconnecting")
        with started():
            expect(status).to_have_text("Live")


def test_another_gateways_devices_are_shown_until_it_dies(browser):
    card = ScriptedProbe(Device(id="cuda:0", name="Far card", memory=10 * GIB, temperature=55))
    engine = ScriptedEngine(["Hi."], device_kinds=("cuda",))
    tables = {"models": {"m": {"engine": "scripted", "memory": "2GiB"}}}
    with contextlib.ExitStack() as far, contextlib.ExitStack() as near:
        attic = far.enter_context(run_gateway(tables, [engine, card], installed=False))
        remotes = {"attic": {"source": f"{attic.url}/v1", "options": {"health_interval": "1h"}}}
        desk = near.enter_context(run_gateway({"remotes": remotes}))
        page = near.enter_context(dashboard(browser, desk))
        row, box = (
            page.get_by_role("group", name="m/attic"),
            page.get_by_role("article", name="attic"),
        )
        expect(row).to_be_visible()
        text_of(desk.chat())
        expect(row).to_contain_text("Loaded")
        expect(box).to_contain_text(re.compile("Up.*cuda:0 Far card.*2 GiB of 9 GiB · 55 °C"))
        check_accessibility(page)
        far.close()
        expect(row.locator(".state")).to_have_text("Down")
        expect(box).to_have_text("atticDownIt is not answering.")


def test_every_page_is_accessible_and_the_tabs_are_readable_on_a_phone(browser):
    with scripted(["Hi."]) as (gateway, _), dashboard(browser, gateway) as page:
        gateway.chat(), gateway.chat(model="absent")
        parts = "#latest summary", "#request-list summary", "#usage-keys td", "#model option"
        for view, part in zip(VIEWS, (*parts, "#client option", "#engines b"), strict=True):
            page.get_by_role("link", name=view, exact=True).click()
            expect(page.locator(part).first).to_be_attached()
            check_accessibility(page)
        page.set_viewport_size({"width": 320, "height": 640})
        words = page.locator("nav a").evaluate_all(
            """links => links.map(link => {
                const range = new Range();
                range.selectNodeContents(link);
                const size = parseFloat(getComputedStyle(link).fontSize);
                return { ...range.getBoundingClientRect().toJSON(), size };
            })"""
        )
        assert min(word["size"] for word in words) >= 14
        for one, other in itertools.pairwise(words):
            assert other["top"] > one["top"] or other["left"] - one["right"] >= 16


def test_the_focus_stays_where_the_work_is(browser, tmp_path):
    config = config_file(tmp_path, {})
    config.write_text('[models.m]\nengine = "scripted"\n[models.n]\nengine = "scripted"\n')
    with (
        run_gateway(config, [ScriptedEngine([threading.Event()])]) as gateway,
        dashboard(browser, gateway) as page,
        ThreadPoolExecutor() as pool,
    ):
        remove = page.get_by_role("button", name="Remove m")
        remove.press("Enter")
        expect(page.get_by_role("button", name="Keep")).to_be_focused()
        page.keyboard.press("Enter")
        expect(remove).to_be_focused()
        for key in ("Enter", "Shift+Tab", "Enter"):
            page.keyboard.press(key)
        expect(remove).to_have_count(0)
        expect(page.locator("#models")).to_be_focused()

        reply = pool.submit(gateway.chat, model="n")
        page.get_by_role("button", name="Cancel request").press("Enter")
        assert reply.result().status_code == 499
        expect(page.locator("#in-progress")).to_be_hidden()
        expect(page.locator("#view-overview")).to_be_focused()

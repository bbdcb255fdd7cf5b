"""The page of usage, and the pool on the overview."""

import pytest
from playwright.sync_api import expect

from infermux.sdk import Finish, Usage
from tests.api.support import bearer, ok, post
from tests.dashboard.browser import chromium, dashboard
from tests.fleet.test_lending import machine, tables
from tests.support import free_port, scripted, text_of


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))


def sign_in(page):
    page.get_by_label("Admin key").fill("a")
    page.get_by_role("button", name="Sign in").click()


@pytest.mark.parametrize("width", [320, 1280])
def test_usage_by_day_key_and_model(browser, width):
    guest = {"name": "<b>guest</b>", "key": "g", "tokens_per_day": 5000, "spend_per_month": 2}
    keys = {"config": {"server": {"api_keys": [guest], "admin_keys": ["a"]}}}
    script = ["Yes.", Finish("stop", Usage(1200, 300))]
    with (
        scripted(script, variant={"price": {"output": 1000}}, **keys) as (gateway, _),
        dashboard(browser, gateway, "usage", viewport={"width": width, "height": 800}) as page,
    ):
        sign_in(page)
        expect(page.locator("#usage-keys")).to_have_text("Nothing was used in this period.")
        ok(post(gateway, headers=bearer("g")))
        page.get_by_label("Period").select_option("Last year")
        row = page.locator("#usage-keys tbody tr > *")
        expect(row).to_contain_text(["<b>guest</b>", "1", "1,200", "0", "300", "0", "s", "0.30"])
        expect(page.locator("#usage-models tbody th")).to_have_text("m/scripted")
        expect(page.locator("#usage-charts .figure b")).to_have_text(["1.2K", "300", "1", "0.30"])
        expect(page.locator("#usage-charts svg").first).to_have_attribute("viewBox", "0 0 365 100")
        expect(page.locator("#allowances")).to_contain_text("of 5,000 tokens today")
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_overview_shows_each_box_and_the_split(browser):
    with machine(tables()) as attic:
        peers = {"attic": attic.url, "cellar": f"http://127.0.0.1:{free_port()}"}
        with machine(tables(peers)) as desk, dashboard(browser, desk) as page:
            sign_in(page)
            text_of(desk.chat(model="m3"))
            expect(page.get_by_label("attic/cpu")).to_contain_text("attic answers in")
            expect(page.get_by_label("attic/cpu").locator("li").first).to_contain_text("m3")
            expect(page.get_by_label("cellar")).to_contain_text("It is not answering.")
            expect(page.locator(".split")).to_contain_text("layers on attic/cpu")
            with dashboard(browser, attic) as lenders_page:
                sign_in(lenders_page)
                expect(lenders_page.locator("#devices")).to_contain_text("lent to desk")

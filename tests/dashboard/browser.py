"""Headless Chromium, whose every page fails its test if it breaks the content security policy."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from tests import assets
from tests.assets import programs

# It only keeps a failing test from hanging.
PATIENCE_MS = 90_000
# Playwright's own flags already turn off updates, sync and reports. This stops the rest.
_LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextlib.contextmanager
def chromium(*more_flags):
    program, environment = programs.chromium()
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        flags = [
            _LOOPBACK_ONLY,
            "--disable-gpu",
            "--disable-quic",
            "--no-proxy-server",
            *more_flags,
        ]
        browser = playwright.chromium.launch(executable_path=program, env=environment, args=flags)
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def dashboard(browser, gateway, view="", **options):
    problems = []

    def logged(message):
        # The gateway's refusals are logged too, and tests look at those on the page.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            problems.append(message.text)

    def requested(request):
        if not request.url.removeprefix("blob:").startswith((gateway.url, "data:")):
            problems.append(f"it asked for {request.url}")

    with contextlib.closing(browser.new_context(**options)) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("console", logged)
        page.on("request", requested)
        page.on("pageerror", problems.append)
        page.goto(f"{gateway.url}/ui#{view}")
        try:
            yield page
        finally:
            assert not problems


def check_accessibility(page):
    """axe-core must find no serious fault at a phone's width or a desktop's, in either theme."""
    page.evaluate(assets.axe_core().read_text())
    for width, theme in ((320, "light"), (1280, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=theme, reduced_motion="reduce")
        found = page.evaluate("axe.run({preload: false, resultTypes: ['violations']})")
        faults = [
            (fault["id"], node["html"][:200], node["failureSummary"])
            for fault in found["violations"]
            if fault["impact"] in ("serious", "critical")
            for node in fault["nodes"]
        ]
        assert not faults, (width, theme, faults)
        assert page.evaluate("document.documentElement.scrollWidth") <= width

"""Headless Chromium, whose every page fails its test if it breaks the content security policy."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from tests.assets import programs

# It only keeps a failing test from hanging.
PATIENCE_MS = 90_000
# Playwright's own flags already turn off updates, sync and reports. This stops the rest.
_LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextlib.contextmanager
def chromium():
    program, environment = programs.chromium()
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        flags = [_LOOPBACK_ONLY, "--disable-gpu", "--disable-quic", "--no-proxy-server"]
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

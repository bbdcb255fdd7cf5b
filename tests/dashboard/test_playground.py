"""The playground's chat: Markdown, untrusted output, and failures."""

import pytest
from playwright.sync_api import expect

from infermux.sdk import EngineFailed, Finish, ReasoningDelta, Text, Usage
from tests.dashboard.browser import check_accessibility, chromium, dashboard
from tests.dashboard.test_dashboard import say
from tests.support import http_server, scripted

CODE = 'if a < b:\n    print("<b>&amp;</b>")\n'
ANSWER = f"""## Steps

1. Use **bold**, `code` and [a link](https://example.org/page).
2. Go on.

```python
{CODE}```

| Name | Size |
|---|--:|
| a | {"1" * 80} |
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def test_markdown_is_rendered_and_can_be_copied(browser):
    script = [ReasoningDelta("Let me see."), *ANSWER, Finish("stop", Usage(900, 40, cached=700))]
    allowed = {"permissions": ["clipboard-read", "clipboard-write"]}
    with (
        scripted(script) as (gateway, _),
        dashboard(browser, gateway, "playground", **allowed) as page,
    ):
        say(page, "Show me.")
        expect(page.locator(".reply footer")).to_contain_text("700 of 900 prompt tokens cached")
        expect(page.locator(".reply header")).to_contain_text("scripted · cpu")
        expect(page.locator(".text :is(h2, strong, th)")).to_have_text(
            ["Steps", "bold", "Name", "Size"]
        )
        expect(page.locator(".text th").last).to_have_attribute("align", "right")
        expect(page.get_by_role("link", name="a link")).to_have_attribute(
            "rel", "noopener noreferrer"
        )
        expect(page.get_by_text("Let me see.")).to_be_hidden()
        page.get_by_text("Reasoning", exact=True).click()
        expect(page.get_by_text("Let me see.")).to_be_visible()
        for name, copied in (("Copy code", CODE), ("Copy", ANSWER)):
            page.get_by_role("button", name=name, exact=True).click()
            page.wait_for_function("navigator.clipboard.readText().then(Boolean)")
            assert page.evaluate("navigator.clipboard.readText()").strip() == copied.strip()
            page.evaluate("navigator.clipboard.writeText('')")
        check_accessibility(page)


@pytest.mark.parametrize("bypass_csp", [False, True], ids=["as served", "without the policy"])
def test_a_models_output_runs_nothing_and_fetches_nothing(browser, bypass_csp):
    asked = []
    with http_server(lambda request: asked.append(request.path) or request.answer(404)) as other:
        output = f"""<script>document.title = "ran"</script>

<img src="{other}/tag.png" onerror="document.title = 'ran'"> <svg onload="document.title = 'ran'">

![secret]({other}/image.png) ![own](/admin/ps) ![x][ref]
![y]({other}/"onerror="document.title='ran')

[one](javascript:document.title='ran') [two](JaVaScRiPt&#58;document.title='ran')
<javascript:document.title='ran'> [three](data:text/html,ran) [four](/unload) [five](//127.0.0.1/)

<link rel="prefetch" href="{other}/link"><style>@import "{other}/style";</style>
<iframe src="{other}">

```"><img src="{other}/fence.png">
code
```

[ref]: {other}/reference.png
"""
        with (
            scripted([*output]) as (gateway, _),
            dashboard(browser, gateway, "playground", bypass_csp=bypass_csp) as page,
        ):
            say(page, "Go.")
            expect(page.locator(".reply footer")).to_contain_text("tokens")
            expect(page.locator(".text")).to_contain_text('<script>document.title = "ran"</script>')
            active = ":is(script, img, svg, link, style, iframe, [onerror], [onload], [src])"
            expect(page.locator(f".text {active}")).to_have_count(0)
            links = page.locator(".text a").evaluate_all("all => all.map(link => link.href)")
            assert len(links) == 3
            assert all(link.startswith(other) for link in links)
            page.get_by_text("[one]").click(position={"x": 8, "y": 8})
            assert page.title() == "infermux"
    assert not asked


def test_a_failed_message_can_be_retried_and_leaves_no_gap(browser):
    failures = {"One.": 1, "Two.": 1, "Bad.": 1}

    def script(request):
        if failures.pop(request.messages[-1].parts[0].text, None):
            return ["", EngineFailed("It broke.")]
        return ["Fine."]

    def said():
        return [m.parts for m in engine.requests[-1].messages if m.role == "user"]

    with scripted(script) as (gateway, engine), dashboard(browser, gateway, "playground") as page:
        notices, footers = page.locator(".reply .notice"), page.locator(".reply footer")
        say(page, "One.")
        expect(notices).to_contain_text("It broke.")
        page.get_by_role("button", name="Retry").press("Enter")
        expect(page.locator(".text")).to_have_text(["Fine."])
        expect(page.get_by_label("Message")).to_be_focused()
        expect(notices).to_have_count(0)
        for count, text in enumerate(("Two.", "Three."), 2):
            expect(footers).to_have_count(count - 1)
            say(page, text)
        expect(footers).to_have_count(3)
        assert said() == [(Text(text),) for text in ("One.", "Two.", "Three.")]
        check_accessibility(page)

        page.get_by_role("button", name="Remove").click()
        say(page, "Four.")
        expect(footers).to_have_count(3)
        assert said() == [(Text(text),) for text in ("One.", "Three.", "Four.")]

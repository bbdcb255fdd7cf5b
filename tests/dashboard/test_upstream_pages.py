"""A page that a model's server sends, in the same tab as the dashboard."""

import contextlib
from urllib.parse import urlencode

from infermux.testing import run_gateway
from tests.dashboard.browser import chromium
from tests.support import echo_server

SCRIPT = """<script>
const tried = async (f) => { try { return String(await f()); } catch { return "refused"; } };
Promise.all([() => sessionStorage.getItem("secret"), async () => (await fetch("/admin/ps")).status]
  .map(tried)).then((found) => { document.title = found.join(); });
</script>"""


def test_it_reads_neither_the_dashboards_key_nor_admin():
    with (
        run_gateway({"models": {"m": echo_server()}}) as gateway,
        chromium() as browser,
        contextlib.closing(browser.new_page()) as page,
    ):
        page.goto(f"{gateway.url}/ui")
        page.evaluate("sessionStorage.setItem('secret', 'key')")
        page.goto(f"{gateway.url}/upstream/m/page?{urlencode({'html': SCRIPT})}")
        page.wait_for_function("document.title")
        assert page.title() == "refused,refused"

"""The log has no prompt, and a log that cannot be written stops nothing."""

import signal
from pathlib import Path

import pytest

from infermux.testing import wait_until
from tests.api.support import CHAT, bearer, ok, post
from tests.support import config_file, http_server, scripted, serving

pytestmark = pytest.mark.slow


@pytest.mark.skipif(
    not Path("/dev/full").exists(), reason="There is no device that is always full."
)
def test_with_the_logs_disk_full_models_load_keys_are_revoked_and_sigterm_is_heeded(tmp_path):
    with scripted() as (far, _), Path("/dev/full").open("w") as full:
        models = {"m": {"source": f"{far.url}/v1"}}
        file = config_file(tmp_path, models, server={"api_keys": ["a", "b", "c"]})
        with serving("--config", file, stderr=full) as (gateway, process):
            for revoked, kept in (("a", ["b", "c"]), ("b", ["c"])):
                ok(post(gateway, CHAT, bearer(revoked)))
                config_file(tmp_path, models, server={"api_keys": kept})
                wait_until(lambda key=revoked: post(gateway, CHAT, bearer(key)).status_code == 401)
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0


def test_a_servers_error_that_quotes_the_prompt_is_redacted(tmp_path):
    def answer(request):
        body = request.rfile.read(int(request.headers.get("content-length", 0))).decode()
        request.answer(
            *((500, {"error": f"Bad: {body}"}) if body else (200, {"data": [{"id": "m"}]}))
        )

    with http_server(answer) as url, (log := tmp_path / "log").open("w") as stderr:
        file = config_file(tmp_path, {"m": {"source": f"{url}/v1"}})
        with serving("--config", file, stderr=stderr) as (gateway, _):
            assert "tulip" in gateway.chat("The password is tulip.").text
            wait_until(lambda: '"request"' in log.read_text())
            assert "tulip" not in gateway.http.get("/admin/logs").text
    assert "variant failed" in log.read_text()
    assert "tulip" not in log.read_text()

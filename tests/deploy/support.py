"""Running a program's server for the length of a test."""

import contextlib
import subprocess

import httpx

from infermux.testing import wait_until
from tests.assets import ROOT

DEPLOY = ROOT / "deploy"


@contextlib.contextmanager
def daemon(command, log, client, ready_path):
    def ready():
        assert process.poll() is None, log.read_text()[-3000:]
        with contextlib.suppress(httpx.TransportError):
            return client.get(ready_path).is_success

    with (
        client,
        log.open("wb") as output,
        subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as process,
    ):
        try:
            wait_until(ready, 300)
            yield client
        finally:
            process.kill()

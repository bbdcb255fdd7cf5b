"""A real gateway on a loopback port, in a thread of the test's own process."""

import contextlib
import functools
import json
import os
import ssl
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import httpx
from msgspec import structs
from prometheus_client.parser import text_string_to_metric_families

from infermux.config.load import load_config, parse_config
from infermux.core.units import Duration
from infermux.http_server import Server
from infermux.registry import Plugins
from infermux.system import loop

_TIMEOUT_SECONDS = 300


def wait_until(condition: Callable[[], object], timeout: float = 60) -> None:
    """Poll until `condition` is true. The timeout only keeps a failing test from hanging."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"still false after {timeout} s: {condition}")
        time.sleep(0.01)


class RunningGateway:
    def __init__(self, url: str, http: httpx.Client) -> None:
        self.url = url
        self.http = http

    def chat(self, text: str = "Hello.", **fields: Any) -> httpx.Response:
        return self.http.post("/v1/chat/completions", json=_chat_body(text, fields))

    @contextlib.contextmanager
    def stream(self, text: str = "Hello.", **fields: Any) -> Iterator[Iterator[dict[str, Any]]]:
        """Yield the chunks of a streamed chat. Leaving the context disconnects."""
        body = _chat_body(text, fields | {"stream": True})
        with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            lines = response.iter_lines()
            yield (json.loads(line[6:]) for line in lines if line.startswith("data: {"))

    def metric(self, name: str, **labels: str) -> float:
        """Return the sum of the samples of `infermux_NAME` that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"infermux_{name}" and labels.items() <= sample.labels.items()
        )


@functools.cache
def _ssl_context() -> ssl.SSLContext:
    """Cached, because loading the certificates would be a third of a gateway's start-up."""
    return httpx.create_ssl_context(trust_env=False)


def _chat_body(text: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], **fields}


@contextlib.contextmanager
def run_gateway(
    config: dict[str, Any] | Path, plugins: Iterable[object] = (), *, installed: bool = True
) -> Iterator[RunningGateway]:
    """Serve a config file, or its tables, with `plugins` and by default the installed ones too.

    Unless the tables say otherwise, no snapshot goes to disk, where a later test would find it.
    Unless INFERMUX_HOME is set, usage goes to a temporary folder, and not to the user's records.
    """
    if isinstance(config, Path):
        parsed = load_config(config)
    else:
        parsed = parse_config({"snapshots": {"disk": 0}} | config)
    listening = structs.replace(parsed.server, port=0, drain_timeout=Duration(1))
    parsed = structs.replace(parsed, server=listening)
    server = Server(parsed, Plugins(plugins, installed=installed))
    scratch = tempfile.TemporaryDirectory()
    if not os.environ.get("INFERMUX_HOME"):
        server.gateway.usage.keep_in(Path(scratch.name))
    thread = threading.Thread(target=lambda: loop.run(server.run_until_stopped()), daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started or not thread.is_alive())
        with httpx.Client(
            base_url=server.url, timeout=_TIMEOUT_SECONDS, trust_env=False, verify=_ssl_context()
        ) as http:
            yield RunningGateway(server.url, http)
    finally:
        server.should_exit = True
        thread.join(_TIMEOUT_SECONDS)
        scratch.cleanup()
        assert not thread.is_alive(), "the gateway did not shut down"

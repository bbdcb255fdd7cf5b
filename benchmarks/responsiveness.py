"""How long /health takes while an engine reads a long prompt, and what batching gains.

Run it with `make bench`. llama-server runs beside the two in-process engines, as the peer.
"""

import contextlib
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from infermux.testing import wait_until
from tests import assets
from tests.assets import llama_cpp
from tests.support import free_port, serving

RUNS = 3
PROMPT_TOKENS = 2500
REPLY_TOKENS = 96


@contextlib.contextmanager
def infermux(engine):
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.toml")
        config.write_text(f'models.m = {{ source = "{assets.SMOL}", engine = "{engine}" }}')
        with serving("--config", config, stderr=subprocess.DEVNULL) as (gateway, _):
            yield gateway.http


@contextlib.contextmanager
def llama_server():
    def ready():
        with contextlib.suppress(httpx.TransportError):
            return http.get("/health").status_code == 200

    port = free_port()
    command = [llama_cpp.native_server(), "--model", assets.smol_gguf(), "--port", str(port)]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http,
    ):
        try:
            wait_until(ready)
            yield http
        finally:
            process.kill()


def complete(http, prompt, tokens):
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0}
    return http.post("/v1/completions", json=body).raise_for_status().json()["usage"]


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def health_during_prefill(http, run):
    """The time of each /health call, made 20 ms apart for as long as the prompt takes."""
    # Each run starts with another token, so that none is cached.
    prompt = [1000 + run + position % 500 for position in range(PROMPT_TOKENS)]
    with ThreadPoolExecutor(1) as pool:
        reading, waits = pool.submit(complete, http, prompt, 1), []
        while not reading.done():
            waits.append(seconds(lambda: http.get("/health").raise_for_status()))
            time.sleep(0.02)
    assert reading.result()["prompt_tokens"] == PROMPT_TOKENS
    return waits


def tokens_per_second(http, streams):
    def count(start):
        prompt = "".join(f" {number}," for number in range(start, start + 6))
        return complete(http, prompt, REPLY_TOKENS)["completion_tokens"]

    with ThreadPoolExecutor(streams) as pool:
        began = time.perf_counter()
        return sum(pool.map(count, range(10, 10 + 10 * streams, 10))) / (
            time.perf_counter() - began
        )


def main():
    llama_cpp.use_home()
    servers = {
        "llama-server": llama_server,
        "infermux, llamacpp": lambda: infermux("llamacpp"),
        "infermux, openvino": lambda: infermux("openvino"),
    }
    print("| | /health median, ms | worst, ms | One reply, tok/s | Four, tok/s | Four, to peer |")
    print("|---|---|---|---|---|---|")
    peer = None
    for name, start in servers.items():
        with start() as http:
            complete(http, "Warm up.", 4)
            one, four = (
                statistics.median(tokens_per_second(http, streams) for _ in range(RUNS))
                for streams in (1, 4)
            )
            waits = [1000 * w for run in range(RUNS) for w in health_during_prefill(http, run)]
        peer = peer or four
        figures = (statistics.median(waits), max(waits), one, four)
        print(f"| {name} | {' | '.join(f'{x:.0f}' for x in figures)} | {four / peer:.2f} |")


if __name__ == "__main__":
    main()

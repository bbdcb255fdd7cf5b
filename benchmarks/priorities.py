"""How long a person waits for a model that has a batch job queued on it."""

import statistics
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks import peers
from benchmarks.agent import ask
from benchmarks.tables import print_table
from infermux.testing import RunningGateway, wait_until
from tests import assets
from tests.assets import llama_cpp

JOBS, TURNS = 50, 9
ENGINES = ("llamacpp", "openvino", "llama-server")


def person(http, first):
    """Each question is new, so that both measurements have the same prefill."""
    questions = (
        f"{n}. Write a long story about the ship of that number."
        for n in range(first, first + TURNS)
    )
    replies = [ask(http, [question], 16) for question in questions]
    return statistics.median(r.first_token for r in replies), statistics.median(
        r.rate for r in replies
    )


def measure(engine):
    options = {"command": [assets.llama_server()]} if engine == "llama-server" else {}
    with (
        peers.started(peers.infermux_engine, assets.smol_gguf(), engine, options) as server,
        httpx.Client(base_url=server.url, timeout=900, trust_env=False) as http,
        httpx.Client(
            base_url=server.url,
            timeout=900,
            trust_env=False,
            headers={"x-infermux-priority": "low"},
        ) as batch,
        ThreadPoolExecutor(JOBS) as pool,
    ):
        ask(http, ["Say hello."], 4)
        idle, idle_rate = person(http, 10)
        stories = (f"Write a long story about town number {n}." for n in range(JOBS))
        jobs = [pool.submit(ask, batch, [story], 64) for story in stories]
        gateway = RunningGateway(server.url, http)
        wait_until(lambda: any(job.done() for job in jobs))
        busy, busy_rate = person(http, 20)
        queued = gateway.metric("requests_waiting")
        finished = sum(job.result().tokens > 0 for job in jobs)
    return {
        "Idle, s": idle,
        "Behind the batch, s": busy,
        "Ratio": busy / idle,
        "Idle, tok/s": idle_rate,
        "Beside the batch, tok/s": busy_rate,
        "Still queued": queued,
        "Finished": finished,
    }


if __name__ == "__main__":
    llama_cpp.use_home()
    print_table({engine: measure(engine) for engine in ENGINES})

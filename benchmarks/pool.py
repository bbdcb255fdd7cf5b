"""SmolLM3 with half of its layers on another machine, beside llama-server with bare `--rpc`.

Every row has the same split and the same threads. They take turns at each reply. Drafts are off, so
that each token crosses the link. A proxy shapes the link of the last rows, in both directions.
"""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from benchmarks import peers
from benchmarks.agent import ONCE, ask
from benchmarks.tables import print_table
from infermux.sdk import installation
from infermux.testing import wait_until
from tests import assets
from tests.assets import llama_cpp
from tests.pool.cable import Cable
from tests.pool.machines import Machine
from tests.support import free_port

RUNS = int(os.environ.get("RUNS", "8"))
TOKENS, CONTEXT = 24, 4096
BORROWER_MIB, LENDER_MIB = 1900, 1900
BARE = "llama-server, bare --rpc"
LINKS = {
    "1 Gbit/s, 1 ms": {"bits_per_second": 1e9, "round_trip_seconds": 0.001},
    "200 Mbit/s, 10 ms": {"bits_per_second": 2e8, "round_trip_seconds": 0.01},
}
# As the gateway sets it. By default a waiting thread spins for longer, which on one machine would
# take the cores from the other process.
SPIN = {"GOMP_SPINCOUNT": "10000"}
DIRECT = {"chat_template_kwargs": {"enable_thinking": False}}


@contextlib.contextmanager
def through_tunnel(folder, engine, link):
    """Yields a client, the split, and the figures of two loads."""
    model = {"engine": engine, "source": str(assets.smollm3_gguf("Q4_K_M")), "context": CONTEXT}
    model["options"] = {"speculate": False}
    lender = Machine(folder / "attic", LENDER_MIB, pool={"timeout": 60})
    # The server needs no child process, so this leaves both engines the same room for layers.
    size = BORROWER_MIB - 10 * (engine == "llama-server")
    desk = Machine(folder / "desk", size, {"a": model}, pool={"timeout": 60})
    with Cable(lender.port, **link or {}) as cable:
        desk.borrow_from(attic=cable.url if link else lender.url)
        with lender, desk:
            figures, before = {}, 0
            for name in ("First load", "Second load"):
                desk.admin("unload", model="a")
                began, split = time.perf_counter(), desk.admin("load", model="a")["split"]
                figures[f"{name}, s"] = time.perf_counter() - began
                sent = desk.gateway.metric("peer_bytes_total", kind="sent")
                figures[f"{name}, MiB sent"], before = (sent - before) / 2**20, sent
            desk.gateway.http.headers.update(ONCE | {"authorization": "Bearer admin-key"})
            yield desk.gateway.http, split, figures


@contextlib.contextmanager
def bare_rpc(split):
    program, rpc_port = installation("llama-server").program, free_port()
    threads = "--threads", str(psutil.cpu_count(logical=False))

    def describe(folder, port):
        command = [program("llama-server"), "--model", assets.smollm3_gguf("Q4_K_M"), *threads]
        command += ["--rpc", f"127.0.0.1:{rpc_port}", "--device", "RPC0", "--fit", "off"]
        command += ["--gpu-layers", split["gpu_layers"][0], "--ctx-size", CONTEXT, "--port", port]
        return [*command, "--override-tensor", r"^(output|token_embd)\.weight$=CPU"], SPIN

    command = [program("ggml-rpc-server"), "--port", str(rpc_port), *threads]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=SPIN, **quiet) as server:
        try:
            wait_until(psutil.Process(server.pid).net_connections)
            with (
                peers.started(describe, ready="/health") as running,
                httpx.Client(
                    base_url=running.url, headers=ONCE, timeout=900, trust_env=False
                ) as http,
            ):
                yield http, running.start_up
        finally:
            server.kill()


def main():
    llama_cpp.use_home()
    rows = {f"infermux, {engine}": (engine, None) for engine in ("llamacpp", "llama-server")}
    rows |= {f"infermux, llamacpp, {name}": ("llamacpp", link) for name, link in LINKS.items()}
    clients, loads = {}, {}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for number, (name, row) in enumerate(rows.items()):
            opened = stack.enter_context(through_tunnel(folder / str(number), *row))
            clients[name], split, loads[name] = opened
            print(name, split, flush=True)
        clients[BARE], seconds = stack.enter_context(bare_rpc(split))
        print(f"{BARE} loaded in {seconds:.1f} s.")
        rates = {name: [] for name in clients}
        for run in range(RUNS + 1):
            for name in list(clients)[:: 1 if run % 2 else -1]:
                text = f"Write story number {run}."
                rates[name].append(
                    ask(clients[name], [text], TOKENS, ignore_eos=True, **DIRECT).rate
                )
    # The first reply only warms each one up.
    ratios = {n: [a / b for a, b in zip(r, rates[BARE], strict=True)][1:] for n, r in rates.items()}
    print_table(
        {
            name: {"Tok/s": statistics.median(rates[name][1:]), "Ratio": statistics.median(found)}
            | {"Lowest": min(found), "Highest": max(found)}
            for name, found in ratios.items()
        }
    )
    print_table(loads)


if __name__ == "__main__":
    main()

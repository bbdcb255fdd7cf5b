"""Two short runs: a greedy key beside three modest ones, and a gateway whose disks are full."""

import asyncio
import contextlib
import statistics
import sys
import time
from collections import Counter
from pathlib import Path
from random import Random

import aiohttp

from benchmarks.soak.subject import echo_environment
from tests import assets
from tests.assets import llama_cpp
from tests.support import config_file, serving

MODEST, GREEDY = ("one", "two", "three"), "greedy"
SLOTS, GREEDY_REQUESTS = 2, 540
REPLY_TOKENS, TOKEN_SECONDS = 20, 0.01
_FULL_FOLDERS = ("log", "home/cache", "home/state")
# Each of those is a small file system that only the gateway sees, which needs no root.
_WITH_SMALL_DISKS = """for f in {folders}; do mount -t tmpfs -o size=64m disk "$f" || exit; done
exec "$@" 2>log/gateway"""


def beside_a_greedy_key(folder, seconds):
    """The problems, and a line of figures. A wait is the time to a reply's first token."""
    models = {"m": {"engine": "echo", "slots": SLOTS}}
    config = config_file(folder, models, server={"api_keys": [*MODEST, GREEDY]})
    with (
        (folder / "gateway.log").open("wb") as log,
        serving("--config", config, env=echo_environment(folder), stderr=log) as (gateway, _),
    ):
        (alone, _), (beside, statuses) = (
            asyncio.run(_traffic(gateway.url, seconds, count)) for count in (0, GREEDY_REQUESTS)
        )
    reply = REPLY_TOKENS * TOKEN_SECONDS
    before, after = (statistics.quantiles(waits, n=20)[-1] for waits in (alone, beside))
    problems = [
        f"a modest key got {status}" for key, status in statuses if key != GREEDY and status != 200
    ]
    problems += ["the greedy key delayed the others"] * (after > 2 * before + reply)
    figures = f"95th-percentile wait {before:.3f} s alone and {after:.3f} s beside it"
    figures += f", with replies of {reply:g} s"
    return (
        problems,
        f"{figures}. {len(beside)} modest replies, {statuses[GREEDY, 200]} greedy ones.",
    )


async def _traffic(url, seconds, greedy_requests):
    waits, statuses, random = [], Counter(), Random(0)
    body = {"prompt": f"tag {REPLY_TOKENS} {TOKEN_SECONDS} finish", "stream": True}

    async def client(session, key):
        while True:
            if key != GREEDY:
                await asyncio.sleep(random.uniform(0, 0.4))
            began, headers = time.monotonic(), {"x-api-key": key}
            async with session.post(f"{url}/v1/completions", json=body, headers=headers) as reply:
                if key != GREEDY:
                    waits.append(time.monotonic() - began)
                await reply.read()
            statuses[key, reply.status] += 1
            await asyncio.sleep(float(reply.headers.get("retry-after", 0)))

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
                for key in (*MODEST, *[GREEDY] * greedy_requests):
                    group.create_task(client(session, key))
    return waits, statuses


def with_full_disks(folder, seconds):
    """Two models swap, and save their caches and responses, before, while and after it is full."""
    for name in _FULL_FOLDERS:
        (folder / name).mkdir(parents=True)
    llama_cpp.install_into(folder / "home")
    model = {"source": assets.smol_gguf(), "context": 1024, "memory": "400MiB"}
    tables = {"devices": {"cpu": {"memory": "600MiB"}}, "snapshots": {"memory": 0}}
    config = config_file(folder, {"a": model, "b": model}, **tables)
    script = _WITH_SMALL_DISKS.format(folders=" ".join(_FULL_FOLDERS))
    command = (
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        "sh",
        sys.executable,
        "-m",
        "infermux",
    )
    options = {"command": command, "cwd": folder, "env": {"INFERMUX_HOME": str(folder / "home")}}
    outcomes, problems = Counter(), []
    with serving("--config", config, **options) as (gateway, process):
        fillers = [Path(f"/proc/{process.pid}/cwd", name, "filler") for name in _FULL_FOLDERS]
        for phase in ("before", "full", "after"):
            for filler in fillers:
                filler.unlink(missing_ok=True)
                with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
                    while phase == "full":
                        file.write(bytes(2**16))
            until = time.monotonic() + seconds / 3
            while (
                time.monotonic() < until
                or sum(n for key, n in outcomes.items() if key[0] == phase) < 8
            ):
                count = outcomes.total()
                text = f"{count}. " + " ".join(f"Shelf {n} holds box {count}." for n in range(20))
                asked = {
                    "model": "ab"[count % 2],
                    "input": text,
                    "store": count % 4 < 2,
                    "max_output_tokens": 2,
                }
                reply = gateway.http.post("/v1/responses", json=asked)
                outcomes[phase, reply.status_code, reply.headers.get("x-infermux-left-out")] += 1
        problems += [
            f"logged: {line}"
            for line in fillers[0].with_name("gateway").read_text().splitlines()
            if "Traceback" in line
        ]
        process.terminate()
        problems += [f"SIGTERM gave {status}" for status in [process.wait(120)] if status]
    unstored = {phase for phase, _, left_out in outcomes if left_out == "store"}
    problems += [
        f"a request got {status} ({phase})" for phase, status, _ in outcomes if status != 200
    ]
    problems += [f"responses went unstored in {unstored or 'no phase'}"] * (unstored != {"full"})
    full = sum(count for key, count in outcomes.items() if key[0] == "full")
    return problems, f"{outcomes.total()} requests, {full} of them with the disks full."

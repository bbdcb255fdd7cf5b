"""The CPU time that a gateway spends on a request and on a chunk, beside its peers.

Run it with `make bench`, or name some of the gateways. Each relays to benchmarks/stub.py, and is
charged with the CPU time of its whole process tree, which a noisy machine disturbs less than it
does the clock.
"""

import asyncio
import json
import resource
import statistics
import sys

import aiohttp
import uvloop

from benchmarks import peers
from benchmarks.tables import print_table
from infermux.testing import wait_until

RUNS, WIDTH, CHUNKS, CROWD = 3, 32, 200, 1000
# Each with how it starts, and the number of small requests in a run.
GATEWAYS = {
    "infermux": (peers.infermux_relay, 2000),
    "LiteLLM": (peers.litellm, 256),
    "sglang-router": (peers.sglang_router, 2000),
    "nginx": (peers.nginx, 4000),
}


def body(messages, **fields):
    return json.dumps({"model": "stub", "max_tokens": 1, "messages": messages} | fields).encode()


def agent_body(lines):
    """20 tools and 61 messages: about 100 kB with 100 lines in each."""
    fields = {f"p{n}": {"type": "string", "description": "a value"} for n in range(5)}
    tool = {
        "description": "does a thing " * 40,
        "parameters": {"type": "object", "properties": fields},
    }
    tools = [{"type": "function", "function": tool | {"name": f"t{n}"}} for n in range(20)]
    roles = ["user", "assistant"] * 30 + ["user"]
    return body(
        [{"role": role, "content": "line of code\n" * lines} for role in roles], tools=tools
    )


HELLO = [{"role": "user", "content": "hi"}]
SMALL, STREAM = body(HELLO), body(HELLO, stream=True, max_tokens=CHUNKS)
AGENT, HUGE = agent_body(100), agent_body(12_000)


async def send(url, data, count, width):
    """Returns the number of replies that were not whole."""
    headers = {"content-type": "application/json", "authorization": f"Bearer {peers.KEY}"}
    words, turns = CHUNKS if data is STREAM else 1, iter(range(count))

    async def client():
        failures = 0
        for _ in turns:
            async with http.post(f"{url}/v1/chat/completions", data=data, headers=headers) as reply:
                failures += (await reply.read()).count(b"word") != words or reply.status != 200
        return failures

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        return sum(await asyncio.gather(*(client() for _ in range(width))))


def cost(server, data, count, width=WIDTH):
    """Microseconds of CPU for each request."""

    def spent():
        return sum(sum(process.cpu_times()[:2]) for process in server.tree())

    before = spent()
    failures = uvloop.run(send(server.url, data, count, width))
    assert not failures, f"{failures} of {count} requests failed"
    return (spent() - before) / count * 1e6


def median(measure):
    return statistics.median(measure() for _ in range(RUNS))


def measure(server, count):
    resident = sum(process.memory_info().rss for process in server.tree()) / 2**20
    # A router may list a model before it will route to it.
    wait_until(lambda: not uvloop.run(send(server.url, SMALL, 1, 1)))
    cost(server, SMALL, 100)
    return {
        "Small request, µs": median(lambda: cost(server, SMALL, count)),
        "Agent request, µs": median(lambda: cost(server, AGENT, count // 2)),
        "Chunk, µs": median(lambda: cost(server, STREAM, max(count // 16, WIDTH))) / CHUNKS,
        "Idle memory, MiB": resident,
        "Start-up, s": server.start_up,
    }


def at_scale(server, usual):
    crowd = median(lambda: cost(server, STREAM, CROWD, CROWD)) / CHUNKS
    huge = median(lambda: cost(server, HUGE, 8, 2)) / len(HUGE)
    chunk, byte = usual["Chunk, µs"], usual["Agent request, µs"] / len(AGENT)
    return {
        f"{CROWD:,} streams, µs a chunk": {
            "Usual size": chunk,
            "Large": crowd,
            "Ratio": crowd / chunk,
        },
        f"{len(HUGE) / 1e6:.0f} MB request, ns a byte": {
            "Usual size": byte * 1000,
            "Large": huge * 1000,
            "Ratio": huge / byte,
        },
    }


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    rows, scale = {}, {}
    with peers.started(peers.stub) as stub:
        for name in sys.argv[1:] or GATEWAYS:
            describe, count = GATEWAYS[name]
            with peers.started(describe, stub.url) as server:
                rows[name] = measure(server, count)
                if name == "infermux":
                    scale = at_scale(server, rows[name])
    if {"infermux", "LiteLLM"} <= rows.keys():
        ours, theirs = rows["infermux"], rows["LiteLLM"]
        rows["LiteLLM ÷ infermux"] = {key: theirs[key] / ours[key] for key in ours}
    print_table(rows)
    print_table(scale)


if __name__ == "__main__":
    main()

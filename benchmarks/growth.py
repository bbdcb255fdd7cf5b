"""Whether the gateway's cost grows faster than its queue, a conversation or a prompt does."""

import asyncio
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.soak.subject import Subject
from benchmarks.soak.wire import Connection, Response
from benchmarks.tables import print_table
from infermux.system import descriptors
from tests import assets

RUNS = 3


class Models:
    """`held` has one slot, so that all other requests wait behind a slow one."""

    def config(self, edition, environment):
        models = {
            "held": {"engine": "echo", "slots": 1},
            "smol": {"source": assets.smol_gguf(), "engine": "llamacpp", "context": 8192},
        }
        return {"models": models, "server": {}, "limits": {"waiting": 9999, "connections": 9999}}


def cpu_seconds(subject):
    return sum(subject.process.cpu_times()[:2])


async def per_waiting_request(subject, count):
    async def ask(prompt):
        connection = Connection(subject.port)
        body = {"model": "held", "messages": [{"role": "user", "content": prompt}]}
        data, key = json.dumps(body).encode(), subject.key("stays")
        await connection.send("/v1/chat/completions", data, "application/json", key, "normal")
        return connection

    began, blocker = cpu_seconds(subject), await ask("tag 1 9999 finish")
    waiting = [await ask("tag 1 0 finish") for _ in range(count)]
    while (await subject.get("/admin/ps"))["waiting"] < count:  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    blocker.close()
    for connection in waiting:
        await connection.read(response := Response())
        assert response.status == 200, response.body
        connection.close()
    return (cpu_seconds(subject) - began) / count


def turns(count, *, calls):
    """An agent's conversation, in Anthropic's shape or in OpenAI's."""
    found = []
    for n in range(count // 2):
        if calls:
            use = {"type": "tool_use", "id": f"c{n}", "name": "read", "input": {"line": n}}
            result = {"type": "tool_result", "tool_use_id": f"c{n}", "content": f"Line {n}."}
            found += [
                {"role": "assistant", "content": [use]},
                {"role": "user", "content": [result]},
            ]
        else:
            found += [{"role": role, "content": f"Turn {n}."} for role in ("assistant", "user")]
    return [{"role": "user", "content": "Begin."}, *found[2:]]


def per_message(subject, http, count, model, path):
    messages = turns(count, calls="messages" in path)
    if model == "held":
        messages[-1] = {"role": "user", "content": "tag 1 0 finish"}
    body, repeats = json.dumps({"model": model, "messages": messages}), 40_000 // count
    began = cpu_seconds(subject)
    for _ in range(repeats):
        http.post(path, content=body).raise_for_status()
    return (cpu_seconds(subject) - began) / count / repeats


def slowest_health_check(http, path):
    text = "The tide turned at four, and the boats came in one by one. " * 850_000
    body = json.dumps({"model": "smol", "messages": [{"role": "user", "content": text}]}).encode()
    with ThreadPoolExecutor() as pool:
        began, reply, waits = time.perf_counter(), pool.submit(http.post, path, content=body), []
        while not reply.done():
            waits.append(http.get("/health").elapsed.total_seconds())
            time.sleep(0.02)
    seconds = time.perf_counter() - began
    return {
        "Status": reply.result().status_code,
        "Seconds": seconds,
        "Worst /health, s": max(waits),
    }


def compared(measure, size):
    small, large = (statistics.median(measure(n) for _ in range(RUNS)) for n in (size // 10, size))
    return {"At a tenth, µs": small * 1e6, "At full size, µs": large * 1e6, "Ratio": large / small}


def main():
    descriptors.raise_limit()
    with (
        tempfile.TemporaryDirectory() as folder,
        (subject := Subject(Models(), Path(folder))).running(),
    ):
        key, url = {"x-api-key": subject.key("stays")}, subject.admin.base_url
        http = httpx.Client(base_url=url, headers=key, timeout=900, trust_env=False)
        with asyncio.Runner() as runner:
            queued = compared(lambda n: runner.run(per_waiting_request(subject, n)), 5000)
        rows = {"A request, among 5,000 waiting": queued}
        for label, *target in (
            ("chat", "held", "/v1/chat/completions"),
            ("tool calls", "held", "/v1/messages"),
            ("rendered and counted", "smol", "/v1/messages/count_tokens"),
        ):
            rows[f"A message, among 20,000: {label}"] = compared(
                lambda n, target=target: per_message(subject, http, n, *target), 20_000
            )
        print_table(rows)
        paths = "/v1/chat/completions", "/v1/messages/count_tokens"
        print_table({f"50 MB to {path}": slowest_health_check(http, path) for path in paths})


if __name__ == "__main__":
    main()

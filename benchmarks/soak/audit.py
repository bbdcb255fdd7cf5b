"""The checks. Each gives the problems that it finds."""

import asyncio
import time
from dataclasses import dataclass

from benchmarks.soak.subject import LEAVES, STAYS
from benchmarks.soak.traffic import PATHS
from tests.support import alive

# How much the second half of a run may add to the most memory that the first half left in use.
GROWTH = 0.03
_SETTLE_SECONDS = 120


@dataclass
class Rest:
    """The gateway's process, with no client and no model."""

    memory: int
    descriptors: int
    threads: int


async def eventually(check, *arguments):
    deadline = time.monotonic() + _SETTLE_SECONDS
    while (problems := await check(*arguments)) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    return problems


async def over_budget(subject):
    devices = (await subject.get("/admin/devices"))["devices"]
    return [f"over budget: {device}" for device in devices if device["reserved"] > device["budget"]]


async def leases(subject):
    state, metric = await subject.get("/admin/ps"), await subject.scrape()
    busy = [i for i in state["instances"] if i["requests"] or i["state"] != "ready"]
    counts = state["waiting"], metric("requests_running"), metric("requests_waiting")
    return [f"still busy: {busy}, queued and gauges {counts}"] if busy or any(counts) else []


async def leftovers(subject):
    """Unload everything, and see what remains."""
    for instance in (await subject.get("/admin/ps"))["instances"]:
        await subject.post("/admin/unload", model=instance["model"])
    subject.children()
    subject.descendants = {p for p in subject.descendants if p.is_running()}
    metric = await subject.scrape()
    found = {
        "instances": (await subject.get("/admin/ps"))["instances"],
        "reserved bytes": metric("device_memory_bytes", kind="reserved"),
        "processes": [p for p in subject.descendants if alive(p.pid)] + subject.children(),
        "temporary files": list(subject.temporary.glob("infermux-*")),
    }
    return [f"leaked {name}: {what}" for name, what in found.items() if what]


async def at_rest(subject):
    """The least of several looks, since a device probe or a clean-up may be running during one."""
    process, looks = subject.process, []
    for _ in range(25):
        await asyncio.sleep(0.1)
        # Without mapped files: the kernel drops those as it likes, which could hide a leak.
        info = process.memory_info()
        private = info.rss - getattr(info, "shared", 0)
        looks.append((private, process.num_fds(), process.num_threads()))
    return Rest(*map(min, zip(*looks, strict=True)))


async def counters(subject, tally):
    metric, problems = await subject.scrape(), []

    def expect(least, most, name, **labels):
        if not least <= (value := metric(name, **labels)) <= most:
            problems.append(f"{name}{labels} is {value}, but the clients saw {least} to {most}")

    def exactly(count, name, **labels):
        expect(count, count, name, **labels)

    exactly(0, "model_unloads_total", reason="device_lost")
    exactly(0, "model_unloads_total", model="pinned", reason="evicted")
    exactly(tally.ended.total(), "key_requests_total", key=STAYS)
    exactly(tally.left.total(), "key_requests_total", key=LEAVES)
    for outcome, count in tally.outcomes().items():
        exactly(count, "key_requests_total", key=STAYS, outcome=outcome)
    for kind, count in tally.tokens.items():
        expect(count, count + tally.untold[kind], "key_tokens_total", key=STAYS, kind=kind)
        by_key = (metric("key_tokens_total", key=key, kind=kind) for key in (STAYS, LEAVES))
        exactly(sum(by_key), "tokens_total", kind=kind)
    for api in PATHS:
        ended = {outcome: count for (its, outcome), count in tally.ended.items() if its == api}
        exactly(sum(ended.values()) + tally.left[api], "requests_total", api=api)
        # A client that left cannot know how its request ended.
        for outcome, count in ended.items():
            expect(count, count + tally.left[api], "requests_total", api=api, outcome=outcome)
    return problems


def growth(rests):
    half, last = rests[: (len(rests) + 1) // 2], rests[-1]
    problems = []
    if last.descriptors > rests[0].descriptors:
        problems.append(f"descriptors grew: {[rest.descriptors for rest in rests]}")
    if last.memory > max(rest.memory for rest in half) * (1 + GROWTH):
        problems.append(f"memory grew: {[rest.memory // 2**20 for rest in rests]} MiB")
    return problems


def unexpected_exceptions(subject):
    with subject.log.open(errors="replace") as lines:
        return [f"logged: {line[:2000]}" for line in lines if "Traceback" in line]


def exit_status(subject):
    subject.popen.terminate()
    status = subject.popen.wait(_SETTLE_SECONDS)
    return [f"SIGTERM ended the gateway with status {status}"] if status else []

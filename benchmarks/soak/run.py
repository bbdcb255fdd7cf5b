"""One run: rounds of traffic and faults, each followed by an audit."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field
from random import Random

import uvloop

from benchmarks.soak import audit, faults
from benchmarks.soak.subject import Subject
from benchmarks.soak.traffic import Client, Tally

_WATCHED = ("models", "requests", "running", "activity", "logs", "cache-misses")
# A first round goes on until every fault has struck and every model has answered, within this.
_COVERAGE_SECONDS = 300


@dataclass
class Result:
    tally: Tally = field(default_factory=Tally)
    rests: list[audit.Rest] = field(default_factory=list)
    # The time under traffic.
    seconds: float = 0
    # What the gateway counted.
    events: Counter = field(default_factory=Counter)


def soak(scenario, folder, *, rounds, requests=0, seconds=0, seed=0, progress=lambda result: None):
    """Run for at least this many requests and seconds. `tally.problems` is empty if it passed."""
    subject, result, random = Subject(scenario(folder), folder), Result(), Random(seed)
    problems = result.tally.problems

    async def all_rounds():
        for number in range(1, rounds + 1):
            await _round(subject, result, random, requests * number / rounds, seconds / rounds)
            problems.extend(await audit.eventually(audit.leases, subject))
            if not problems:
                problems.extend(await audit.eventually(audit.leftovers, subject))
                problems.extend(await audit.eventually(audit.counters, subject, result.tally))
            result.rests.append(await audit.at_rest(subject))
            progress(result)
            if problems:
                break
        result.events = _events(await subject.scrape())
        await subject.admin.aclose()

    with subject.running():
        uvloop.run(all_rounds())
        # A run that was cut short has not been unloaded, so its size says nothing.
        problems += [] if problems else audit.growth(result.rests)
        problems += audit.exit_status(subject)
    problems += audit.unexpected_exceptions(subject)
    if not problems:
        problems += [f"it never happened: {name}" for name in _missing(subject, result.tally)]
    return result


async def _round(subject, result, random, until_requests, seconds):
    tally, began = result.tally, time.monotonic()

    def finished():
        elapsed = time.monotonic() - began
        enough = tally.requests >= until_requests and elapsed >= seconds
        # A kill that meets an engine during its load is a failed load, and no death.
        is_whole = result.events["deaths"] > 0 and not _missing(subject, tally)
        covered = enough and (elapsed > _COVERAGE_SECONDS or is_whole)
        return covered or bool(tally.problems)

    async def watch():
        """Do as Prometheus and an open dashboard do."""
        while not finished():
            tally.problems += await audit.over_budget(subject)
            result.events = _events(await subject.scrape())
            await subject.get(f"/admin/{random.choice(_WATCHED)}")
            subject.children()
            await asyncio.sleep(0.5)

    async with asyncio.TaskGroup() as group:
        group.create_task(watch())
        group.create_task(faults.inflict(subject, tally, Random(random.random()), finished))
        for number in range(subject.scenario.clients):
            client = Client(subject, tally, Random(random.random()), number)
            group.create_task(client.run(finished))
    result.seconds += time.monotonic() - began


def _missing(subject, tally):
    undone = [fault.__name__ for fault in faults.FAULTS if not tally.faults[fault.__name__]]
    models = subject.scenario.config(0, {})["models"]
    return undone + [f"an answer from {name}" for name in models if not tally.answered[name]]


def _events(metric):
    return Counter(
        {
            "loads": metric("model_load_seconds_count"),
            "evictions": metric("model_unloads_total", reason="evicted"),
            "deaths": metric("model_unloads_total", reason="died"),
            "fallbacks": metric("fallbacks_total"),
            "preemptions": metric("preemptions_total"),
            "cancelled": metric("requests_total", outcome="cancelled"),
            "reloads": metric("config_reloads_total", outcome="ok"),
            "refused reloads": metric("config_reloads_total", outcome="failed"),
        }
    )

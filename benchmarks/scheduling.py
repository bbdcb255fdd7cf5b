"""The time of one routing and scheduling decision, and how it grows with the size of the box.

Run it with `make bench`. A decision is all that the gateway does between a decoded request and
its lease, or its order to load: finding the name, checking each variant, and one scheduler step.
"""

import asyncio
import gc
import random
import statistics
import time

from infermux.config.load import parse_config
from infermux.control_plane.gateway import Gateway
from infermux.registry import Plugins
from infermux.request_path.counting import Counter
from infermux.request_path.demands import Demands
from infermux.request_path.search import VariantSearch
from infermux.scheduling import messages as m
from infermux.sdk import Device, Message, Request, Text
from infermux.testing import ScriptedEngine, ScriptedProbe

GIB = 2**30
DECISIONS = 5000


async def measure(models, cards):
    """Microseconds for each decision that found its model loaded, and each that had to evict."""
    variants = [{"engine": "scripted", "memory": f"{size}GiB"} for size in (4, 2)]
    tables = {f"model-{n}": {"variants": variants, "aliases": [f"m{n}"]} for n in range(models)}
    probe = ScriptedProbe(*(Device(id=f"cuda:{n}", memory=24 * GIB) for n in range(cards)))
    plugins = Plugins([ScriptedEngine(device_kinds=("cuda",)), probe], installed=False)
    gateway = Gateway(parse_config({"models": tables}), plugins)
    await gateway.fleet.probe()
    await gateway.fleet.resolve_local(gateway.catalog.entries())
    scheduler, pick = gateway.fleet.scheduler, random.Random(0).randrange
    counter = Counter()
    times = {"loaded": [], "evicting": []}
    gc.collect()
    for now in range(DECISIONS):
        turns = (Message("user", (Text(f"Conversation {now}"),)),)
        request = Request(model=f"M{pick(models)}", messages=turns)

        began = time.perf_counter()
        candidates = gateway.catalog.models[gateway.catalog.names.find(request.model).model]
        ticket = await VariantSearch(
            gateway.fleet, candidates, Demands.of(request), (request, counter)
        ).ticket()
        commands = scheduler.step(m.Arrived(ticket), now)
        micros = (time.perf_counter() - began) * 1e6

        if not isinstance(commands[0], m.Load):
            times["loaded" if isinstance(commands[0], m.Grant) else "evicting"].append(micros)
        while not ticket.instance:
            instance = commands.pop().instance
            done = m.Loaded(instance, 1) if instance.state == "loading" else m.Exited(instance)
            commands += scheduler.step(done, now)
        scheduler.step(m.Left(ticket), now)
    return times


def main():
    print("| Models | Devices | Model loaded, µs | Must evict, µs |\n|---|---|---|---|")
    for models, cards in ((100, 8), (1000, 80)):
        cells = (
            f"{statistics.median(times):.0f} ({statistics.quantiles(times, n=100)[98]:.0f})"
            for times in asyncio.run(measure(models, cards)).values()
        )
        print(f"| {models} | {cards} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

"""A scheduler with a hand-wound clock, and the bookkeeping that its shell would do."""

import itertools
from collections import Counter

from infermux.scheduling import messages as m
from infermux.scheduling.scheduler import Scheduler
from infermux.scheduling.state import (
    BORROWED,
    DeviceBudget,
    LoadSpec,
    Policy,
    ScheduledVariant,
    Ticket,
)
from infermux.sdk import MemoryEstimate

_IDS = itertools.count()


def make_device(name, size, capacity=None, **more):
    kind = name.partition(":")[0]
    if "/" in name:
        kind, more["is_card"] = BORROWED, ":" in name
    return DeviceBudget(name, kind, size, size if capacity is None else capacity, **more)


def make_loan(**claims):
    loan = make_variant("loan", 0, claims, slots=1, loan_claims=(*claims.items(),))
    loan.retired = True
    return loan


def make_variant(name, size, devices=("cpu",), *, policy=None, memory=None, **spec):
    estimate = MemoryEstimate(fixed=size, **(memory or {}))
    spec = {"slots": 2, "context": None, "named": True} | spec
    return ScheduledVariant(
        next(_IDS),
        name,
        LoadSpec("engine", tuple(devices), estimate, **spec),
        Policy(**(policy or {})),
    )


class World:
    def __init__(self, *devices, **options):
        self.scheduler = Scheduler(**options)
        self.now = 0.0
        self.loads, self.stops, self.refusals = [], [], {}
        self.send(m.Probed(devices))

    def send(self, event):
        self.now += 0.001
        commands = self.scheduler.step(event, self.now)
        for command in commands:
            match command:
                case m.Load(instance):
                    self.loads.append(instance)
                case m.Stop(instance, reason):
                    self.stops.append((instance.variant.name, reason))
                case m.Refuse(ticket, reasons):
                    self.refusals[ticket] = reasons
        return commands

    def ask(self, *variants, tokens=0, conversation=None, **more):
        ticket = Ticket(tuple((variant, tokens) for variant in variants), conversation, **more)
        self.send(m.Arrived(ticket))
        return ticket

    def leave(self, *tickets):
        for ticket in tickets:
            self.send(m.Left(ticket))

    def in_state(self, *states):
        return [instance for instance in self.scheduler.instances if instance.state in states]

    def settle(self, seconds=1.0):
        """Finish every load and every stop, and those that they lead to."""
        while pending := self.in_state("loading", "stopping", "dozing"):
            instance = pending[0]
            ends = {"loading": m.Loaded(instance, seconds), "dozing": m.Slept(instance)}
            self.send(ends.get(instance.state, m.Exited(instance)))

    def hold(self, *variants, seconds=1.0, **options):
        """A request that has been given its instance, if it can be."""
        ticket = self.ask(*variants, **options)
        self.settle(seconds)
        return ticket

    def use(self, *variants, **options):
        """A whole request. Returns the instance that served it."""
        ticket = self.hold(*variants, **options)
        instance = ticket.instance
        assert instance, self.refusals.get(ticket, "it is still waiting")
        self.leave(ticket)
        return instance

    def wait(self, seconds):
        self.now += seconds
        if self.now >= self.scheduler.wake_at:
            self.send(m.Tick())

    def refusal(self, *variants, **options):
        (error,) = self.refusals[self.ask(*variants, **options)].values()
        return error


def check_split(spec, place):
    """Each layer of an instance is in one place, and each device is charged for its own."""
    split, offload = place.split, spec.offload
    homes = ["cpu"] * split.cpu_layers
    homes += [
        d for d, count in zip(place.devices, split.gpu_layers, strict=True) for _ in range(count)
    ]
    homes[-1] = "cpu" if split.output_in_ram else homes[-1]
    held = Counter(dict.fromkeys(place.devices, offload.per_card), cpu=offload.host.fixed)
    for at, (layer, home) in enumerate(zip(offload.layers, homes, strict=True)):
        held[home] += layer.fixed + layer.per_slot * spec.slots + layer.per_token * place.context
        held["cpu" if at < split.cpu_experts else home] += layer.experts
        assert not ("/" in home and at < split.cpu_experts), "the network parts it from its experts"
    assert min(split.gpu_layers) > 0
    assert spec.least_context <= place.context <= spec.context
    assert all(place.claims[name] >= size for name, size in held.items())
    return held

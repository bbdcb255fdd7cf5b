"""The work of a step does not grow with the queue."""

import pytest

from infermux.scheduling import messages as m
from infermux.scheduling import scheduler
from tests.scheduling.world import World, make_device, make_variant


def decisions_per_request(monkeypatch, count, models):
    decide, calls = scheduler.decide, []
    world = World(make_device("cpu", 10), queue_limit=count)
    variants = [make_variant(f"m{n}", 6, context=8192) for n in range(models)]
    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "decide", lambda *given: calls.append(None) or decide(*given))
        tickets = [
            world.ask(variants[n % models], tokens=4096 + n * 97 % 1500) for n in range(count)
        ]
        while instances := [i for i in world.scheduler.instances if i.busy or i.leaving]:
            if (instance := instances[0]).holders:
                world.leave(next(iter(instance.holders)))
            else:
                world.send(m.Loaded(instance, 1) if instance.busy else m.Exited(instance))
    assert not (world.scheduler.waiting or world.refusals or any(t.instance for t in tickets))
    return len(calls) / count


@pytest.mark.parametrize("models", [1, 3])
def test_sixteen_times_the_requests_cost_no_more_each(monkeypatch, models):
    few, many = (decisions_per_request(monkeypatch, count, models) for count in (100, 1600))
    assert many < 1.2 * few


def test_a_conversation_goes_to_its_own_server_while_another_connects():
    world = World()
    a, b = (make_variant(name, 0, devices=(), policy={"spill": True}) for name in "ab")
    first = world.ask(b, conversation=1)
    world.send(m.Loaded(world.loads[0], 1))
    world.leave(first)
    other, own = (world.ask(a, b, conversation=number) for number in (2, 1))
    assert (other.instance, own.instance) == (None, world.loads[0])

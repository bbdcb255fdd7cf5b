"""Who goes first, who steps aside, and that nobody starves."""

import random
import re
from collections import Counter

import pytest

from infermux.request_path.priorities import MAX_RESTARTS
from infermux.scheduling import messages as m
from infermux.scheduling.state import HIGH, LOW, NORMAL, Ticket
from tests.scheduling.world import World, make_device, make_variant


@pytest.fixture
def world():
    return World(make_device("cpu", 100))


def ask(world, variant, rank, *, preemptible=False, **more):
    ticket = Ticket(((variant, 0),), rank=rank, preemptible=preemptible, **more)
    world.send(m.Arrived(ticket))
    world.settle()
    return ticket


def running(tickets):
    return [ticket for ticket in tickets if ticket.instance]


def test_the_queue_is_by_priority_and_then_by_age(world):
    variant = make_variant("a", 60, slots=1)
    holder = ask(world, variant, NORMAL)
    queued = [ask(world, variant, rank) for rank in (LOW, NORMAL, HIGH, LOW, NORMAL)]
    order = []
    for _ in queued:
        world.leave(holder)
        (holder,) = running(queued)
        order.append(queued.index(holder))
    assert order == [2, 1, 4, 0, 3]


@pytest.mark.parametrize("width", [{"slots": 4}, {"slots": 64, "parallel": 4}])
def test_a_batch_leaves_a_slot_free_and_shrinks_beside_a_person(world, width):
    variant = make_variant("a", 60, **width)
    batch = [ask(world, variant, LOW) for _ in range(50)]
    assert running(batch) == batch[:3]
    person = ask(world, variant, NORMAL)
    assert person.instance
    world.leave(*batch[:3])
    assert running(batch) == [batch[3]]
    world.leave(person)
    assert running(batch) == batch[3:6]


def test_the_newest_that_can_start_again_gives_up_its_slot_and_keeps_its_place(world):
    variant = make_variant("a", 60, slots=4)
    batch = [ask(world, variant, LOW, preemptible=True) for _ in range(5)]
    world.send(m.Committed(batch[2]))
    first, second = (ask(world, variant, NORMAL) for _ in range(2))
    assert [ticket.preempted for ticket in batch] == [False, True, False, False, False]
    world.leave(batch[1])
    assert second.instance
    again = ask(world, variant, LOW, since=batch[1].arrived)
    world.leave(first, second)
    assert running([again, *batch[3:]]) == [again]


def test_no_more_are_preempted_while_the_first_is_still_stopping(world):
    variant = make_variant("a", 60, slots=4)
    batch = [ask(world, variant, LOW, preemptible=True) for _ in range(3)]
    ask(world, variant, NORMAL), ask(world, variant, NORMAL)
    assert world.send(m.Tick()) == []
    assert [ticket.preempted for ticket in batch] == [False, False, True]


def test_an_engine_that_serves_one_at_a_time_is_not_given_the_batch_back_at_once(world):
    variant = make_variant("a", 60, slots=4, parallel=1)
    low = ask(world, variant, LOW, preemptible=True)
    person = ask(world, variant, NORMAL)
    assert low.preempted
    world.leave(low)
    again = ask(world, variant, LOW, preemptible=True)
    assert not again.instance
    world.leave(person)
    assert again.instance


def test_a_person_takes_the_device_and_keeps_it_between_turns(world):
    a, b = make_variant("a", 60, slots=4), make_variant("b", 60)
    batch = [ask(world, a, LOW, preemptible=True) for _ in range(10)]
    person = ask(world, b, NORMAL)
    assert [ticket for ticket in batch if ticket.preempted] == batch[:3]
    world.leave(*batch[:3])
    world.settle()
    assert person.instance
    world.leave(person)
    world.wait(9)
    assert world.stops == [("a", "evicted")]
    world.wait(2)
    world.settle()
    assert running(batch) == batch[3:6]


def test_a_full_queue_of_batch_work_refuses_neither_a_person_nor_one_that_was_preempted():
    world, variant = World(make_device("cpu", 100), queue_limit=3), make_variant("a", 60, slots=1)
    batch = [ask(world, variant, LOW) for _ in range(5)]
    ask(world, variant, NORMAL), ask(world, variant, LOW, since=world.now)
    assert list(world.refusals) == batch[4:]


def test_one_of_a_batch_gets_its_turn_on_a_model_that_is_never_idle(world):
    variant = make_variant("a", 60, slots=1)
    people = [ask(world, variant, NORMAL) for _ in range(30)]
    batch = [ask(world, variant, LOW, preemptible=True) for _ in range(30)]
    order = ""
    for _ in range(24):
        (holder,) = running(people + batch)
        order += "b" if holder in batch else "p"
        assert not holder.preempted
        world.leave(holder)
    assert re.fullmatch("(p{8,10}b){2}p*", order)


def test_a_batch_gets_a_device_that_is_never_idle_for_one_request(world):
    a, b = make_variant("a", 60), make_variant("b", 60)
    person = ask(world, a, NORMAL)
    batch = [ask(world, b, LOW, preemptible=True) for _ in range(5)]
    world.wait(31)
    world.leave(person)
    world.settle()
    person = ask(world, a, NORMAL)
    assert [ticket for ticket in running(batch) if not ticket.preempted] == batch[:1]
    world.leave(*running(batch))
    world.settle()
    assert person.instance


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_under_endless_higher_load(world, seed):
    chance = random.Random(seed)
    variants = [make_variant(name, 60, slots=chance.choice((1, 4))) for name in "ab"]
    batch = [ask(world, chance.choice(variants), LOW, preemptible=True) for _ in range(6)]
    others, restarts = [], Counter()
    for _ in range(2000):
        if len(others) < 4:
            others.append(ask(world, chance.choice(variants), chance.choice((NORMAL, HIGH))))
        for ticket in [ticket for ticket in batch if ticket.preempted and ticket.instance]:
            world.leave(ticket)
            batch.remove(ticket)
            since = ticket.since or ticket.arrived
            restarts[since] += 1
            again = {"preemptible": restarts[since] < MAX_RESTARTS, "since": since}
            batch.append(ask(world, ticket.candidates[0][0], LOW, **again))
        if working := running(batch + others):
            world.leave(done := chance.choice(working))
            (batch if done in batch else others).remove(done)
        world.wait(2)
        world.settle()
        if not batch:
            break
    assert (batch, world.refusals) == ([], {})


@pytest.mark.parametrize(("keep_alive", "stays"), [(None, 100), (0, 0), (500, 500)])
def test_a_request_says_how_long_its_model_stays(world, keep_alive, stays):
    variant = make_variant("a", 60, policy={"idle_timeout": 100})
    world.leave(ask(world, variant, NORMAL, keep_alive=keep_alive, key=b""))
    if stays:
        world.wait(stays - 1)
        assert not world.stops
    world.wait(2)
    assert world.stops == [("a", "idle")]


def test_promotions_do_not_pile_up_behind_a_slow_request(world):
    variant = make_variant("a", 60, slots=1)
    batch = [ask(world, variant, LOW) for _ in range(20)]
    person = ask(world, variant, NORMAL)
    for _ in range(10):
        world.wait(31)
    assert sum(ticket.promoted for ticket in batch) == 1
    world.leave(*running(batch))
    world.leave(*running(batch))
    assert person.instance


def test_a_batch_spills_to_a_second_server(world):
    servers = [make_variant(name, 0, devices=(), slots=2, policy={"spill": True}) for name in "ab"]
    batch = [Ticket(tuple((server, 0) for server in servers), rank=LOW) for _ in range(3)]
    for ticket in batch:
        world.send(m.Arrived(ticket))
        world.settle()
    assert [ticket.instance.variant for ticket in running(batch)] == servers

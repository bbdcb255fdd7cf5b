"""The rules, one at a time. Sizes are small whole numbers, and nothing sleeps."""

import pytest

from infermux.scheduling import messages as m
from infermux.scheduling.state import Policy, Ticket
from infermux.sdk import EngineFailed, OutOfMemory, Sleep
from tests.scheduling.world import World, make_device, make_variant

CUDA = ("cuda",)


@pytest.fixture
def world():
    return World(make_device("cpu", 10))


@pytest.fixture
def cards():
    return World(make_device("cpu", 100), make_device("cuda:0", 24), make_device("cuda:1", 12))


def test_two_cold_models_with_room_for_one_never_run_together(world):
    first, second = world.ask(make_variant("a", 6)), world.ask(make_variant("b", 6))
    world.settle()
    assert (bool(first.instance), len(world.loads)) == (True, 1)
    world.leave(first)
    assert (world.stops, len(world.loads)) == ([("a", "evicted")], 1)
    world.settle()
    assert second.instance


def test_alternating_requests_are_grouped(world):
    a, b = make_variant("a", 6, slots=1), make_variant("b", 6, slots=1)
    tickets, order = [world.ask(model) for model in (a, b, a, b, a, b)], ""
    for _ in tickets:
        world.settle()
        (running,) = (ticket for ticket in tickets if ticket.instance)
        order += running.instance.variant.name
        world.leave(running)
    assert (order, len(world.loads)) == ("aaabbb", 2)


def test_constant_traffic_does_not_starve_another_model(world):
    a = make_variant("a", 6)
    running, other = world.hold(a), world.ask(make_variant("b", 6))
    while not other.instance:
        assert world.now < 13
        world.wait(1)
        following = world.ask(a)
        world.leave(running)
        running = following
        world.settle()
    assert world.now > 10


def test_a_slow_load_serves_all_that_queued_during_it(world):
    a = make_variant("a", 6)
    world.ask(a), world.ask(make_variant("b", 6))
    world.wait(100)
    assert world.hold(a).instance


def test_a_small_model_may_use_what_an_older_request_leaves(world):
    world.hold(make_variant("busy", 5))
    large = world.ask(make_variant("large", 8))
    assert world.hold(make_variant("fits beside it", 2)).instance
    assert not world.hold(make_variant("would delay it", 1)).instance
    assert not large.instance


def test_a_request_during_an_idle_unload_waits_and_is_served(world):
    a = make_variant("a", 3, policy={"idle_timeout": 60})
    first = world.use(a)
    world.wait(59)
    assert not world.stops
    world.wait(2)
    ticket = world.ask(a)
    assert (world.stops, len(world.loads)) == ([("a", "idle")], 1)
    world.settle()
    assert ticket.instance.epoch > first.epoch


def test_a_model_that_could_never_fit_evicts_nothing(world):
    world.use(make_variant("a", 6))
    assert world.refusal(make_variant("huge", 11)).code == "model_too_large"
    assert not world.stops


def test_nothing_is_evicted_until_the_whole_plan_can_be_carried_out(world):
    world.use(make_variant("idle", 4))
    world.hold(make_variant("busy", 4))
    world.leave(world.ask(make_variant("large", 9)))
    assert not world.stops


@pytest.mark.parametrize(("saves_state", "victim"), [(False, "recent"), (True, "reader")])
def test_a_cache_that_would_be_lost_counts_against_eviction(saves_state, victim):
    world = World(make_device("cpu", 10))
    ticket = world.hold(make_variant("reader", 5, saves_state=saves_state), conversation=1)
    ticket.prefill_seconds = 20
    world.leave(ticket)
    world.wait(30)
    world.use(make_variant("recent", 5))
    world.use(make_variant("new", 5))
    assert world.stops == [(victim, "evicted")]


def test_eviction_weighs_last_use_against_the_cost_of_reloading(world):
    world.use(make_variant("slow to load", 3), seconds=60)
    world.use(make_variant("old", 3))
    world.wait(30)
    world.use(make_variant("recent", 3))
    world.use(make_variant("new", 3))
    assert world.stops == [("old", "evicted")]


def test_an_idle_model_is_evicted_rather_than_wait_for_an_older_busy_one(world):
    world.hold(make_variant("busy", 5))
    world.wait(30)
    world.use(make_variant("idle", 5))
    assert world.hold(make_variant("new", 5)).instance
    assert world.stops == [("idle", "evicted")]


def test_a_large_victim_spares_a_small_one(world):
    (
        world.use(make_variant("small", 2)),
        world.use(make_variant("large", 7)),
        world.use(make_variant("new", 7)),
    )
    assert world.stops == [("large", "evicted")]


def test_pinned_models_stay(world):
    pinned = make_variant("pinned", 6, policy={"pinned": True, "idle_timeout": 1})
    world.use(pinned)
    world.wait(100)
    assert "pinned models" in str(world.refusal(make_variant("b", 6)))
    world.send(m.Configured(pinned, pinned.spec, Policy(idle_timeout=1)))
    world.wait(0)
    assert world.stops == [("pinned", "idle")]


def test_memory_held_by_other_programs_counts():
    world = World(make_device("cpu", 10, capacity=4))
    error = world.refusal(make_variant("a", 6))
    assert (error.code, "other programs" in str(error)) == ("no_device", True)


def test_the_first_variant_wins_even_if_a_later_one_is_warm(world):
    text, vision = make_variant("text", 6), make_variant("vision", 6)
    world.use(vision)
    assert world.use(text, vision).variant is text


def test_a_later_variant_serves_while_the_firsts_room_is_in_use(cards):
    cards.hold(make_variant("other", 20, CUDA))
    assert cards.use(make_variant("gpu", 20, CUDA), make_variant("cpu", 20)).variant.name == "cpu"


def test_the_window_is_the_largest_that_fits_unless_it_is_explicit():
    world, sized = (
        World(make_device("cpu", 10_000)),
        {"memory": {"per_token": 1}, "context": 65_536},
    )
    flexible = make_variant("flexible", 1000, least_context=4096, **sized)
    assert world.use(flexible).context == 8960
    assert world.refusal(make_variant("fixed", 1000, least_context=65_536, **sized)).status == 400
    assert "9000 tokens > 8960" in str(world.refusal(flexible, tokens=9000))


def test_a_long_prompt_goes_where_the_window_holds_it():
    world = World(make_device("cpu", 9000), make_device("cuda:0", 3000))
    sized = {"memory": {"per_token": 1}, "context": 8192, "least_context": 1024}
    model = make_variant("m", 100, ("cuda", "cpu"), **sized)
    assert [world.use(model, tokens=n).devices for n in (10, 5000, 10)] == [
        ("cuda:0",),
        ("cpu",),
        ("cuda:0",),
    ]


def test_an_empty_card_first_and_then_the_tightest():
    cards = World(make_device("cuda:0", 24), make_device("cuda:1", 23))
    placed = [cards.use(make_variant(name, 5, CUDA)).devices for name in "abc"]
    assert placed == [("cuda:1",), ("cuda:0",), ("cuda:1",)]
    assert cards.use(make_variant("listed", 1, ("cuda:1", "cuda:0"))).devices == ("cuda:1",)


def test_the_only_large_card_is_kept_for_a_large_model():
    world = World(make_device("cuda:0", 100_000), make_device("cuda:1", 30_000))
    window = {"memory": {"per_token": 1}, "context": 65_536, "least_context": 4096}
    small, large = (make_variant("m", size, CUDA, **window) for size in (10_000, 90_000))
    assert [world.use(model).devices for model in (small, large)] == [("cuda:1",), ("cuda:0",)]
    assert not world.stops
    assert world.use(small, tokens=30_000).devices == ("cuda:0",)


@pytest.mark.parametrize(
    ("wanted", "ordered", "placed"),
    [
        (("intel-gpu", "cpu"), True, ["intel-gpu:1", "intel-gpu:0", "cpu"]),
        (("rocm", "intel-gpu", "cpu"), False, ["intel-gpu:1", "rocm:0", "intel-gpu:0"]),
        (("rocm", "intel-gpu", "cpu"), True, ["rocm:0", "intel-gpu:1", "intel-gpu:0"]),
        (("intel-gpu:0", "intel-gpu:1", "cpu"), True, ["intel-gpu:0", "intel-gpu:1", "cpu"]),
    ],
)
def test_discrete_before_integrated_unless_the_config_says_otherwise(wanted, ordered, placed):
    integrated = (make_device(name, 16, shared=True) for name in ("intel-gpu:0", "rocm:0"))
    world = World(make_device("cpu", 64), *integrated, make_device("intel-gpu:1", 12))
    busy = [world.hold(make_variant(name, 10, wanted, ordered=ordered)) for name in "abc"]
    assert [ticket.instance.devices[0] for ticket in busy] == placed


@pytest.mark.parametrize(
    ("size", "spec", "claims"),
    [
        (20, {"spread": "any"}, {"cuda:0": 20}),
        (30, {"spread": "any"}, {"cuda:0": 20, "cuda:1": 10}),
        (20, {"spread": "even", "device_count": 2}, {"cuda:0": 10, "cuda:1": 10}),
        (30, {"spread": "even"}, None),
        (30, {}, None),
    ],
)
def test_spreading(cards, size, spec, claims):
    model = make_variant("m", size, CUDA, **spec)
    assert cards.use(model).claims == claims if claims else cards.refusal(model).status == 400


def test_an_integrated_gpu_draws_on_system_memory():
    world = World(make_device("cpu", 10), make_device("intel-gpu:0", 10, shared=True))
    (
        world.use(make_variant("on the cpu", 6)),
        world.use(make_variant("on the gpu", 6, ("intel-gpu",))),
    )
    assert world.stops == [("on the cpu", "evicted")]


def test_replicas_take_free_cards_and_conversations_stay_put(cards):
    model = make_variant("m", 10, CUDA, slots=1)
    first, second = cards.hold(model, conversation=1), cards.hold(model, conversation=2)
    homes = {1: first.instance, 2: second.instance}
    assert homes[1].devices != homes[2].devices
    cards.leave(first, second)
    assert [cards.use(model, conversation=key) for key in (2, 1, 2)] == [
        homes[k] for k in (2, 1, 2)
    ]
    assert cards.hold(model, conversation=2).instance is homes[2]
    assert cards.hold(model, conversation=2).instance is homes[1]


@pytest.mark.parametrize("limit", ["replicas", "room", "kind"])
def test_no_replica(cards, limit):
    if limit == "room":
        cards.use(make_variant("other", 20, CUDA))
    devices = ("cuda:0", "cpu") if limit == "kind" else CUDA
    policy = {"replicas": 1} if limit == "replicas" else None
    model = make_variant("m", 10, devices, slots=1, policy=policy, named=False)
    assert [bool(cards.hold(model).instance) for _ in range(2)] == [True, False]
    assert not cards.stops


def test_a_device_that_vanishes_and_returns(cards):
    everything = list(cards.scheduler.ledger.devices.values())
    model = make_variant("m", 10, ("cuda", "cpu"), policy={"replicas": 1})
    running = cards.hold(model)
    cards.send(m.Probed(everything[:1]))
    assert (cards.use(model).kind, cards.stops) == ("cpu", [])
    cards.leave(running)
    cards.settle()
    cards.send(m.Probed(everything))
    assert [cards.use(model).kind for _ in range(2)] == ["cpu", "cuda"]
    assert cards.stops == [("m", "device_lost"), ("m", "moved")]


def test_a_failed_load_falls_to_the_next_device_and_backs_off(cards):
    model = make_variant("m", 10, ("cuda", "cpu"))
    ticket = cards.ask(model)
    cards.send(m.Exited(cards.loads[0], EngineFailed("No.")))
    cards.settle()
    assert ticket.instance.kind == "cpu"


def test_back_off_doubles(world):
    broken = make_variant("broken", 1)
    for delay in (1, 2, 4):
        ticket = world.ask(broken)
        world.send(m.Exited(world.loads[-1], EngineFailed("No.")))
        world.wait(delay - 0.1)
        assert str(world.refusals[ticket][broken]) == str(world.refusal(broken)) == "No."
        world.wait(0.2)
    assert len(world.loads) == 3


def test_back_off_starts_over_after_a_load_that_works(world):
    flaky = make_variant("flaky", 1)
    for _ in range(2):
        world.ask(flaky)
        world.send(m.Exited(world.loads[-1], EngineFailed("No.")))
        world.wait(1.1)
        assert world.use(flaky)
        world.send(m.Unload(flaky))
        world.settle()


def test_out_of_memory_is_retried_once_with_more_room(world):
    world.use(make_variant("bystander", 2))
    ticket = world.ask(make_variant("m", 4))
    world.send(m.Exited(world.loads[1], OutOfMemory("Full.")))
    assert world.stops == [("bystander", "evicted")]
    world.send(m.Exited(world.loads[0]))
    assert world.loads[2].claims == {"cpu": 5}
    world.send(m.Exited(world.loads[2], OutOfMemory("Full.")))
    assert (ticket in world.refusals, len(world.loads)) == (True, 3)


def test_a_measurement_replaces_the_estimate_but_never_rules_a_model_out(world):
    a = make_variant("a", 8)
    world.send(m.Measured(world.use(a), 3))
    world.use(make_variant("b", 7))
    assert not world.stops
    world.send(m.Measured(world.use(a), 50))
    world.send(m.Unload(a))
    assert world.use(a).claims == {"cpu": 10}


def test_the_queue_is_bounded_but_a_free_slot_is_always_given():
    world = World(make_device("cpu", 10), queue_limit=2)
    a, b = make_variant("a", 3, slots=1), make_variant("b", 3)
    world.use(b)
    for _ in range(3):
        world.hold(a)
    assert world.refusal(a).code == "queue_full"
    assert world.ask(b).instance


def test_a_retired_variant_serves_its_queue_and_then_goes(world):
    old = make_variant("old", 3, slots=1, policy={"pinned": True})
    running, queued = world.hold(old), world.ask(old)
    world.send(m.Retired(old))
    world.leave(running)
    assert (bool(queued.instance), world.stops) == (True, [])
    world.leave(queued)
    assert world.stops == [("old", "config")]


def test_a_smaller_budget_unloads_the_excess(world):
    world.use(make_variant("a", 4)), world.use(make_variant("b", 4))
    world.send(m.Probed([make_device("cpu", 5)]))
    assert world.stops == [("a", "config")]


def test_a_smaller_budget_spares_a_pinned_model(world):
    world.use(make_variant("pinned", 4, policy={"pinned": True}))
    world.use(make_variant("recent", 4))
    world.send(m.Probed([make_device("cpu", 5)]))
    assert world.stops == [("recent", "config")]


def test_explaining_changes_nothing(world):
    victim = world.use(make_variant("a", 6))
    decision = world.scheduler.explain(Ticket(((make_variant("b", 6), 0),)), world.now)
    assert decision.plan.victims == [victim]
    assert world.send(m.Tick()) == []


def test_a_request_does_not_evict_its_fallback_to_retry_what_failed(world):
    ticket = world.ask(make_variant("broken", 6), make_variant("sound", 6))
    world.send(m.Exited(world.loads[0], EngineFailed("No.")))
    world.wait(1000)
    world.settle()
    assert (ticket.instance.variant.name, len(world.loads)) == ("sound", 2)


def test_a_smaller_card_gives_a_smaller_window_rather_than_an_eviction():
    world = World(make_device("cuda:0", 20_000), make_device("cuda:1", 10_000))
    sized = {"memory": {"per_token": 1}, "context": 8192, "least_context": 4096}
    a, b = make_variant("a", 5000, CUDA, **sized), make_variant("b", 5000, CUDA, **sized)
    placed = [world.use(model) for model in (a, b, a, b)]
    assert [(i.devices[0], i.context) for i in placed] == [("cuda:0", 8192), ("cuda:1", 4864)] * 2
    assert not world.stops
    assert world.use(b, tokens=6000).devices == ("cuda:0",)


def test_a_measurement_over_the_budget_unloads_others(world):
    world.use(make_variant("a", 5))
    world.send(m.Measured(world.use(make_variant("b", 4)), 9))
    assert world.stops == [("a", "evicted")]


def test_a_passing_fault_is_not_reported_as_overflow():
    world = World(make_device("cpu", 2000), make_device("cuda:0", 9000))
    sized = {"memory": {"per_token": 1}, "context": 8192, "least_context": 1024}
    model = make_variant("m", 100, ("cuda", "cpu"), **sized)
    ticket = world.ask(model, tokens=5000)
    world.send(m.Exited(world.loads[0], EngineFailed("No.")))
    assert world.refusals[ticket][model].code == "engine_failed"


def test_a_model_that_keeps_crashing_moves_to_its_next_device(cards):
    model, kinds = make_variant("m", 10, ("cuda", "cpu")), []
    for _ in range(3):
        instance = cards.use(model)
        kinds.append(instance.kind)
        cards.send(m.Died(instance))
        cards.settle()
    assert kinds == ["cuda", "cuda", "cpu"]


def sleepy(name, size, **more):
    return make_variant(
        name, size, ["cuda"], sleep=Sleep(kinds=("cuda",), per_device=2, host=10), **more
    )


def test_two_models_take_turns_by_sleeping():
    world = World(make_device("cpu", 30), make_device("cuda:0", 24))
    a, b = sleepy("a", 20), sleepy("b", 20)
    first = [world.use(variant) for variant in (a, b)]
    assert [world.use(variant) for variant in (a, b, a, b)] == first * 2
    assert not world.stops
    assert {name: pool.reserved for name, pool in world.scheduler.ledger.pools.items()} == {
        "cpu": 20,
        "cuda:0": 22,
    }


@pytest.mark.parametrize(("system", "newcomer"), [(9, 20), (30, 23)])
def test_a_model_is_stopped_if_either_memory_lacks_room_for_it_asleep(system, newcomer):
    world = World(make_device("cpu", system), make_device("cuda:0", 24))
    world.use(sleepy("a", 20))
    world.hold(make_variant("b", newcomer, ["cuda"]))
    assert world.stops == [("a", "evicted")]
    assert not world.loads[0].has_slept


def test_a_sleeper_is_stopped_for_system_memory_or_when_idle():
    world = World(make_device("cpu", 25), make_device("cuda:0", 24))
    for variant in (sleepy("a", 20), sleepy("b", 20, policy={"idle_timeout": 50}), sleepy("c", 20)):
        world.use(variant)
    world.use(make_variant("d", 15))
    assert world.stops == [("a", "evicted")]
    world.wait(60)
    assert world.stops[1:] == [("b", "idle")]

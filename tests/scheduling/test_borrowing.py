"""Dividing a model among machines, and lending this one's memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infermux.scheduling import messages as m
from infermux.sdk import Layer, Offload, Split
from tests.scheduling.world import World, check_split, make_device, make_loan, make_variant

DENSE = Layer(fixed=1000)
MIXTURE = Layer(fixed=100, experts=900)


def layered(layers=(DENSE,) * 20, **spec):
    offload = Offload(layers=(*layers, Layer(fixed=100)))
    size = sum(one.fixed + one.experts for one in offload.layers)
    spec = {"context": 65_536, "least_context": 4096, "spread": "any", "may_borrow": True} | spec
    memory = {"per_token": sum(layer.per_token for layer in layers)}
    return make_variant("m", size, ("cuda", "cpu"), memory=memory, offload=offload, **spec)


def pool(sizes, **round_trips):
    return World(
        *(
            make_device(name, size, round_trip_seconds=round_trips.get(name.split("/")[0], 0))
            for name, size in sizes.items()
        )
    )


@pytest.mark.parametrize(
    ("layer", "sizes", "layers_on", "rest"),
    [
        # What fits here, even slowly, does not borrow.
        (DENSE, {"cpu": 21_000, "a/cuda:0": 50_000}, {"cpu": None}, None),
        (
            DENSE,
            {"cpu": 15_000, "cuda:0": 6100, "a/cuda:0": 50_000},
            {"cuda:0": 7},
            {"cpu_layers": 14},
        ),
        # Our RAM comes before a borrowed CPU, and then the logits stay here.
        (
            DENSE,
            {"cpu": 12_100, "a/cpu": 50_000},
            {"a/cpu": 9},
            {"cpu_layers": 12, "output_in_ram": True},
        ),
        # A borrowed card comes after our own, and before our RAM.
        (
            DENSE,
            {"cpu": 5000, "cuda:0": 8000, "a/cuda:0": 50_000},
            {"cuda:0": 8, "a/cuda:0": 13},
            {},
        ),
        # One large machine is better than two, though those have cards.
        (
            DENSE,
            {"cpu": 1100, "a/cuda:0": 12_000, "b/cuda:0": 12_000, "c/cpu": 19_000},
            {"c/cpu": 20},
            {"cpu_layers": 1, "output_in_ram": True},
        ),
        # Only our own layers leave their experts in RAM.
        (
            MIXTURE,
            {"cpu": 7200, "cuda:0": 2800, "a/cpu": 6000, "a/cuda:0": 4100},
            {"cuda:0": 10, "a/cpu": 6, "a/cuda:0": 5},
            {"cpu_experts": 8},
        ),
    ],
)
def test_where_the_layers_go(layer, sizes, layers_on, rest):
    instance = pool(sizes).use(layered((layer,) * 20))
    assert instance.devices == tuple(layers_on)
    assert instance.split == (
        None if rest is None else Split(gpu_layers=(*layers_on.values(),), **rest)
    )


def test_among_equals_a_card_wins_and_then_the_nearer_machine():
    sizes = {"cpu": 12_000, "a/cpu": 20_000, "b/cpu": 20_000}
    assert pool(sizes, a=0.005, b=0.001).use(layered()).devices == ("b/cpu",)
    sizes["c/cuda:0"] = 10_000
    assert pool(sizes, c=0.1).use(layered()).devices == ("c/cuda:0",)


def test_a_longer_prompt_brings_in_another_machine():
    world = pool({"cpu": 150_000, "a/cpu": 150_000, "b/cpu": 150_000})
    variant = layered((Layer(fixed=10_000, per_token=1),) * 20)
    assert len(world.use(variant).devices) == 1
    assert len(world.use(variant, tokens=8000).devices) == 2
    assert world.refusal(variant, tokens=50_000).code == "context_length_exceeded"


@given(
    layers=st.lists(
        st.builds(Layer, fixed=st.integers(500, 2000), experts=st.integers(0, 4000)),
        min_size=10,
        max_size=30,
    ),
    sizes=st.dictionaries(
        st.sampled_from(["cuda:0", "cuda:1", "a/cpu", "a/cuda:0", "b/cpu", "b/cuda:0", "c/cpu"]),
        st.integers(0, 30_000),
    ),
    ram=st.integers(100, 20_000),
)
def test_any_division_is_within_every_budget_and_one_is_found_where_there_is_room(
    layers, sizes, ram
):
    world, variant = pool({"cpu": ram, **sizes}), layered(layers)
    if instance := world.hold(variant).instance:
        assert all(size <= (sizes | {"cpu": ram})[name] for name, size in instance.claims.items())
        if instance.split:
            check_split(variant.spec, instance)
    else:
        # No device can waste more than one layer's room.
        borrowed = sum(max(size - 6100, 0) for name, size in sizes.items() if "/" in name)
        assert borrowed < variant.spec.memory.fixed


def test_a_loan_evicts_what_is_idle_and_is_wanted_back_by_our_own_request():
    world, own = pool({"cpu": 10}), make_variant("own", 8)
    world.use(own)
    ticket = world.hold(make_loan(cpu=6))
    assert world.stops == [("own", "evicted")]
    assert not world.scheduler.is_to_leave(loan := ticket.instance)
    waiting = world.hold(own)
    assert world.scheduler.is_to_leave(loan)
    world.leave(ticket)
    world.settle()
    assert waiting.instance


def test_a_paused_variant_leaves_its_room_to_a_loan():
    world, variant = pool({"cpu": 12_000, "a/cpu": 20_000}), layered()
    own, asking = world.ask(variant), world.ask(make_loan(cpu=6000))
    world.send(m.Paused(variant, True))
    world.send(m.Exited(world.loads[0]))
    world.settle()
    world.send(m.Paused(variant, False))
    assert (bool(asking.instance), own.instance) == (True, None)
    world.leave(asking)
    world.settle()
    assert own.instance

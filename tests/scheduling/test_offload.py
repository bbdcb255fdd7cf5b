"""Models that are split among cards and system memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infermux.scheduling import messages as m
from infermux.sdk import Layer, Offload, OutOfMemory, Split
from tests.scheduling.world import World, check_split, make_device, make_variant

DENSE = Layer(fixed=1000)
MIXTURE = Layer(fixed=100, experts=900)


def layered(layer, count=20, devices=("cuda", "cpu"), *, spec=None, **offload):
    """`count` layers, and an output layer of 100 bytes."""
    layers = (*[layer] * count, Layer(fixed=100))
    size = sum(one.fixed + one.experts for one in layers)
    spec = {"context": 65_536, "least_context": 4096, "spread": "any"} | (spec or {})
    memory = {"per_token": layer.per_token * count}
    offload = Offload(layers=layers, **offload)
    return make_variant("m", size, devices, memory=memory, offload=offload, **spec)


def box(*cards, ram=100_000, more=()):
    cards = (make_device(f"cuda:{at}", size) for at, size in enumerate(cards))
    return World(make_device("cpu", ram), *cards, *more)


@pytest.mark.parametrize(
    ("layer", "cards", "split"),
    [
        (MIXTURE, [21_000], None),
        (MIXTURE, [12_000, 12_000, 12_000], Split(gpu_layers=(10, 11))),
        (MIXTURE, [12_000], Split(gpu_layers=(21,), cpu_experts=9)),
        (MIXTURE, [6_000, 6_000], Split(gpu_layers=(15, 6), cpu_experts=10)),
        (MIXTURE, [1_500], Split(gpu_layers=(15,), cpu_layers=6, cpu_experts=20)),
        (DENSE, [12_000], Split(gpu_layers=(12,), cpu_layers=9)),
        (DENSE, [12_000, 50], Split(gpu_layers=(12,), cpu_layers=9)),
    ],
)
def test_cards_first_then_experts_then_layers(layer, cards, split):
    instance = box(*cards).use(variant := layered(layer))
    assert (instance.kind, instance.split) == ("cuda", split)
    if split:
        assert check_split(variant.spec, instance) == instance.claims


@given(
    layers=st.lists(st.tuples(st.integers(50, 200), st.integers(0, 400)), min_size=30, max_size=60),
    cards=st.lists(st.integers(3000, 9000), min_size=1, max_size=3),
)
def test_a_split_is_within_each_budget_and_uses_it_well(layers, cards):
    offload = Offload(layers=tuple(Layer(fixed=a, experts=b) for a, b in layers), per_card=100)
    spec = {"context": 8192, "least_context": 4096, "spread": "any", "offload": offload}
    variant = make_variant("m", 100 + sum(map(sum, layers)), ("cuda",), **spec)
    instance = box(*cards).use(variant)
    if instance.split:
        check_split(variant.spec, instance)
    for at, budget in enumerate(cards):
        held = instance.claims.get(f"cuda:{at}", 0)
        assert held <= budget
        assert held > 0.7 * budget or not (instance.split and instance.split.partial)


def test_a_card_that_is_of_no_use_leaves_it_to_the_cpu_or_says_why():
    assert box(500).use(layered(DENSE)).devices == ("cpu",)
    assert "No split fits" in str(box(12_000, ram=1000).refusal(layered(DENSE)))


def test_an_idle_model_is_evicted_rather_than_split_around():
    world = box(21_000)
    world.use(make_variant("idle", 5000, ("cuda",)))
    assert (world.use(layered(MIXTURE)).split, world.stops) == (None, [("idle", "evicted")])


def test_another_kind_of_card_that_holds_it_whole_comes_first_and_a_shared_one_last():
    variant = layered(DENSE, devices=("cuda", "rocm", "cpu"))
    assert box(12_000, more=[make_device("rocm:0", 21_000)]).use(variant).kind == "rocm"
    variant = layered(DENSE, devices=("rocm", "cuda", "cpu"))
    assert (
        box(12_000, more=[make_device("rocm:0", 50_000, shared=True)]).use(variant).kind == "cuda"
    )


def test_a_split_beside_a_busy_model_is_loaded_whole_once_that_has_gone():
    world, variant = box(21_000), layered(MIXTURE)
    busy = world.hold(other := make_variant("busy", 9000, ("cuda",)))
    assert world.use(variant).split.cpu_experts == 9
    world.leave(busy)
    assert not world.stops
    world.send(m.Unload(other))
    world.settle()
    assert world.stops == [("busy", "requested"), ("m", "moved")]
    assert world.use(variant).split is None


def test_a_model_on_the_cpu_moves_to_a_split_once_the_card_is_free():
    world, variant = box(12_000), layered(DENSE)
    busy = world.hold(other := make_variant("busy", 11_000, ("cuda",)))
    assert world.use(variant).kind == "cpu"
    world.leave(busy)
    world.send(m.Unload(other))
    world.settle()
    world.use(variant)
    assert world.use(variant).split.cpu_layers == 9


def test_a_conversation_that_outgrows_a_whole_model_gets_a_split_with_room_for_it():
    layer = Layer(fixed=10**5, experts=9 * 10**5, per_token=5)
    world, variant = box(21 * 10**6, ram=10**8), layered(layer)
    assert (whole := world.use(variant)).context == 9984
    longer = world.use(variant, tokens=30_000)
    assert (whole.split, longer.kind, longer.split.cpu_layers) == (None, "cuda", 0)
    assert longer.context >= 60_000
    assert world.use(variant, tokens=59_000) is world.use(variant) is longer
    assert world.refusal(variant, tokens=70_000).context == 65_536


@pytest.mark.parametrize(
    ("options", "cards", "split"),
    [
        ({"gpu_layers": 5, "manual": True}, [50_000], Split(gpu_layers=(5,), cpu_layers=16)),
        ({"cpu_experts": 3, "manual": True}, [50_000], Split(gpu_layers=(21,), cpu_experts=3)),
        ({"gpu_layers": 99}, [12_000], Split(gpu_layers=(21,), cpu_experts=9)),
        ({"shares": (2, 1)}, [15_000, 15_000], Split(gpu_layers=(14, 7))),
        ({"shares": (1, 1)}, [11_000] * 3, Split(gpu_layers=(11, 10))),
        ({"gpu_layers": 0, "manual": True}, [50_000], Split(gpu_layers=(0,), cpu_layers=21)),
    ],
)
def test_what_the_user_has_decided_stands(options, cards, split):
    assert box(*cards).use(layered(MIXTURE, **options)).split == split


def test_options_that_cannot_fit_are_named():
    variant = layered(DENSE, devices=("cuda",), gpu_layers=15, manual=True)
    assert "its offload options" in str(box(12_000).refusal(variant))


def test_a_load_that_runs_out_of_memory_is_tried_with_less_and_then_on_the_cpu():
    world, variant = box(21_000), layered(DENSE)
    ticket, on_card = world.ask(variant), []
    while (load := world.loads[-1]).kind == "cuda":
        on_card.append(sum(load.split.gpu_layers) if load.split else 21)
        world.send(m.Exited(load, OutOfMemory("Full.")))
    world.settle()
    assert (on_card, ticket.instance.kind, variant.caps) == ([21, 16, 12, 9], "cpu", {})


def test_memory_that_another_program_is_seen_to_take_is_not_held_against_the_model():
    world, variant = box(21_000), layered(DENSE)
    world.ask(variant)
    world.send(m.Probed([make_device("cpu", 100_000), make_device("cuda:0", 21_000, 12_000)]))
    world.send(m.Exited(world.loads[0], OutOfMemory("Full.")))
    assert (world.loads[1].split.cpu_layers, variant.caps) == (9, {})


def test_idle_neighbours_go_before_anything_is_taken_off_the_card():
    world, variant = box(50_000), layered(DENSE)
    world.use(make_variant("idle", 5000, ("cuda",)))
    ticket = world.ask(variant)
    world.send(m.Exited(world.loads[-1], OutOfMemory("Full.")))
    world.settle()
    assert (ticket.instance.split, world.stops, variant.caps) == (None, [("idle", "evicted")], {})


@pytest.mark.parametrize(("options", "most"), [({}, 17_000), ({"gpu_layers": 21}, 26_000)])
def test_running_out_once_neither_rules_a_model_out_nor_gives_it_the_card(options, most):
    world, variant = box(50_000), layered(DENSE, devices=("cuda",), **options)
    ticket = world.ask(variant)
    world.send(m.Exited(world.loads[-1], OutOfMemory("Full.")))
    world.settle()
    assert ticket.instance.claims["cuda:0"] < most


@pytest.mark.parametrize(
    ("cards", "options"), [([12_000] * 4, {}), ([12_000] * 2, {"gpu_layers": 10, "manual": True})]
)
def test_splits_go_to_empty_cards_rather_than_evict_one_another(cards, options):
    world, models = box(*cards), [layered(DENSE, **options) for _ in range(2)]
    first, second = (set(world.use(model).devices) for model in models)
    assert (first & second, world.stops) == (set(), [])


def test_a_crowded_model_of_two_cards_gets_a_replica_on_two_more():
    world, variant = box(*[12_000] * 4), layered(DENSE, devices=("cuda",), spec={"slots": 1})
    first, second = (world.hold(variant).instance.devices for _ in range(2))
    assert sorted(first + second) == [f"cuda:{at}" for at in range(4)]


def test_a_split_beside_a_busy_model_still_has_a_useful_window():
    world, layer = box(30 * 10**6, ram=10**8), Layer(fixed=10**6, per_token=5)
    world.hold(make_variant("busy", 9_550_000, ("cuda",)))
    assert world.use(layered(layer)).context >= 16_384

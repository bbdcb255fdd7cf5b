"""Keys take turns, and none can shorten another's use of a model."""

from infermux.core.errors import QueueFull
from tests.scheduling.world import World, make_device, make_variant


def serve_all(world, tickets):
    """The key of each ticket in the order of service. Each reply takes a second."""
    order = []
    while tickets:
        world.settle()
        (running,) = (ticket for ticket in tickets if ticket.instance)
        order.append(running.key)
        tickets.remove(running)
        world.wait(1)
        world.leave(running)
    return b"".join(order)


def test_keys_take_turns_on_one_model():
    world, model = World(make_device("cpu", 10)), make_variant("m", 10, slots=1)
    tickets = [world.hold(model, key=bytes([key])) for key in b"gggggaab"]
    assert serve_all(world, tickets) == b"gabgaggg"


def test_a_key_that_needs_a_swap_does_not_wait_for_anothers_whole_backlog():
    world = World(make_device("cpu", 10), grace=2)
    one, other = (make_variant(name, 10, slots=1) for name in ("one", "other"))
    tickets = [world.hold(one, key=b"g") for _ in range(50)] + [world.ask(other, key=b"a")]
    assert serve_all(world, tickets).index(b"a") <= 4


def test_a_full_queue_has_a_share_for_each_key():
    world, model = World(make_device("cpu", 10), queue_limit=6), make_variant("m", 10, slots=1)
    greedy = [world.hold(model, key=b"g") for _ in range(10)]
    modest = [world.ask(model, key=b"a") for _ in range(4)]
    assert list(world.refusals) == [*greedy[7:], modest[3]]
    assert all(isinstance(why[model], QueueFull) for why in world.refusals.values())


def test_one_keys_keep_alive_does_not_end_anothers_time():
    world = World(make_device("cpu", 10))
    model = make_variant("m", 10, policy={"idle_timeout": 100})
    world.use(model, key=b"a")
    world.use(model, key=b"b", keep_alive=0)
    world.wait(99)
    assert not world.stops
    world.wait(2)
    assert world.stops == [("m", "idle")]

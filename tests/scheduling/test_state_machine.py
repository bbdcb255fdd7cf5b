"""The scheduler's promises, under any order of events."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from infermux.scheduling import messages as m
from infermux.scheduling.state import BORROWED, Policy
from infermux.sdk import EngineFailed, Layer, Offload, OutOfMemory, Sleep
from tests.scheduling.world import World, check_split, make_device, make_loan, make_variant

GRACE, QUEUE = 3, 12
BUDGETS = {"cpu": 30, "cuda:0": 24, "cuda:1": 12, "intel-gpu:0": 16}
BUDGETS |= {"attic/cuda:0": 10, "attic/cpu": 14, "cellar/cpu": 20}
ANY = st.integers(0, 50)
POLICIES = st.fixed_dictionaries(
    {
        "pinned": st.sampled_from([False] * 5 + [True]),
        "idle_timeout": st.sampled_from([1000, 5, 0]),
        "replicas": st.sampled_from([None, 1, 2]),
    }
)
LAYERS = st.builds(
    Layer, fixed=st.integers(1, 4), experts=st.integers(0, 6), per_token=st.integers(0, 1)
)
OFFLOADS = st.builds(
    Offload,
    layers=st.lists(LAYERS, min_size=3, max_size=8).map(tuple),
    per_card=st.integers(0, 1),
    host=st.just(Layer(fixed=1)),
    first_card=st.just(Layer()),
    staging=st.integers(0, 1),
    gpu_layers=st.sampled_from([None, None, None, 2]),
    cpu_experts=st.none(),
    shares=st.sampled_from([(), (), (3, 1)]),
    manual=st.sampled_from([False, False, True]),
)
VARIANTS = st.builds(
    make_variant,
    st.just("variant"),
    st.sampled_from([16, 10, 20, 4, 28, 40]),
    st.sampled_from(
        [("cpu",), ("cuda",), ("cuda:0",), ("cuda", "cpu"), ("intel-gpu", "cuda:1", "cpu"), ()]
    ),
    policy=POLICIES,
    memory=st.fixed_dictionaries(
        dict.fromkeys(("host", "per_device", "per_token"), st.integers(0, 1))
    ),
    slots=st.integers(1, 2),
    spread=st.sampled_from(["none", "any", "even"]),
    sleep=st.sampled_from([Sleep(kinds=("cuda",), per_device=1, host=5), None]),
    context=st.just(6),
    least_context=st.just(2),
    offload=st.none() | OFFLOADS,
)
# These are too large for this machine, or nearly so.
BORROWERS = st.builds(
    make_variant,
    st.just("borrower"),
    st.just(100),
    st.sampled_from([("cpu",), ("cuda:1", "cpu"), ("intel-gpu", "cpu")]),
    policy=POLICIES,
    spread=st.just("any"),
    context=st.just(6),
    least_context=st.just(2),
    may_borrow=st.just(True),
    offload=st.lists(LAYERS, min_size=6, max_size=12).map(lambda row: Offload(layers=tuple(row))),
)


class CheckedWorld(World):
    """Keeps its own account of memory and leases, from the events and commands alone."""

    def __init__(self, *devices):
        self.held, self.leases, self.open, self.endings = {}, {}, [], Counter()
        self.ready_at, self.unfit, self.overtaken = {}, set(), Counter()
        super().__init__(*devices, grace=GRACE, queue_limit=QUEUE)

    def send(self, event):
        match event:
            case m.Probed(devices):
                self.devices = {device.id: device for device in devices}
                self.unfit |= {i for i in self.held if not set(i.devices) <= set(self.devices)}
            case m.Arrived(ticket):
                self.open.append(ticket)
            case m.Left(ticket):
                self.leases.pop(ticket, None)
                self._end(ticket)
            case m.Loaded(instance):
                self.ready_at[instance] = self.now
            case m.Slept(instance):
                self.held[instance] |= {d: min(self.held[instance][d], 1) for d in instance.devices}
            case m.Died(instance):
                self.unfit.add(instance)
            case m.Exited(instance):
                del self.held[instance]
        commands = super().send(event)
        if isinstance(event, m.Measured):
            self.held[event.instance] = dict(event.instance.claims)
        for command in commands:
            self._check(command)
        return commands

    def _end(self, ticket):
        self.endings[ticket] += 1
        self.open.remove(ticket)

    def _check(self, command):
        match command:
            case m.Load(instance) | m.Wake(instance) | m.Doze(instance):
                assert instance not in self.leases.values(), "a leased instance was put to sleep"
                assert instance not in self.unfit
                self.ready_at.pop(instance, None)
                if instance.split and isinstance(command, m.Load):
                    check_split(instance.variant.spec, instance)
                if loan := instance.variant.spec.loan_claims:
                    assert instance.claims == dict(loan)
                before, self.held[instance] = self.held.get(instance, {}), dict(instance.claims)
                for pool, size in instance.claims.items():
                    total = sum(claims.get(pool, 0) for claims in self.held.values())
                    grew = size > before.get(pool, 0)
                    assert not grew or total <= self.devices[pool].capacity, "over budget"
            case m.Stop(instance, reason):
                assert instance not in self.leases.values(), "a leased instance was stopped"
                assert not (instance.pinned and reason in ("evicted", "idle"))
                self.unfit.add(instance)
            case m.Refuse(ticket, reasons):
                assert reasons
                assert ticket not in self.leases
                self._end(ticket)
            case m.Grant(ticket, instance):
                assert ticket in self.open
                assert ticket not in self.leases, "granted twice"
                assert instance in self.ready_at
                assert instance not in self.unfit
                assert instance.holds(dict(ticket.candidates)[instance.variant])
                self.leases[ticket] = instance
                assert list(self.leases.values()).count(instance) <= instance.variant.spec.slots
                for older in self.open:
                    if older not in self.leases and older.plan and instance in older.plan.victims:
                        limit = max(older.arrived, self.ready_at[instance]) + GRACE + 0.01
                        assert ticket.arrived <= limit, "overtaken after the grace period"


def devices(missing=(), squeezed=(), shrunk=()):
    budgets = {name: size // 2 if name in shrunk else size for name, size in BUDGETS.items()}
    return [
        make_device(
            name, size, size // 2 if name in squeezed else size, shared=name == "intel-gpu:0"
        )
        for name, size in budgets.items()
        if name not in missing
    ]


def one_of(items, index):
    return [items[index % len(items)]] if items else []


class Box(RuleBasedStateMachine):
    @initialize(
        variants=st.lists(VARIANTS, min_size=3, max_size=6), more=st.lists(BORROWERS, max_size=2)
    )
    def start(self, variants, more):
        self.world, self.variants = CheckedWorld(*devices()), variants + more

    @rule(
        claims=st.dictionaries(st.sampled_from(["cpu", "cuda:0"]), st.integers(1, 32), min_size=1)
    )
    def be_asked_for_a_loan(self, claims):
        self.world.ask(make_loan(**claims))

    @rule(index=ANY, gives_way=st.booleans())
    def be_recalled_or_give_way(self, index, gives_way):
        borrowing = [i for i in self.world.in_state("loading", "ready") if i.kind == BORROWED]
        for instance in one_of(borrowing, index):
            if gives_way and instance.state == "loading":
                self.world.send(m.Paused(instance.variant, True))
                self.world.send(m.Exited(instance))
                self.world.send(m.Paused(instance.variant, False))
            else:
                self.world.send(m.Recalled(instance))

    @rule(picks=st.lists(st.lists(ANY, min_size=1, max_size=2), min_size=1, max_size=4), long=ANY)
    def arrive(self, picks, long):
        for indices in picks:
            variants = dict.fromkeys(one_of(self.variants, index)[0] for index in indices)
            self.world.ask(*variants, tokens=4 * (long > 40), conversation=long % 3)

    @rule(index=ANY)
    def cancel(self, index):
        self.world.leave(*one_of(self.world.open, index))

    @rule(index=ANY)
    def finish(self, index):
        self.world.leave(*one_of(list(self.world.leases), index))

    @rule(index=ANY, error=st.sampled_from([None, None, EngineFailed("No."), OutOfMemory("Full.")]))
    def end_a_load(self, index, error):
        for instance in one_of(self.world.in_state("loading"), index):
            self.world.send(m.Exited(instance, error) if error else m.Loaded(instance, index))

    @rule(index=ANY)
    def end_a_stop(self, index):
        for instance in one_of(self.world.in_state("stopping", "dozing"), index):
            slept = instance.state == "dozing" and index % 4 < 3
            self.world.send(m.Slept(instance) if slept else m.Exited(instance))

    @rule()
    def settle(self):
        self.world.settle()

    @rule(index=ANY)
    def crash_asleep(self, index):
        for instance in one_of(self.world.in_state("dozing", "asleep"), index):
            self.world.send(m.Died(instance))

    @rule(index=ANY, size=st.none() | st.integers(1, 30))
    def crash_or_measure(self, index, size):
        for instance in one_of([i for i in self.world.in_state("ready") if i.devices], index):
            self.world.send(m.Measured(instance, size) if size else m.Died(instance))

    @rule(
        changes=st.lists(
            st.lists(st.sampled_from(list(BUDGETS)), max_size=1), min_size=3, max_size=3
        )
    )
    def probe(self, changes):
        self.world.send(m.Probed(devices(*changes)))

    @rule(index=ANY, change=VARIANTS | POLICIES | st.none())
    def reload_or_unload(self, index, change):
        old = self.variants[index % len(self.variants)]
        if change is None:
            self.world.send(m.Unload(old))
        elif isinstance(change, dict):
            self.world.send(m.Configured(old, old.spec, Policy(**change)))
        else:
            self.variants[index % len(self.variants)] = change
            self.world.send(m.Retired(old))

    @rule(seconds=st.sampled_from([1, 4, 70]))
    def wait(self, seconds):
        self.world.wait(seconds)

    @invariant()
    def the_ledger_is_true_and_nobody_waits_for_nothing(self):
        world = self.world
        for name, pool in world.scheduler.ledger.pools.items():
            assert pool.reserved == sum(claims.get(name, 0) for claims in world.held.values())
        assert len(world.scheduler.waiting) == len(world.open) - len(world.leases) <= QUEUE
        assert not world.open or world.leases or world.in_state("loading", "stopping", "dozing")

    def teardown(self):
        """Under endless newer traffic, everyone who is waiting is still served within a bound."""
        if not (world := getattr(self, "world", None)):
            return
        waiting = [ticket for ticket in world.open if ticket not in world.leases]
        for _ in range((GRACE + 3) * (len(waiting) + 1)):
            if not (waiting := [t for t in waiting if t in world.open and t not in world.leases]):
                break
            world.wait(1)
            # New requests come before old ones leave, so that no instance falls idle by chance.
            running = list(world.leases)
            for variant in self.variants:
                world.ask(variant)
            world.leave(*running)
            world.settle()
        assert not [t for t in waiting if t in world.open and t not in world.leases], "starved"
        while world.open:
            world.settle()
            assert world.leases or not world.open
            world.leave(*world.leases)
        assert set(world.endings.values()) <= {1}
        for variant in self.variants:
            world.send(m.Retired(variant))
        world.settle()
        assert not world.held


TestBox = Box.TestCase
TestBox.settings = settings(max_examples=150, stateful_step_count=50)

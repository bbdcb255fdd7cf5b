"""What the scheduler knows. Only the scheduler changes it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from infermux.core.backoff import Backoff
from infermux.core.engine import MemoryEstimate, Sleep, VariantId
from infermux.core.errors import InfermuxError
from infermux.core.offload import Offload, Split
from infermux.core.request import RANKS

Reason = Literal["evicted", "idle", "requested", "config", "moved", "device_lost", "died"]
# An instance that took a second longer to load is kept as if it had been used this much later.
RELOAD_WORTH = 10
# So is one that took a second longer to prefill its latest conversations, up to these limits.
_COSTED_CONVERSATIONS, _MOST_PREFILL_SECONDS = 4, 120
ANY_ENGINE = ""
LOW, NORMAL, HIGH = RANKS.values()


@dataclass(frozen=True, slots=True)
class DeviceBudget:
    """A device that can be given work. Each one has a memory pool, named by its id."""

    id: str
    kind: str
    budget: int
    # The budget, or less if other programs hold some of it.
    capacity: int
    # True if what it holds also counts against the CPU's pool.
    shared: bool = False
    # Why an engine cannot use it, by engine.
    refusals: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class LoadSpec:
    """What decides a variant's size and place."""

    engine: str
    # Kinds and ids, best first. Empty for a server that runs elsewhere.
    devices: tuple[str, ...]
    memory: MemoryEstimate
    slots: int
    # The window is the largest that fits between these. None if it is not known.
    context: int | None
    least_context: int = 0
    spread: Literal["none", "any", "even"] = "none"
    device_count: int | None = None
    # Whether the config lists the devices. Otherwise replicas stay on one kind.
    named: bool = False
    # The longest conversation that the model takes, however large its pool.
    longest: int | None = None
    card_counts: tuple[int, ...] = ()
    sleep: Sleep | None = None
    # True if it runs another installation than the one that the devices' refusals describe.
    own_program: bool = False
    # True if its KV cache survives its unloading.
    saves_state: bool = False
    offload: Offload | None = None
    # True if the config or a measurement put `devices` in order. Otherwise discrete ones lead.
    ordered: bool = False
    # How many of its slots are served at once, if not all.
    parallel: int | None = None

    @property
    def build(self) -> str:
        """Its key in a device's refusals."""
        return ANY_ENGINE if self.own_program else self.engine

    def window(self, context: int | None) -> float:
        """The longest conversation in a pool of `context` tokens."""
        return min(context or math.inf, self.longest or math.inf)


@dataclass(frozen=True, slots=True)
class Policy:
    """What can change without loading a variant again."""

    idle_timeout: float = math.inf
    pinned: bool = False
    replicas: int | None = None
    # For a server elsewhere: whether it also takes requests while the variants above it are busy.
    spill: bool = False


@dataclass(eq=False, slots=True)
class ScheduledVariant:
    """The scheduler's view of a variant. Whatever it holds by kind is by kind of device."""

    id: VariantId
    name: str
    spec: LoadSpec
    policy: Policy = Policy()
    instances: list["Instance"] = field(default_factory=list)
    # True once the config no longer has it. It still serves the requests that it was chosen for.
    retired: bool = False
    # Measured bytes by kind, in place of the estimate's `fixed` and `per_slot`.
    learned: dict[str, int] = field(default_factory=dict)
    backoff: dict[str, Backoff] = field(default_factory=dict)
    crashes: dict[str, Backoff] = field(default_factory=dict)
    # Kinds on which a load ran out of memory, and whether its one retry is still to come.
    ran_out: dict[str, bool] = field(default_factory=dict)
    # For one that can be split: the most bytes to put on each card that it has run out of, and how
    # many loads in a row have run out.
    caps: dict[str, int] = field(default_factory=dict)
    retries: int = 0
    # The instance that last served each recent conversation, by epoch.
    conversations: dict[int, int] = field(default_factory=dict)

    def capped(self, device: str, room: int) -> int:
        return min(room, self.caps.get(device, room))


@dataclass(eq=False, slots=True)
class Plan:
    """Where a new instance would go, and what must leave first."""

    variant: ScheduledVariant
    kind: str
    devices: tuple[str, ...]
    context: int | None
    # Bytes, by pool.
    claims: dict[str, int]
    victims: list["Instance"]
    # The sleeping instance to use in place of a new one. `claims` are then what it lacks.
    wakes: "Instance | None" = None
    split: Split | None = None
    # Where its devices stand in the variant's order of preference.
    tier: int = 0

    @property
    def blocked(self) -> bool:
        return any(victim.busy for victim in self.victims)


@dataclass(eq=False, slots=True)
class Instance:
    """One load of a variant. A later load is another instance, with a later epoch."""

    epoch: int
    variant: ScheduledVariant
    kind: str
    devices: tuple[str, ...]
    context: int | None
    claims: dict[str, int]
    split: Split | None = None
    tier: int = 0
    # It is "dozing" on its way to "asleep", and "loading" again while it wakes.
    state: Literal["loading", "ready", "dozing", "asleep", "stopping", "gone"] = "loading"
    # The bytes that it gives up on each device by sleeping.
    yielded: dict[str, int] = field(default_factory=dict)
    # True once it has slept. The system memory that took its weights stays claimed.
    slept: bool = False
    leases: int = 0
    # The tickets that hold those leases, oldest first, and how many have each rank.
    holders: dict["Ticket", None] = field(default_factory=dict)
    by_rank: list[int] = field(default_factory=lambda: [0] * len(RANKS))
    # When a request above low priority last left it.
    last_wanted: float = -math.inf
    # By key: when it last used this, and the `keep_alive` that it last asked for.
    used_by: dict[bytes, float] = field(default_factory=dict)
    keep_alives: dict[bytes, float] = field(default_factory=dict)
    pinned: bool = False
    # Once this is set it takes no new lease, and stops when its last one ends.
    leaving: Reason | None = None
    # Why it died, if it did.
    death_reason: str = ""
    # The instance on a worse device that is to leave when this one is ready.
    replaces: "Instance | None" = None
    ready_at: float = math.inf
    last_used: float = 0.0
    load_seconds: float = 0.0
    # Seconds of prefill for each recent conversation, which evicting it would throw away.
    prefill_cost: dict[int | None, float] = field(default_factory=dict)
    # Its place in the order of eviction: lowest first.
    rank: tuple[int, float] = (3, 0.0)

    @property
    def busy(self) -> bool:
        return self.leases > 0 or self.state == "loading"

    @property
    def idle_timeout(self) -> float:
        """How long it stays after `last_used`. No key can shorten another's time."""
        usual = self.variant.policy.idle_timeout
        return max(
            (self._wanted_until(key) - self.last_used for key in self.used_by), default=usual
        )

    def _wanted_until(self, key: bytes) -> float:
        return self.used_by[key] + self.keep_alives.get(key, self.variant.policy.idle_timeout)

    def is_wanted_by_others(self, key: bytes, now: float) -> bool:
        """Whether another key is using it, or has within its idle timeout."""
        users = {ticket.key for ticket in self.holders}
        users |= {other for other in self.used_by if self._wanted_until(other) > now}
        return bool(users - {key, None})

    def rerank(self) -> None:
        worth = self.last_used + RELOAD_WORTH * (
            self.load_seconds + sum(self.prefill_cost.values())
        )
        going = self.state == "stopping" or self.leaving or self.variant.retired
        self.rank = (2 * self.busy + (not going), worth)

    def note_use(self, ticket: "Ticket", now: float) -> None:
        """Call this as a lease ends."""
        if ticket.key is not None:
            self.used_by[ticket.key] = now
            if ticket.keep_alive is not None:
                self.keep_alives[ticket.key] = ticket.keep_alive
        spec, prefill_cost = self.variant.spec, self.prefill_cost
        if spec.saves_state or not spec.devices or not ticket.prefill_seconds:
            return
        seconds = prefill_cost.pop(ticket.conversation, 0) + ticket.prefill_seconds
        prefill_cost[ticket.conversation] = min(seconds, _MOST_PREFILL_SECONDS)
        if len(prefill_cost) > _COSTED_CONVERSATIONS:
            del prefill_cost[next(iter(prefill_cost))]

    def holds(self, tokens: int) -> bool:
        return tokens < self.variant.spec.window(self.context)


@dataclass(eq=False, slots=True)
class Ticket:
    """One generation that needs an instance."""

    # The variants that could serve it, best first, each with the prompt's length (0 if unknown).
    candidates: tuple[tuple[ScheduledVariant, int], ...]
    conversation: int | None = None
    arrived: float = 0.0
    # Its number among all that have joined the queue.
    place: int = field(default=0, kw_only=True)
    # What it is waiting to load, kept so that the same instances go on draining.
    plan: Plan | None = None
    instance: Instance | None = None
    # Why earlier variants could not serve it, once it has its instance.
    passed: dict[ScheduledVariant, InfermuxError] = field(default_factory=dict)
    # How long the instance took for its prefill. Set this before it leaves.
    prefill_seconds: float = 0.0
    rank: int = NORMAL
    # True once its rank has been raised, because it had waited long enough.
    promoted: bool = False
    # True while it could start again with nothing lost to its client, and once it is told to.
    preemptible: bool = False
    preempted: bool = False
    # When its request first arrived, if that has been preempted. It keeps its place in the queue.
    since: float | None = None
    keep_alive: float | None = None
    # The identity of its caller's key, or None for a load that no client asked for.
    key: bytes | None = None
    # When it was last sent to the back of the queue, so that other keys could have a turn.
    sent_back: float = -math.inf

    @property
    def queued(self) -> float:
        """The moment that decides its place in the queue."""
        return max(self.arrived, self.sent_back)

"""The scheduler's view of devices, variants, instances and requests."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from infermux.core.backoff import Backoff
from infermux.core.errors import InfermuxError
from infermux.core.offload import Offload, Split
from infermux.core.request import RANKS
from infermux.core.variant import MemoryEstimate, Sleep, VariantId

Reason = Literal["evicted", "idle", "requested", "config", "moved", "device_lost", "died"]
# In the eviction order, each second of load or prefill time counts as this many seconds of recency.
_RELOAD_COST_WEIGHT = 10
# The prefill time that counts: that of this many recent conversations, up to this much for each.
_MAX_COSTED_CONVERSATIONS = 4
_MAX_PREFILL_SECONDS = 120
ANY_ENGINE = ""
# In place of a kind of device: for another gateway's device, or an instance that uses any; and for
# an instance that is only a loan of our devices to another gateway.
BORROWED, LOAN = "borrowed", "loan"
LOW, NORMAL, HIGH = RANKS.values()


@dataclass(frozen=True, slots=True)
class DeviceBudget:
    """A device that can be given work. Each one has a memory pool, named by its id."""

    id: str
    kind: str
    budget: int
    # Usable bytes: the budget, or less if other programs hold some of the memory.
    capacity: int
    # True if the device uses system memory, so that its claims also count against the CPU's pool.
    shared: bool = False
    # The reason that an engine cannot use the device, by engine.
    refusals: Mapping[str, str] = field(default_factory=dict)
    # Only for a borrowed device.
    is_card: bool = False
    round_trip_seconds: float = 0


@dataclass(frozen=True, slots=True)
class LoadSpec:
    """The settings that decide a variant's size and placement."""

    engine: str
    # Device kinds and ids, best first. Empty for a remote server.
    devices: tuple[str, ...]
    memory: MemoryEstimate
    slots: int
    # The context is the largest that fits from `least_context` to `context` (None if unknown).
    context: int | None
    least_context: int = 0
    spread: Literal["none", "any", "even"] = "none"
    device_count: int | None = None
    # Whether the config lists the devices. Otherwise replicas stay on one kind.
    named: bool = False
    # The model's own limit on one conversation, in tokens, however large the KV cache is.
    longest: int | None = None
    card_counts: tuple[int, ...] = ()
    sleep: Sleep | None = None
    # True if the variant runs its own installation of the engine, not the one that was probed.
    own_program: bool = False
    # True if the KV cache is saved when the instance unloads.
    saves_state: bool = False
    offload: Offload | None = None
    # True if the config or a measurement ordered `devices`. Otherwise discrete cards come first.
    ordered: bool = False
    # How many slots the engine serves at once, if not all of them.
    parallel: int | None = None
    # True if the variant may be split over other gateways' devices, should it not fit here.
    may_borrow: bool = False
    # The system memory that borrowing adds, for the tunnels and for a child process.
    borrowing_bytes: int = 0
    # Only for a loan: the bytes to reserve, by pool.
    loan_claims: tuple[tuple[str, int], ...] = ()

    @property
    def build(self) -> str:
        """The key to look up in `DeviceBudget.refusals`."""
        return ANY_ENGINE if self.own_program else self.engine

    def window(self, context: int | None) -> float:
        """The longest conversation that fits in a KV cache of `context` tokens."""
        return min(context or math.inf, self.longest or math.inf)


@dataclass(frozen=True, slots=True)
class Policy:
    """The settings that can change without reloading a variant."""

    idle_timeout: float = math.inf
    pinned: bool = False
    replicas: int | None = None
    # Whether a remote server also takes requests while the variants above it are busy.
    spill: bool = False


@dataclass(eq=False, slots=True)
class ScheduledVariant:
    """The scheduler's view of a variant. "Kind" is a kind of device, such as cuda or cpu."""

    id: VariantId
    name: str
    spec: LoadSpec
    policy: Policy = Policy()
    instances: list["Instance"] = field(default_factory=list)
    # True once removed from the config. The variant still serves the requests that chose it.
    retired: bool = False
    # True while the variant must leave its room to a senior borrower. Its requests wait.
    is_paused: bool = False
    # Measured bytes by kind, in place of the estimate's `fixed` and `per_slot`.
    learned: dict[str, int] = field(default_factory=dict)
    backoff: dict[str, Backoff] = field(default_factory=dict)
    crashes: dict[str, Backoff] = field(default_factory=dict)
    # The kinds on which a load ran out of memory. True while the one retry is still to come.
    ran_out: dict[str, bool] = field(default_factory=dict)
    # For a variant that can be split: the most bytes to put on each card that ran out of memory.
    caps: dict[str, int] = field(default_factory=dict)
    # How many such loads in a row have run out of memory.
    retries: int = 0
    # The epoch of the instance that last served each recent conversation.
    conversations: dict[int, int] = field(default_factory=dict)

    def live_instances(self) -> list["Instance"]:
        return [instance for instance in self.instances if not instance.leaving]

    def capped(self, device: str, room: int) -> int:
        return min(room, self.caps.get(device, room))


@dataclass(eq=False, slots=True)
class Plan:
    """Where a new instance would go, and which instances must be evicted first."""

    variant: ScheduledVariant
    kind: str
    devices: tuple[str, ...]
    context: int | None
    # The bytes to reserve, by pool.
    claims: dict[str, int]
    victims: list["Instance"]
    # A sleeping instance to wake in place of a load. `claims` is then the bytes that it gave up.
    wakes: "Instance | None" = None
    split: Split | None = None
    # The `Tier.rank` of the devices.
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
    # An instance is "dozing" while it goes to sleep, and "loading" again while it wakes.
    state: Literal["loading", "ready", "dozing", "asleep", "stopping", "gone"] = "loading"
    # The bytes that sleeping frees on each device.
    given_up: dict[str, int] = field(default_factory=dict)
    # True once the instance has slept. The system memory for its weights then stays reserved.
    has_slept: bool = False
    leases: int = 0
    # The tickets that hold those leases, oldest first, and how many have each rank.
    holders: dict["Ticket", None] = field(default_factory=dict)
    by_rank: list[int] = field(default_factory=lambda: [0] * len(RANKS))
    # When the last request above low priority ended here.
    last_wanted: float = -math.inf
    # By API key: when the key last used this instance, and the last `keep_alive` that it asked for.
    used_by: dict[bytes, float] = field(default_factory=dict)
    keep_alives: dict[bytes, float] = field(default_factory=dict)
    pinned: bool = False
    # Once this is set, the instance takes no new lease, and stops when its last lease ends.
    leaving: Reason | None = None
    death_reason: str = ""
    # An instance on a worse device, to unload when this one is ready.
    replaces: "Instance | None" = None
    ready_at: float = math.inf
    last_used: float = 0.0
    load_seconds: float = 0.0
    # Seconds of prefill for each recent conversation, which an eviction would throw away.
    prefill_cost: dict[int | None, float] = field(default_factory=dict)
    # Lowest is evicted first. See `update_eviction_order`.
    eviction_order: tuple[int, float] = (3, 0.0)

    @property
    def busy(self) -> bool:
        return self.leases > 0 or self.state == "loading"

    @property
    def is_idle(self) -> bool:
        """Whether the idle timeout applies: the instance is not busy, pinned or leaving."""
        return not (self.busy or self.pinned or self.leaving)

    @property
    def idle_timeout(self) -> float:
        """Seconds to stay loaded after `last_used`. No API key can shorten another's time."""
        usual = self.variant.policy.idle_timeout
        return max(
            (self._wanted_until(key) - self.last_used for key in self.used_by), default=usual
        )

    def _wanted_until(self, key: bytes) -> float:
        return self.used_by[key] + self.keep_alives.get(key, self.variant.policy.idle_timeout)

    def is_wanted_by_others(self, key: bytes, now: float) -> bool:
        """Whether another API key is using the instance, or has within its idle timeout."""
        users = {ticket.key for ticket in self.holders}
        users |= {other for other in self.used_by if self._wanted_until(other) > now}
        return bool(users - {key, None})

    def update_eviction_order(self) -> None:
        """Idle goes before busy, leaving before staying, and then the least recently used."""
        reload_seconds = self.load_seconds + sum(self.prefill_cost.values())
        recency = self.last_used + _RELOAD_COST_WEIGHT * reload_seconds
        going = self.state == "stopping" or self.leaving or self.variant.retired
        self.eviction_order = (2 * self.busy + (not going), recency)

    def note_use(self, ticket: "Ticket", now: float) -> None:
        """Record the keep-alive and the prefill time of a lease that has ended."""
        if ticket.key is not None:
            self.used_by[ticket.key] = now
            if ticket.keep_alive is not None:
                self.keep_alives[ticket.key] = ticket.keep_alive
        spec, prefill_cost = self.variant.spec, self.prefill_cost
        if spec.saves_state or not spec.devices or not ticket.prefill_seconds:
            return
        seconds = prefill_cost.pop(ticket.conversation, 0) + ticket.prefill_seconds
        prefill_cost[ticket.conversation] = min(seconds, _MAX_PREFILL_SECONDS)
        if len(prefill_cost) > _MAX_COSTED_CONVERSATIONS:
            del prefill_cost[next(iter(prefill_cost))]

    def holds(self, tokens: int) -> bool:
        return tokens < self.variant.spec.window(self.context)


@dataclass(eq=False, slots=True)
class Ticket:
    """One request's place in the queue, and then its lease on an instance."""

    # The variants that could serve it, best first, each with the prompt's tokens (0 if unknown).
    candidates: tuple[tuple[ScheduledVariant, int], ...]
    conversation: int | None = None
    arrived: float = 0.0
    # A serial number, given when the ticket joins the queue.
    place: int = field(default=0, kw_only=True)
    # The load that the ticket waits for. It is kept so that the same victims go on draining.
    plan: Plan | None = None
    instance: Instance | None = None
    # Why earlier candidates could not serve the request. Set when the lease is granted.
    passed: dict[ScheduledVariant, InfermuxError] = field(default_factory=dict)
    # Set by the caller, before it sends `Left`.
    prefill_seconds: float = 0.0
    rank: int = NORMAL
    # True once `rank` has been raised to prevent starvation.
    promoted: bool = False
    # True while the request can be restarted without its client noticing.
    preemptible: bool = False
    preempted: bool = False
    # For a request restarted after preemption: its first arrival, which keeps its place in line.
    since: float | None = None
    keep_alive: float | None = None
    # The identity of the caller's API key, or None for a load that no client asked for.
    key: bytes | None = None
    # When the ticket was last sent to the back of the queue, to give other keys a turn.
    sent_back: float = -math.inf

    @property
    def queued(self) -> float:
        """The time by which the ticket is ordered in the queue."""
        return max(self.arrived, self.sent_back)

"""The state machine: `step` takes an event and the time, and returns commands."""

import itertools
import math
from typing import assert_never

from infermux.core.backoff import backed_off
from infermux.core.devices import CPU
from infermux.core.errors import EngineFailed, InfermuxError, OutOfMemory, QueueFull
from infermux.scheduling import fairness, priorities
from infermux.scheduling import messages as m
from infermux.scheduling.decision import Decision, decide, has_slot, plan_growth, preference
from infermux.scheduling.ledger import Ledger
from infermux.scheduling.offload import is_cramped, retry_with_less
from infermux.scheduling.placement import Promises, sleeping_claims
from infermux.scheduling.queue import Queue, Walk
from infermux.scheduling.state import (
    BORROWED,
    LOW,
    Instance,
    Plan,
    Reason,
    ScheduledVariant,
    Ticket,
)

_MAX_CONVERSATIONS = 1024
# A crash this soon after loading counts towards a backoff.
_EARLY_CRASH_SECONDS = 60


class Scheduler:
    def __init__(self, *, queue_limit: int = 512, grace: float = 10.0) -> None:
        self.queue_limit = queue_limit
        self.grace = grace
        self.ledger = Ledger()
        self.waiting = Queue()
        # Dictionaries are used as ordered sets.
        self.instances: dict[Instance, None] = {}
        # When to send a `Tick`.
        self.wake_at = math.inf
        self.starvation_guard = priorities.StarvationGuard()
        self._draining: dict[Instance, None] = {}
        # The instances that are partly in system memory.
        self._splits: dict[Instance, None] = {}
        self._promises = Promises(grace)
        self._epochs = itertools.count(1)
        self._commands: list[m.Command] = []
        self._now = 0.0

    def step(self, event: m.Event, now: float) -> list[m.Command]:
        self._now = now
        self._apply(event)
        self.starvation_guard.promote(self.waiting, now)
        self._schedule(event.ticket if isinstance(event, m.Arrived) else None)
        commands, self._commands = self._commands, []
        return commands

    def explain(self, ticket: Ticket, now: float) -> Decision:
        """Decide what a request would do if it arrived now, without changing the scheduler."""
        ticket.arrived = now
        return decide(ticket, self.ledger, self._promises)

    def is_to_leave(self, instance: Instance) -> bool:
        """Whether an instance is leaving, or a request is waiting for its room."""
        return bool(instance.leaving) or instance in self._promises.taken

    def _apply(self, event: m.Event) -> None:
        match event:
            case m.Arrived(ticket):
                ticket.arrived = self._now
                fairness.before_arrival(self.waiting, ticket, self._now)
                self.waiting.add(ticket)
            case m.Left(ticket):
                self.waiting.discard(ticket)
                self.starvation_guard.ended(ticket)
                if instance := ticket.instance:
                    ticket.instance = None
                    instance.leases -= 1
                    self.starvation_guard.left(ticket, instance, self._now)
                    instance.note_use(ticket, self._now)
                    self._touch(instance)
            case m.Committed(ticket):
                ticket.preemptible = ticket.preempted = False
            case m.Loaded(instance, seconds):
                self._loaded(instance, seconds)
            case m.Slept(instance):
                self._slept(instance)
            case m.Died(instance, reason):
                instance.death_reason = reason
                self._died(instance)
            case m.Exited(instance, error):
                self._exited(instance, error)
            case m.Measured(instance, size):
                self._measured(instance, size)
            case m.Probed():
                self._probed(event)
            case m.Recalled(instance):
                self._drain(instance, "evicted")
            case m.Paused(variant, is_paused):
                variant.is_paused = is_paused
            case m.Configured(variant, spec, policy):
                variant.spec, variant.policy = spec, policy
                self._update_pin(variant)
                self.wake_at = self._now
            case m.Retired(variant):
                variant.retired = True
                self._update_pin(variant)
                self._draining |= dict.fromkeys(variant.instances)
            case m.Unload(variant):
                for instance in variant.instances:
                    self._drain(instance, "requested")
            case m.BackoffCleared(variant):
                variant.backoff.clear()
            case m.Tick():
                self._unload_idle()
            case _:
                assert_never(event)

    def _schedule(self, newest: Ticket | None = None) -> None:
        """Serve the queue, by priority and then oldest first. This runs after every event."""
        promises = self._promises = Promises(self.grace)
        # The variants in use, and whether a request is waiting for one of their slots.
        crowded: dict[ScheduledVariant, bool] = {}
        # How many requests above low priority are waiting for a slot, by instance.
        queued: dict[Instance, int] = {}
        # Each rank's oldest request that must wait.
        oldest: dict[int, Ticket] = {}
        for ticket in (walk := Walk(self.waiting, promises.horizon, newest)):
            decision = decide(ticket, self.ledger, promises)
            variant, instance = decision.variant, decision.instance
            if variant is None:
                self._refuse(ticket, decision.refused)
            elif instance and has_slot(instance) and priorities.allows_slot(instance, ticket):
                ticket.passed = decision.refused
                self._grant(ticket, instance)
                crowded.setdefault(variant, False)
            elif not (ticket is newest and self._refuse_if_queue_full(ticket, variant)):
                ticket.plan, alike = decision.plan, walk.mark_waiting(ticket)
                oldest.setdefault(ticket.rank, ticket)
                if instance:
                    crowded[variant] = True
                    queued[instance] = queued.get(instance, 0) + alike * (ticket.rank > LOW)
                elif decision.plan and variant not in promises.plans:
                    self._promise(decision.plan, ticket)
                    if variant in promises.plans:
                        walk.update_horizons()
        self._preempt_for_slots(queued)
        self.wake_at = min(self.wake_at, self.starvation_guard.track(oldest, self._now, self.grace))

        # Evict after granting, so that a victim first serves the requests within its grace period.
        started = [plan for plan in list(promises.plans.values()) if self._advance(plan)]
        for instance in () if promises.plans else self._splits:
            if instance.is_idle and is_cramped(instance, self.ledger):
                self._drain(instance, "moved")
        for instance in [i for i in self._draining if not i.busy]:
            self._stop(instance, instance.leaving or "config")
        if started:
            # Those plans have become instances, so decide again for the requests that wait.
            self._schedule()
            return
        for variant, full in crowded.items():
            if plan := plan_growth(variant, full, self.ledger, promises, self._now):
                live = variant.live_instances()
                surplus = len(live) >= (variant.policy.replicas or math.inf)
                self._load(plan).replaces = max(live, key=preference) if surplus else None

    def _refuse_if_queue_full(self, newest: Ticket, variant: ScheduledVariant) -> bool:
        """Refuse a new arrival if the queue is full, unless it was preempted. True if refused."""
        ahead = self.waiting.ahead_of(newest)
        if newest.since is not None or fairness.has_place(ahead, newest.key, self.queue_limit):
            return False
        self._refuse(newest, {variant: QueueFull.of(ahead.total())})
        return True

    def _promise(self, plan: Plan, ticket: Ticket) -> None:
        if (until := priorities.wanted_until(plan, ticket, self.grace)) > self._now:
            self.wake_at = min(self.wake_at, until)
            return
        self._promises.add(plan, ticket)
        for victim in plan.victims if ticket.rank > LOW else ():
            self._preempt(priorities.preemptible(victim))

    def _preempt_for_slots(self, queued: dict[Instance, int]) -> None:
        """Preempt the low-priority leases that keep a higher priority waiting."""
        granted = (c.instance for c in self._commands if isinstance(c, m.Grant))
        for instance in dict.fromkeys((*queued, *granted)):
            waiting = queued.get(instance, 0)
            if 0 < instance.by_rank[LOW] < instance.leases + waiting:
                self._preempt(priorities.leases_to_preempt(instance, waiting))

    def _preempt(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket.preempted = True
            self._commands.append(m.Preempt(ticket))

    def _advance(self, plan: Plan) -> bool:
        """Evict once all victims are idle; load once they have exited. Returns True on a load."""
        if plan.blocked:
            return False
        for victim in plan.victims:
            if claims := sleeping_claims(victim, plan, self.ledger, self._promises):
                self._doze(victim, claims)
            else:
                self._stop(victim, victim.leaving or "evicted")
        if plan.victims or not self.ledger.fits(plan.claims):
            return False
        if plan.wakes:
            self._wake(plan.wakes)
        else:
            self._load(plan)
        return True

    def _doze(self, instance: Instance, claims: dict[str, int]) -> None:
        """Start a sleep. System memory is reserved at once; device memory is freed by `Slept`."""
        instance.given_up = {
            name: instance.claims[name] - claims[name] for name in instance.devices
        }
        self.ledger.resize(instance, instance.claims | {CPU: claims[CPU]})
        instance.state, instance.leaving, instance.has_slept = "dozing", "evicted", True
        instance.prefill_cost.clear()
        instance.update_eviction_order()
        self._commands.append(m.Doze(instance))

    def _slept(self, instance: Instance) -> None:
        left = {name: instance.claims[name] - size for name, size in instance.given_up.items()}
        self.ledger.resize(instance, instance.claims | left)
        instance.state = "asleep"
        self.wake_at = min(self.wake_at, self._now + instance.idle_timeout)

    def _wake(self, instance: Instance) -> None:
        whole = {name: instance.claims[name] + size for name, size in instance.given_up.items()}
        self.ledger.resize(instance, instance.claims | whole)
        instance.state, instance.leaving, instance.ready_at = "loading", None, math.inf
        instance.update_eviction_order()
        self._update_pin(instance.variant)
        self._commands.append(m.Wake(instance))

    def _grant(self, ticket: Ticket, instance: Instance) -> None:
        ticket.instance, ticket.plan = instance, None
        self.waiting.discard(ticket)
        instance.leases += 1
        fairness.after_grant(self.waiting, ticket, self._now)
        self.starvation_guard.granted(ticket, instance)
        instance.update_eviction_order()
        if ticket.conversation is not None:
            for variant, _ in ticket.candidates:
                variant.conversations.pop(ticket.conversation, None)
            known = instance.variant.conversations
            known[ticket.conversation] = instance.epoch
            if len(known) > _MAX_CONVERSATIONS:
                del known[next(iter(known))]
        self._commands.append(m.Grant(ticket, instance))

    def _refuse(self, ticket: Ticket, reasons: dict[ScheduledVariant, InfermuxError]) -> None:
        self.waiting.discard(ticket)
        self.starvation_guard.ended(ticket)
        self._commands.append(m.Refuse(ticket, reasons))

    def _load(self, plan: Plan) -> Instance:
        variant = plan.variant
        instance = Instance(
            next(self._epochs), variant, plan.kind, plan.devices, plan.context, dict(plan.claims)
        )
        instance.split, instance.tier = plan.split, plan.tier
        self.instances[instance] = None
        if plan.split and plan.split.partial and plan.kind != BORROWED:
            self._splits[instance] = None
        variant.instances.append(instance)
        self.ledger.add(instance)
        self._update_pin(variant)
        if variant.retired:
            self._draining[instance] = None
        self._commands.append(m.Load(instance))
        return instance

    def _loaded(self, instance: Instance, seconds: float) -> None:
        variant = instance.variant
        instance.state, instance.ready_at, instance.load_seconds = "ready", self._now, seconds
        variant.backoff.pop(instance.kind, None)
        variant.retries = 0
        if instance.kind in variant.ran_out:
            variant.ran_out[instance.kind] = False
        if instance.replaces and not instance.leaving:
            self._drain(instance.replaces, "moved")
        instance.replaces = None
        self._touch(instance)

    def _died(self, instance: Instance) -> None:
        """Drain a crashed instance. Repeated early crashes on a kind of device start a backoff."""
        variant, kind = instance.variant, instance.kind
        if instance.leaving == "device_lost":
            # The fault is not the variant's, which may load again as soon as the device is back.
            return
        where = "borrowed devices" if kind == BORROWED else kind or "its server"
        error = EngineFailed(f"It keeps crashing on {where}.", "See the log.")
        early = self._now - instance.ready_at < _EARLY_CRASH_SECONDS
        earlier = variant.crashes.get(kind) if early else None
        start = max(self._now, earlier.until if earlier else 0)
        variant.crashes[kind] = backed_off(earlier, error, start)
        if earlier:
            variant.backoff[kind] = variant.crashes[kind]
        self._drain(instance, "died")

    def _touch(self, instance: Instance) -> None:
        instance.last_used = self._now
        instance.update_eviction_order()
        self.wake_at = min(self.wake_at, self._now + instance.idle_timeout)

    def _drain(self, instance: Instance, reason: Reason) -> None:
        if instance.state not in ("stopping", "gone"):
            sleeping = instance.state in ("dozing", "asleep") and instance.leaving == "evicted"
            instance.leaving = reason if sleeping else instance.leaving or reason
            instance.update_eviction_order()
            self._draining[instance] = None
            self._update_pin(instance.variant)

    def _stop(self, instance: Instance, reason: Reason) -> None:
        if instance.state != "dozing":
            self._draining.pop(instance, None)
        if instance.state in ("ready", "asleep"):
            instance.state, instance.leaving = "stopping", reason
            instance.update_eviction_order()
            self._commands.append(m.Stop(instance, reason))

    def _exited(self, instance: Instance, error: InfermuxError | None) -> None:
        variant, kind = instance.variant, instance.kind
        instance.state = "gone"
        del self.instances[instance]
        self._draining.pop(instance, None)
        self._splits.pop(instance, None)
        variant.instances.remove(instance)
        self.ledger.remove(instance)
        self._update_pin(variant)
        if error and not (isinstance(error, OutOfMemory) and self._should_retry(instance)):
            variant.ran_out.pop(kind, None)
            variant.backoff[kind] = backed_off(variant.backoff.get(kind), error, self._now)

    def _should_retry(self, instance: Instance) -> bool:
        """Whether to retry after running out of memory: with a smaller split, or else just once."""
        variant, devices = instance.variant, map(self.ledger.devices.get, instance.devices)
        discrete = all(d and d.kind != CPU and not d.shared for d in devices)
        if variant.spec.offload and discrete and instance.kind != BORROWED:
            retry = retry_with_less(instance, self.ledger)
            if retry is not None:
                return retry
        first, variant.ran_out[instance.kind] = not variant.ran_out.get(instance.kind), True
        return first

    def _measured(self, instance: Instance, size: int) -> None:
        if instance.state != "ready" or instance.split:
            return
        memory, claims = instance.variant.spec.memory, instance.claims
        overhead = (
            memory.host if instance.kind == CPU else memory.per_device * len(instance.devices)
        )
        context = memory.per_token * (instance.context or 0)
        instance.variant.learned[instance.kind] = max(size - overhead - context, 0)
        before = sum(claims[name] for name in instance.devices) or 1
        scaled = {name: claims[name] * size // before for name in instance.devices}
        self.ledger.resize(instance, claims | scaled)
        self._trim_to_budget("evicted", spare=instance)

    def _probed(self, event: m.Probed) -> None:
        budgets = {name: pool.budget for name, pool in self.ledger.pools.items()}
        self.ledger.set_devices(event.devices)
        self.ledger.peer_problems = event.peer_problems
        for instance in list(self.instances):
            devices = (self.ledger.devices.get(name) for name in instance.devices)
            build = instance.variant.spec.build
            if any(not device or build in device.refusals for device in devices):
                self._drain(instance, "device_lost")
        if any(pool.budget < budgets.get(name, 0) for name, pool in self.ledger.pools.items()):
            self._trim_to_budget("config")

    def _trim_to_budget(self, reason: Reason, spare: Instance | None = None) -> None:
        """Drain instances until each pool is within its budget."""
        for name, pool in self.ledger.pools.items():
            staying = [i for i in pool.instances if not i.leaving or i.state == "asleep"]
            excess = sum(instance.claims[name] for instance in staying) - pool.budget
            for instance in sorted(staying, key=lambda i: i.eviction_order):
                if excess > 0 and not instance.pinned and instance is not spare:
                    excess -= instance.claims[name]
                    self._drain(instance, reason)

    def _update_pin(self, variant: ScheduledVariant) -> None:
        """Pin the best instance of a pinned variant. Its replicas can still be evicted."""
        pinned = variant.policy.pinned and not variant.retired
        keep = min(variant.live_instances(), key=preference, default=None) if pinned else None
        for instance in variant.instances:
            if instance.pinned != (instance is keep):
                self.ledger.remove(instance)
                instance.pinned = instance is keep
                self.ledger.add(instance)
                self.wake_at = self._now

    def _unload_idle(self) -> None:
        self.wake_at = math.inf
        for instance in list(self.instances):
            if instance.state == "asleep" or instance.is_idle:
                due = instance.last_used + instance.idle_timeout
                if due <= self._now:
                    self._drain(instance, "idle")
                else:
                    self.wake_at = min(self.wake_at, due)

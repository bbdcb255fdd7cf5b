"""Runs the scheduler on asyncio: sends it events, and carries out its commands."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager

import structlog

from infermux.core.errors import Cancelled, EngineFailed, InfermuxError, OutOfMemory, quote
from infermux.core.interrupts import Interrupt, interruptible
from infermux.core.model import Model
from infermux.scheduling import messages as m
from infermux.scheduling.scheduler import Scheduler
from infermux.scheduling.state import Instance, ScheduledVariant, Ticket

SLEEP_TIMEOUT_SECONDS = 300
# Called as soon as the scheduler orders a load. The context loads and unloads the model.
Opener = Callable[[Instance], AbstractAsyncContextManager[Model]]

log = structlog.get_logger()


class Refused(Exception):
    """None of a ticket's variants can serve it."""

    def __init__(self, reasons: dict[ScheduledVariant, InfermuxError]) -> None:
        self.reasons = reasons


class Outdated(Exception):
    """An opener raises this if the variant's size has changed, to have the load planned again."""


class Preempted(Exception):
    """The request must give up its lease, and queue again."""


class SchedulerLoop:
    def __init__(self, scheduler: Scheduler, opener: Opener) -> None:
        self.scheduler = scheduler
        self.models: dict[Instance, Model] = {}
        # The cause that `fail` gave, which explains the errors of the instance's requests.
        self.failures: dict[Instance, InfermuxError] = {}
        self._open = opener
        self._answers: dict[Ticket, asyncio.Future[m.Grant | m.Refuse]] = {}
        self._orders: dict[Instance, asyncio.Queue[m.Stop | m.Doze | m.Wake]] = {}
        # How to interrupt each load in progress, `until_preempted` block and `while_alive` block.
        self._loads: dict[Instance, Interrupt] = {}
        self._preemptible: dict[Ticket, Interrupt] = {}
        self._needing_instance: dict[Interrupt, Instance] = {}
        # The task that runs each instance, from its load to its exit.
        self._hosts: dict[Instance, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._closed = False

    async def acquire(self, ticket: Ticket) -> Instance:
        """Wait for a lease. Whatever happens, the caller must `release` the ticket."""
        answer = self._answers[ticket] = asyncio.Future[m.Grant | m.Refuse]()
        self.send(m.Arrived(ticket))
        command = await answer
        if isinstance(command, m.Refuse):
            raise Refused(command.reasons)
        return command.instance

    def release(self, ticket: Ticket) -> None:
        self._answers.pop(ticket, None)
        self.send(m.Left(ticket))

    async def unload(self, variants: Iterable[ScheduledVariant]) -> None:
        """Let the variants' requests finish, and wait until their instances have exited."""
        hosts = []
        for variant in variants:
            hosts += [self._hosts[instance] for instance in variant.instances]
            self.send(m.Unload(variant))
        if hosts:
            await asyncio.wait(hosts)

    def abort_load(self, instance: Instance) -> None:
        """Cancel a load in progress. A request that is still waiting for it will start another."""
        if interrupt := self._loads.get(instance):
            interrupt(Cancelled.by_admin())

    def fail(self, instance: Instance, error: InfermuxError) -> None:
        """End an instance, or its load, for a cause that its engine cannot know."""
        if interrupt := self._loads.get(instance):
            interrupt(error)
        elif instance.state == "ready" and instance not in self.failures:
            log.error("model failed", variant=instance.variant.name, reason=str(error))
            self.failures[instance] = error
            self.send(m.Died(instance, str(error)))

    @contextlib.asynccontextmanager
    async def while_alive(self, instance: Instance) -> AsyncIterator[None]:
        """Raise `EngineFailed` in the block if the instance dies."""
        async with interruptible() as interrupt:
            self._needing_instance[interrupt] = instance
            try:
                yield
            finally:
                del self._needing_instance[interrupt]

    @contextlib.asynccontextmanager
    async def until_preempted(self, ticket: Ticket) -> AsyncIterator[None]:
        """Raise `Preempted` in the block if the scheduler takes the ticket's lease back."""
        if ticket.preempted:
            raise Preempted
        async with interruptible() as self._preemptible[ticket]:
            try:
                yield
            finally:
                del self._preemptible[ticket]

    async def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()
        for host in self._hosts.values():
            host.cancel()
        await asyncio.gather(*self._hosts.values(), return_exceptions=True)

    def send(self, event: m.Event) -> None:
        if self._closed:
            return
        for command in self.scheduler.step(event, time.monotonic()):
            match command:
                case m.Grant(ticket) | m.Refuse(ticket):
                    if not (answer := self._answers.pop(ticket)).cancelled():
                        answer.set_result(command)
                case m.Preempt(ticket):
                    if interrupt := self._preemptible.get(ticket):
                        interrupt(Preempted())
                case m.Load(instance):
                    self._orders[instance] = asyncio.Queue()
                    self._hosts[instance] = asyncio.create_task(
                        self._host(instance, self._open(instance))
                    )
                case m.Stop(instance) | m.Doze(instance) | m.Wake(instance):
                    self._orders[instance].put_nowait(command)
        if self.scheduler.wake_at < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = self.scheduler.wake_at
            # The loop's timers round to milliseconds, and an early one would find nothing due.
            delay = self._timer_at - time.monotonic() + 0.002
            self._timer = asyncio.get_running_loop().call_later(delay, self._tick)

    def _tick(self) -> None:
        self._timer_at = math.inf
        self.send(m.Tick())

    async def _host(self, instance: Instance, opening: AbstractAsyncContextManager[Model]) -> None:
        """Load an instance, follow the scheduler's orders for it, and unload it."""
        error: InfermuxError | None = None
        began = time.monotonic()
        try:
            async with contextlib.AsyncExitStack() as stack:
                async with interruptible() as self._loads[instance]:
                    try:
                        model = await stack.enter_async_context(opening)
                    finally:
                        del self._loads[instance]
                self.models[instance] = model
                self.send(m.Loaded(instance, time.monotonic() - began))
                watching = asyncio.create_task(self._watch(instance, model))
                try:
                    await self._follow_orders(instance, model)
                finally:
                    watching.cancel()
        except (Outdated, Cancelled):
            pass
        except Exception as raised:
            if instance.state == "loading":
                error = _load_error(raised)
                log.warning("load failed", variant=instance.variant.name, reason=str(error))
            else:
                log.exception("unload failed", variant=instance.variant.name)
        finally:
            self.models.pop(instance, None)
            self.failures.pop(instance, None)
            del self._orders[instance], self._hosts[instance]
        self.send(m.Exited(instance, error))

    async def _follow_orders(self, instance: Instance, model: Model) -> None:
        """Put the model to sleep and wake it, until it is to stop or fails at either."""
        while not isinstance(order := await self._orders[instance].get(), m.Stop):
            dozing = isinstance(order, m.Doze)
            try:
                async with asyncio.timeout(SLEEP_TIMEOUT_SECONDS):
                    await (model.sleep() if dozing else model.wake())
            except Exception as error:
                name = instance.variant.name
                log.warning("it did not sleep or wake", variant=name, reason=repr(error))
                return
            log.info("asleep" if dozing else "awake", variant=instance.variant.name)
            self.send(m.Slept(instance) if dozing else m.Loaded(instance, instance.load_seconds))

    async def _watch(self, instance: Instance, model: Model) -> None:
        try:
            reason = await model.died()
        except Exception as error:
            reason = repr(error)
        log.error("model died", variant=instance.variant.name, reason=reason)
        if instance.leaving != "died":
            self.send(m.Died(instance, reason))
        for interrupt in [one for one, its in self._needing_instance.items() if its is instance]:
            interrupt(EngineFailed(f"The server stopped answering: {reason}"))


def _load_error(raised: Exception) -> InfermuxError:
    if isinstance(raised, InfermuxError):
        return raised.fresh()
    if isinstance(raised, MemoryError):
        return OutOfMemory("The model ran out of memory while loading.", "Lower its `context`.")
    return EngineFailed(
        f"The model did not load: {type(raised).__name__}: {quote(str(raised), 500)}.", "Retry."
    )

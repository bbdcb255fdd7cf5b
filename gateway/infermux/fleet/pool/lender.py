"""Lending this machine's devices. To the scheduler, a loan is a variant with one long request."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from typing import cast

import structlog

from infermux.core.device_sharing import DeviceServer, DeviceSharing
from infermux.core.devices import CPU
from infermux.core.engine import Engine
from infermux.core.errors import InfermuxError, NoDevice, quote
from infermux.core.model import Model
from infermux.core.record import Caller
from infermux.core.variant import MemoryEstimate, VariantId
from infermux.fleet.inventory import Inventory
from infermux.fleet.pool import protocol
from infermux.fleet.pool.contention import Contenders
from infermux.fleet.pool.lender_tunnel import LenderTunnel
from infermux.fleet.pool.protocol import Link, LinkLost, Offer, OfferedDevice
from infermux.fleet.pool.weight_cache import WeightCache
from infermux.observability.journal import Journal
from infermux.scheduling.scheduler_loop import Refused, SchedulerLoop
from infermux.scheduling.state import (
    LOAN,
    DeviceBudget,
    Instance,
    LoadSpec,
    ScheduledVariant,
    Ticket,
)

# The system memory of a server that has only cards. A loan of system memory includes its own.
_SERVER_BYTES = 400 * 2**20
_CHECK_SECONDS = 0.1

log = structlog.get_logger()


def sharing_engines(inventory: Inventory) -> dict[str, tuple[Engine, DeviceSharing, str]]:
    """Return the engines that can share devices now, by name, each with the name of its build."""
    return {
        name: (engine, sharing, build)
        for name, engine in inventory.plugins.engines.items()
        if (sharing := engine.device_sharing) and (build := sharing.sharing_build())
    }


class Lender:
    def __init__(
        self, inventory: Inventory, loop: SchedulerLoop, journal: Journal, contenders: Contenders
    ) -> None:
        self._inventory, self._loop, self._ledger = inventory, loop, loop.scheduler.ledger
        self._journal, self._contenders = journal, contenders
        # Tells this gateway from every other.
        self.id = secrets.token_hex(8)
        self.cache = WeightCache()
        # The id of the gateway that has asked for each loan.
        self._borrowers: dict[ScheduledVariant, str] = {}

    def offer(self, borrower_id: str) -> Offer:
        offered: dict[str, OfferedDevice] = {}
        engines = self._engines_by_build()
        for build, engine in engines.items():
            for device in self._lendable(engine):
                offered.setdefault(device.id, self._offered(device, borrower_id))
                offered[device.id].builds.append(build)
        return Offer(protocol.VERSION, self.id, list(engines), list(offered.values()))

    def _engines_by_build(self) -> dict[str, Engine]:
        return {build: engine for engine, _, build in sharing_engines(self._inventory).values()}

    def _lendable(self, engine: Engine) -> list[DeviceBudget]:
        """Return our cards of the best kind, and one device for system memory. Never a borrowed."""
        tiers = self._ledger.tiers(engine.name, engine.device_kinds, ordered=False)
        if isinstance(tiers, NoDevice):
            return []
        if tiers[0].shared or tiers[0].kind == CPU:
            return [tiers[0].devices[0]]
        return [*tiers[0].devices, *(tier.devices[0] for tier in tiers if tier.kind == CPU)]

    def _offered(self, device: DeviceBudget, borrower_id: str) -> OfferedDevice:
        pools = [self._ledger.pools[name] for name in (device.id, *[CPU] * device.shared)]
        capacity = max(min(pool.capacity - pool.pinned for pool in pools), 0)
        holders = (i for i in pools[0].instances if self._borrowers.get(i.variant) != borrower_id)
        held = sum(instance.claims[device.id] for instance in holders if not instance.pinned)
        found = self._inventory.known[device.id].device
        return OfferedDevice(found, device.budget, capacity, held, [])

    async def lend(self, link: Link, caller: Caller, is_stopping: Callable[[], bool]) -> None:
        """Serve one loan, until the borrower ends it or is lost."""
        try:
            if not isinstance(ask := await link.receive(), protocol.Ask):
                raise protocol.out_of_turn(ask)
            tunnel = LenderTunnel(link, self.cache)
            holding = self._hold(link, ask, caller, tunnel, is_stopping)
            with self._contenders.entered(ask.seniority, lambda: not tunnel.has_opened):
                await protocol.until_first_ends(link.beat(), tunnel.run(), holding)
        except LinkLost as lost:
            log.info("a loan ended", borrower=caller.name, reason=str(lost))

    async def _hold(
        self,
        link: Link,
        ask: protocol.Ask,
        caller: Caller,
        tunnel: LenderTunnel,
        is_stopping: Callable[[], bool],
    ) -> None:
        """Reserve the bytes and keep them. Returns only once the borrower is told to leave."""
        try:
            loan = self._loan_for(ask, caller)
        except InfermuxError as error:
            await link.send(protocol.Ended(str(error)))
            return
        ticket, self._borrowers[loan] = Ticket(((loan, 0),), key=caller.identity), ask.seniority[1]
        try:
            if not (instance := await self._acquire(ticket, ask)):
                await link.send(protocol.GiveWay())
                return
            server = cast(DeviceServer, self._loop.models[instance])
            tunnel.port, is_recalled = server.port, False
            await link.send(protocol.Granted())
            while instance.leaving != "died":
                is_needed = is_stopping() or self._loop.scheduler.is_to_leave(instance)
                if is_needed and not is_recalled:
                    is_recalled = True
                    await link.send(protocol.Recall())
                await asyncio.sleep(_CHECK_SECONDS)
            await link.send(protocol.Ended(f"Its device server stopped: {instance.death_reason}"))
        except Refused as refusal:
            await link.send(protocol.Ended(str(refusal.reasons[loan])))
        finally:
            self._loop.release(ticket)
            del self._borrowers[loan]

    def _loan_for(self, ask: protocol.Ask, caller: Caller) -> ScheduledVariant:
        engines = self._engines_by_build()
        if not (engine := engines.get(ask.build)):
            raise NoDevice(f"It has {' and '.join(engines) or 'no build'}, not {quote(ask.build)}.")
        lendable = {device.id: device for device in self._lendable(engine)}
        if unknown := ask.claims.keys() - lendable.keys():
            raise NoDevice(f"It lends no device {quote(min(unknown))}.")
        in_ram = (size for name, size in ask.claims.items() if name == CPU or lendable[name].shared)
        claims = ask.claims | {CPU: sum(in_ram) or _SERVER_BYTES}
        spec = LoadSpec(
            engine.name,
            tuple(ask.claims),
            MemoryEstimate(),
            1,
            None,
            loan_claims=(*claims.items(),),
        )
        # A retired variant's instance stops as soon as its last request has ended.
        return ScheduledVariant(VariantId(0), f"lent to {caller.name}", spec, retired=True)

    async def _acquire(self, ticket: Ticket, ask: protocol.Ask) -> Instance | None:
        """Wait for the bytes. Returns None if that could be part of a deadlock."""
        ((loan, _),) = ticket.candidates
        acquiring = asyncio.create_task(self._loop.acquire(ticket))
        try:
            while not (await asyncio.wait([acquiring], timeout=_CHECK_SECONDS))[0]:
                is_blocked = not loan.instances and (not ticket.plan or ticket.plan.blocked)
                if is_blocked and self._contenders.has_senior_to(ask.seniority):
                    return None
            return acquiring.result()
        finally:
            acquiring.cancel()

    @contextlib.asynccontextmanager
    async def open(self, instance: Instance, threads: int) -> AsyncIterator[Model]:
        """Run the device server of a loan that the scheduler has made room for."""
        assert instance.kind == LOAN
        name, engine = instance.variant.name, instance.variant.spec.engine
        sharing = self._inventory.plugins.engines[engine].device_sharing
        assert sharing
        devices = [self._inventory.known[device].device for device in instance.devices]
        await asyncio.to_thread(self.cache.trim)
        async with sharing.serve_devices(devices, threads) as server:
            where = ", ".join(instance.devices)
            log.info("a loan began", loan=name, device=where)
            self._journal.note(f"Memory on {where} was {name}.")
            yield server
        self._journal.note(f"The memory on {where} that was {name} is free again.")

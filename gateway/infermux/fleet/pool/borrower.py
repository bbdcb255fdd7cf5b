"""Getting the loans that an instance needs, and unloading it when one is recalled or lost."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from infermux.core.device_sharing import DeviceSharing
from infermux.core.devices import peer_of
from infermux.core.engine import Engine
from infermux.core.errors import NoDevice, quote
from infermux.core.variant import VariantId
from infermux.fleet.pool import protocol
from infermux.fleet.pool.borrower_tunnel import BorrowerTunnel, LoanEnded
from infermux.fleet.pool.contention import Contenders
from infermux.fleet.pool.peers import Peer, Peers
from infermux.fleet.pool.protocol import Link, LinkLost, Seniority
from infermux.observability.metrics import Metrics
from infermux.scheduling import messages
from infermux.scheduling.scheduler_loop import Outdated, SchedulerLoop
from infermux.scheduling.state import Instance

# After giving way, a variant leaves its room to the senior borrower for this long.
_PAUSE_SECONDS = 1
_LOAD_CHECK_SECONDS = 0.1


class Loans:
    """The loans of one instance."""

    def __init__(self) -> None:
        # By peer: the address on this machine that leads to its device server.
        self.addresses: dict[str, str] = {}
        self.tunnels: list[BorrowerTunnel] = []

    def end_loading(self) -> None:
        for tunnel in self.tunnels:
            tunnel.is_loading = False


class Borrower:
    def __init__(
        self,
        peers: Peers,
        loop: SchedulerLoop,
        contenders: Contenders,
        metrics: Metrics,
        on_peer_lost: Callable[[], None],
    ) -> None:
        self._peers, self._loop, self._contenders = peers, loop, contenders
        self._metrics, self._on_peer_lost = metrics, on_peer_lost
        self.timeout = 0.0
        # The variants that have given way, and will ask again.
        self._seniorities: dict[VariantId, Seniority] = {}

    @contextlib.asynccontextmanager
    async def loans_for(self, instance: Instance, engine: Engine) -> AsyncIterator[Loans]:
        """Hold a loan from each of the instance's peers within the context."""
        variant, sharing, loans = instance.variant, engine.device_sharing, Loans()
        assert sharing
        seniority = self._seniorities.pop(variant.id, (time.time(), self._peers.own_id))
        asks: dict[str, protocol.Ask] = {}
        for name in filter(peer_of, instance.devices):
            empty = protocol.Ask(sharing.sharing_build() or "", {}, seniority)
            claims = asks.setdefault(peer_of(name), empty).claims
            claims[name.removeprefix(f"{peer_of(name)}/")] = instance.claims[name]
        async with contextlib.AsyncExitStack() as stack:
            try:
                with self._contenders.entered(seniority, lambda: True):
                    for name, ask in asks.items():
                        loan = self._loan(instance, name, ask, sharing)
                        loans.addresses[name], tunnel = await stack.enter_async_context(loan)
                        loans.tunnels.append(tunnel)
            except Outdated:
                self._seniorities[variant.id] = seniority
                self._loop.send(messages.Paused(variant, is_paused=True))
                resume = messages.Paused(variant, is_paused=False)
                asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._loop.send, resume)
                raise
            yield loans

    @contextlib.asynccontextmanager
    async def _loan(
        self, instance: Instance, name: str, ask: protocol.Ask, sharing: DeviceSharing
    ) -> AsyncIterator[tuple[str, BorrowerTunnel]]:
        from infermux.fleet.pool.connecting import linked

        if not (peer := self._peers.by_name.get(name)):
            raise Outdated

        def count(kind: str, size: int) -> None:
            self._metrics.series(self._metrics.peer_bytes, name, kind).inc(size)

        async with contextlib.AsyncExitStack() as stack:
            try:
                link = await stack.enter_async_context(linked(peer, self.timeout))
                await protocol.until_first_ends(link.beat(), _ask_for_loan(link, ask))
            except (LinkLost, LoanEnded) as error:
                raise self._failure(peer, error) from None
            tunnel = BorrowerTunnel(link, sharing, count)
            limit = protocol.MAX_BLOCK_BYTES
            listener = await asyncio.start_server(tunnel.accept, "127.0.0.1", 0, limit=limit)
            keeping = asyncio.create_task(self._keep(instance, peer, link, tunnel, listener))
            peer.num_loans += 1
            try:
                yield f"127.0.0.1:{listener.sockets[0].getsockname()[1]}", tunnel
            finally:
                peer.num_loans -= 1
                keeping.cancel()
                listener.close()
                tunnel.disconnect()

    async def _keep(
        self,
        instance: Instance,
        peer: Peer,
        link: Link,
        tunnel: BorrowerTunnel,
        listener: asyncio.Server,
    ) -> None:
        recalling = self._unload_when_recalled(instance, tunnel)
        try:
            await protocol.until_first_ends(link.beat(), tunnel.receive(), recalling)
        except (LinkLost, LoanEnded) as error:
            # The scheduler must know the cause before the engine aborts for want of its server.
            self._loop.fail(instance, self._failure(peer, error))
            listener.close()
            tunnel.disconnect()

    async def _unload_when_recalled(self, instance: Instance, tunnel: BorrowerTunnel) -> None:
        await tunnel.recalled.wait()
        # As in any swap, the instance first serves the requests that it was loaded for.
        while instance.busy and time.monotonic() < instance.ready_at + self._loop.scheduler.grace:  # noqa: ASYNC110
            await asyncio.sleep(_LOAD_CHECK_SECONDS)
        self._loop.send(messages.Recalled(instance))
        await asyncio.Future()

    def _failure(self, peer: Peer, error: LinkLost | LoanEnded) -> NoDevice:
        if isinstance(error, LoanEnded):
            return NoDevice(f"{peer.name} ended its loan: {quote(str(error), 2000)}.", "Retry.")
        self._peers.lose(peer, NoDevice(f"It was lost: {error}.", "Check that its gateway runs."))
        self._on_peer_lost()
        cause = f"The model needs the devices of {peer.name}, which was lost: {error}."
        return NoDevice(cause, f"Retry once {peer.name} is back.")


async def _ask_for_loan(link: Link, ask: protocol.Ask) -> None:
    await link.send(ask)
    match await link.receive():
        case protocol.Granted():
            return
        case protocol.GiveWay():
            raise Outdated
        case protocol.Ended(reason):
            raise LoanEnded(reason)
        case message:
            raise protocol.out_of_turn(message)

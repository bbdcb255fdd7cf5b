"""The gateways whose devices this one may borrow, and what each of them last offered."""

import asyncio
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec
import structlog
from msgspec import structs

from infermux.config.schema import Config, DeviceConfig, RemoteConfig
from infermux.core.devices import CPU, Device
from infermux.core.errors import ConfigError, InfermuxError, NoDevice, quote
from infermux.fleet.inventory import DISABLED, Inventory
from infermux.fleet.pool import protocol
from infermux.fleet.pool.lender import sharing_engines
from infermux.fleet.pool.protocol import Offer, OfferedDevice
from infermux.scheduling.state import BORROWED, DeviceBudget

_OFFER_TIMEOUT_SECONDS = 3
_MAX_OFFER_BYTES = 2**20
# A device's id becomes a metric's label.
_DEVICE_ID = re.compile(r"[a-z][a-z0-9-]{0,30}(:[\w.:-]{1,60})?", re.ASCII)

log = structlog.get_logger()


@dataclass(eq=False)
class Peer:
    name: str
    # The gateway's address, without /v1.
    url: str
    headers: dict[str, str] = field(repr=False)
    # Exactly one of these two is set.
    offer: Offer | None = None
    problem: InfermuxError | None = field(default_factory=lambda: NoDevice("It is being asked."))
    round_trip_seconds: float = 0
    # While there are any, their heartbeats decide whether the peer is lost.
    num_loans: int = 0

    @classmethod
    def of(cls, name: str, remote: RemoteConfig) -> "Peer":
        key = remote.options.get("api_key")
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return cls(name, remote.source.strip().rstrip("/").removesuffix("/v1"), headers)

    def note_problem(self, problem: InfermuxError) -> None:
        if str(problem) != str(self.problem):
            log.warning("a peer's devices cannot be borrowed", peer=self.name, reason=str(problem))
        self.offer, self.problem = None, problem


@dataclass(frozen=True)
class BorrowedDevice:
    # Its id has the peer's name, as in attic/cuda:0.
    device: Device
    budget: DeviceBudget
    held: int
    engines: list[str]


class Peers:
    def __init__(self, inventory: Inventory, own_id: str) -> None:
        self._inventory, self.own_id = inventory, own_id
        self._settings: Mapping[str, DeviceConfig] = {}
        self.by_name: dict[str, Peer] = {}
        # By id.
        self.devices: dict[str, BorrowedDevice] = {}

    def configure(self, config: Config) -> None:
        before, self.by_name, self._settings = self.by_name, {}, config.devices
        for name, remote in config.remotes.items():
            if remote.borrow_devices:
                new, old = Peer.of(name, remote), before.get(name)
                is_same = old and (old.url, old.headers) == (new.url, new.headers)
                self.by_name[name] = old if old and is_same else new
        self._list_devices()

    def lose(self, peer: Peer, problem: InfermuxError) -> None:
        peer.note_problem(problem)
        self._list_devices()

    def problems(self) -> dict[str, InfermuxError]:
        return {name: peer.problem for name, peer in self.by_name.items() if peer.problem}

    async def refresh(self) -> bool:
        """Ask every peer what it can lend. Returns True if one that had a problem has none now."""
        troubled = self.problems().keys()
        await asyncio.gather(*map(self._refresh, self.by_name.values()))
        self._list_devices()
        return bool(troubled - self.problems().keys())

    async def _refresh(self, peer: Peer) -> None:
        try:
            offer, seconds = await self._ask(peer)
            others = (one for one in self.by_name.values() if one is not peer)
            known = {one.offer.gateway: one.name for one in others if one.offer}
            if same := (known | {self.own_id: "this one"}).get(offer.gateway):
                raise ConfigError(f"It is the same gateway as {same}.", "Correct its `source`.")
        except InfermuxError as error:
            if not peer.num_loans:
                peer.note_problem(error)
            return
        # The least is the network's own delay, without either gateway's other work.
        peer.round_trip_seconds = min(peer.round_trip_seconds, seconds) if peer.offer else seconds
        peer.offer, peer.problem = offer, None

    async def _ask(self, peer: Peer) -> tuple[Offer, float]:
        import httpx

        from infermux.runtime.upstream.reading import read_body
        from infermux.system.http_client import AiohttpTransport, HttpClient, TlsError

        url, began = f"{peer.url}{protocol.OFFER_PATH}?borrower={self.own_id}", time.monotonic()
        try:
            async with (
                asyncio.timeout(_OFFER_TIMEOUT_SECONDS),
                HttpClient(AiohttpTransport(), timeout=httpx.Timeout(None)) as client,
                client.stream("GET", url, headers=peer.headers) as response,
            ):
                body = await read_body(response.aiter_raw())
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
            if isinstance(error, TlsError) and error.certificate_fault:
                cause = f"Its certificate was refused ({error.certificate_fault})."
                raise ConfigError(cause, "Name its authority in SSL_CERT_FILE.") from None
            raise NoDevice("It is not answering.", "Check that its gateway runs.") from None
        return _read_offer(response.status_code, body), time.monotonic() - began

    def _list_devices(self) -> None:
        offers = [(peer, peer.offer) for peer in self.by_name.values() if peer.offer]
        sharing = sharing_engines(self._inventory) if offers else {}
        builds = {name: build for name, (*_, build) in sharing.items()}
        found = (self._borrowed(*pair, one, builds) for pair in offers for one in pair[1].devices)
        self.devices = {one.device.id: one for one in found}

    def _borrowed(
        self, peer: Peer, offer: Offer, offered: OfferedDevice, builds: dict[str, str]
    ) -> BorrowedDevice:
        device = structs.replace(offered.device, id=f"{peer.name}/{offered.device.id}")
        setting = self._settings.get(device.id, DeviceConfig())
        refusals = {}
        for name, engine in self._inventory.plugins.engines.items():
            if engine.device_sharing:
                why = _mismatch(name, builds.get(name), offer, offered)
                refusals[name] = why if setting.enabled else DISABLED
        size = offered.budget if setting.memory is None else min(offered.budget, setting.memory)
        budget = DeviceBudget(
            id=device.id,
            kind=BORROWED,
            budget=int(size),
            capacity=int(min(size, offered.capacity)),
            refusals={name: why for name, why in refusals.items() if why},
            is_card=device.kind != CPU,
            round_trip_seconds=peer.round_trip_seconds,
        )
        engines = [name for name, why in refusals.items() if not why]
        return BorrowedDevice(device, budget, offered.held, engines)


def _read_offer(status: int, body: bytes) -> Offer:
    if status in (401, 403):
        remedy = "Set `options.api_key` to one of its keys that has `lend_devices = true`."
        raise ConfigError(f"It refused the key (HTTP {status}).", remedy)
    if status >= 500 or status == 429:
        raise NoDevice(f"It answered HTTP {status}.", "See its log.")
    try:
        offer = msgspec.json.decode(body[:_MAX_OFFER_BYTES], type=Offer)
    except msgspec.DecodeError:
        offer = None
    has_plain_ids = offer and all(_DEVICE_ID.fullmatch(one.device.id) for one in offer.devices)
    if not (offer and has_plain_ids and offer.version == protocol.VERSION):
        cause = f"It did not list its devices as this release does (HTTP {status})."
        raise ConfigError(cause, "Check `source`, and run the same release of infermux on both.")
    if not offer.builds:
        raise ConfigError("It has no engine that can lend.", "Install llamacpp there.")
    return offer


def _mismatch(engine: str, build: str | None, offer: Offer, offered: OfferedDevice) -> str:
    if build is None:
        return f"this needs the build that `infermux engines install {engine}` gives."
    if build not in offer.builds:
        theirs = " and ".join(map(quote, offer.builds))
        return f"its gateway has {theirs}, and ours is {build}. Install one version on both."
    return "" if build in offered.builds else f"its {build} cannot use this device."

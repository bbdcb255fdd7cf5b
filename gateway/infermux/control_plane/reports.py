"""The gateway's state, as the admin routes and the commands show it."""

import asyncio
import re
import sys
import time
from importlib import metadata
from typing import Literal

from msgspec import Struct, structs

from infermux.catalog.entry import CatalogEntry
from infermux.control_plane.gateway import Gateway
from infermux.core.availability import unavailable
from infermux.core.builds import BuildReport, installation
from infermux.core.devices import Device
from infermux.core.engine import Engine
from infermux.core.errors import InfermuxError
from infermux.core.offload import Split
from infermux.core.record import Phase, Record
from infermux.core.request import Defaults, Modality
from infermux.fleet.advice import for_idle_cards
from infermux.fleet.inventory import Inventory
from infermux.observability.activity import RunningRequest
from infermux.scheduling.decision import windows
from infermux.scheduling.sizing import estimated_base
from infermux.scheduling.state import LOAN, Instance, Ticket
from infermux.weights.sources.progress import Progress


class DeviceReport(Struct):
    device: Device
    budget: int
    reserved: int
    # What a new load could take without evicting anything.
    free: int
    engines: list[str]
    refusals: dict[str, str]


class PeerReport(Struct):
    """A gateway that this one borrows devices from."""

    name: str
    # Why its devices cannot be borrowed now, if they cannot.
    problem: str | None
    round_trip_seconds: float | None


class Devices(Struct):
    devices: list[DeviceReport]
    probe_errors: dict[str, str]
    # The command that would put an idle card to work.
    advice: str | None = None
    # Why hardware that is there is not listed, by probe.
    probe_notes: dict[str, list[str]] = {}
    peers: list[PeerReport] = []
    # The engine that `advice` names.
    engine_to_install: str | None = None


class EngineReport(Struct):
    name: str
    formats: list[str]
    # The devices that the engine can use, and why it cannot use others of its kinds.
    devices: list[str]
    refusals: dict[str, str]
    unavailable: str | None
    # The build that `infermux engines install` put in place.
    installed: str | None = None
    # The build that the engine would run.
    build: BuildReport | None = None


class Engines(Struct):
    engines: list[EngineReport]
    broken_plugins: dict[str, str]


class VariantReport(Struct, kw_only=True):
    name: str
    source: str
    state: Literal["loaded", "loading", "available", "absent", "failed", "unplaceable"]
    problem: str | None = None
    # The engine that would fix the problem.
    engine_to_install: str | None = None
    download: Progress | None = None
    # What a variant in the state "loading" is doing.
    phase: Phase | Literal["cancelling"] | None = None
    engine: str | None = None
    modalities: list[Modality] = []
    features: list[str] = []
    operations: list[str] = []
    context: int | None = None
    # The variant's estimated or measured bytes with that context.
    memory: int | None = None
    measured: bool = False
    defaults: Defaults = Defaults()
    adapter: str | None = None


class PresetReport(Struct):
    name: str
    aliases: list[str]
    system: str | None
    defaults: Defaults | None
    adapter: str | None


class ModelReport(Struct):
    name: str
    aliases: list[str]
    variants: list[VariantReport]
    system: str | None = None
    presets: list[PresetReport] = []


class Models(Struct):
    models: list[ModelReport]
    config_error: str | None
    config_file: str | None = None


class InstanceReport(Struct, kw_only=True):
    model: str
    variant: str
    engine: str
    devices: list[str]
    state: str
    context: int | None
    # Bytes reserved, by device.
    memory: dict[str, int]
    split: Split | None = None
    requests: int
    slots: int
    pinned: bool
    idle_seconds: float | None


class Instances(Struct):
    instances: list[InstanceReport]
    waiting: int
    # Changes when the gateway restarts, and when it reloads its config.
    edition: str = ""
    config_error: str | None = None
    # The variants that are being downloaded or converted.
    fetching: list[str] = []


def devices(gateway: Gateway) -> Devices:
    inventory, pools = gateway.fleet.inventory, gateway.fleet.scheduler.ledger.pools
    reports = []
    for name, known in inventory.known.items():
        if pool := pools.get(name):
            free, able = max(pool.capacity - pool.reserved, 0), inventory.engines_for(name)
            reports.append(
                DeviceReport(known.device, known.budget, pool.reserved, free, able, known.refusals)
            )
    for name, one in gateway.fleet.peers.devices.items():
        budget, reserved = one.budget, pools[name].reserved if name in pools else 0
        free, refusals = max(budget.capacity - one.held - reserved, 0), dict(budget.refusals)
        reports.append(
            DeviceReport(one.device, budget.budget, reserved, free, one.engines, refusals)
        )
    peers = [
        PeerReport(name, str(peer.problem), None)
        if peer.problem
        else PeerReport(name, None, round(peer.round_trip_seconds, 4))
        for name, peer in gateway.fleet.peers.by_name.items()
    ]
    advice, notes = for_idle_cards(inventory), gateway.plugins.probe_notes()
    text, engine = (str(advice), advice.engine) if advice else (None, None)
    return Devices(reports, inventory.errors, text, notes, peers, engine)


async def engines(gateway: Gateway) -> Engines:
    reports = [await _engine(gateway.fleet.inventory, e) for e in gateway.plugins.engines.values()]
    return Engines(reports, gateway.plugins.broken)


async def _engine(inventory: Inventory, engine: Engine) -> EngineReport:
    name, own = engine.name, installation(engine.name)
    usable = [device for device in inventory.known if name in inventory.engines_for(device)]
    report = EngineReport(name, list(engine.formats), usable, {}, unavailable(engine))
    report.installed = own.build.label if own else None
    if not report.unavailable:
        known = inventory.known.items()
        report.refusals = {id_: k.refusals[name] for id_, k in known if name in k.refusals}
        report.build = await _build_of(engine)
    return report


async def _build_of(engine: Engine) -> BuildReport | None:
    own = installation(engine.name)
    try:
        found = await engine.describe_build()
        if own and not found:
            found = BuildReport(version=", ".join(own.build.pip or own.build.conda))
        if not found:
            packages = (re.split(r"[^\w.-]", wanted)[0] for wanted in engine.libraries.values())
            versions = ", ".join(f"{name}=={metadata.version(name)}" for name in packages)
            return BuildReport(version=versions, source=sys.prefix) if versions else None
    except (InfermuxError, metadata.PackageNotFoundError) as error:
        return BuildReport(notes=(f"It could not be asked for its version: {error}",))
    if not own or found.source:
        return found
    notes = own.report.notes if own.report else ()
    return structs.replace(found, source=own.build.origin, notes=(*notes, *found.notes))


async def model(gateway: Gateway, name: str) -> ModelReport:
    entries, config = gateway.catalog.models[name], gateway.config.models[name]
    routes = gateway.catalog.names.routes.values() if gateway.config.presets else ()
    presets = [
        PresetReport(route.name, list(route.aliases), route.system, route.defaults, route.adapter)
        for route in routes
        if route.model == name != route.name
    ]
    await gateway.fleet.resolve_local(entries)
    variants = [variant(gateway, entry) for entry in entries]
    return ModelReport(name, list(config.aliases), variants, config.system, presets)


async def models(gateway: Gateway) -> Models:
    found = await asyncio.gather(*(model(gateway, name) for name in gateway.catalog.models))
    path = gateway.config.path
    return Models(found, gateway.reloads.error, str(path) if path else None)


def variant(gateway: Gateway, entry: CatalogEntry) -> VariantReport:
    scheduled = gateway.fleet.scheduled(entry)
    report = VariantReport(name=entry.name, source=entry.config.source, state="absent")
    report.engine, report.download = entry.config.engine, entry.download
    report.defaults, report.adapter = entry.config.defaults, entry.config.adapter
    report.context = int(entry.config.context or 0) or None
    problem: InfermuxError | None = entry.problem
    if scheduled and entry.variant:
        capabilities, memory = entry.variant.capabilities, scheduled.spec.memory
        report.state, report.engine = "available", scheduled.spec.engine
        report.modalities = [m for m in ("text", "image", "audio") if m in capabilities.modalities]
        report.features = sorted(capabilities.features)
        report.operations = sorted(capabilities.operations)
        sizes = windows(scheduled, gateway.fleet.scheduler.ledger)
        report.context = max(sizes, default=scheduled.spec.context)
        if scheduled.spec.devices:
            pool = max(report.context or 0, scheduled.spec.least_context)
            base = max(scheduled.learned.values(), default=estimated_base(scheduled))
            report.memory = base + memory.host + memory.per_token * pool
            report.measured = bool(scheduled.learned)
        waits = (entry.backoff, *scheduled.backoff.values())
        problem = next((w.error for w in waits if w and time.monotonic() < w.until), problem)
    states = {instance.state for instance in scheduled.instances} if scheduled else set()
    if "ready" in states:
        report.state = "loaded"
    elif "loading" in states or entry.fetching:
        report.state = "loading"
        report.phase = "cancelling" if entry.is_cancelling else entry.resolver.progress.current()
    elif problem:
        report.state = "failed"
    elif problem := _placement_error(gateway, entry):
        report.state = "unplaceable"
    report.problem = str(problem) if problem else None
    report.engine_to_install = problem.engine_to_install if problem else None
    return report


def _placement_error(gateway: Gateway, entry: CatalogEntry) -> InfermuxError | None:
    if (scheduled := gateway.fleet.scheduled(entry)) is None:
        return gateway.fleet.no_device(entry)
    decision = gateway.fleet.scheduler.explain(Ticket(((scheduled, 0),)), time.monotonic())
    return decision.refused.get(scheduled)


def instance(gateway: Gateway, item: Instance) -> InstanceReport:
    """For a loan to another gateway, `model` says whose it is, and `variant` is empty."""
    entry = None if item.kind == LOAN else gateway.fleet.entry_of(item.variant)
    return InstanceReport(
        model=entry.model if entry else item.variant.name,
        variant=entry.name if entry else "",
        engine=item.variant.spec.engine,
        devices=list(item.devices),
        state="draining" if item.leaving and item.state == "ready" else item.state,
        context=item.context,
        memory=item.claims,
        split=item.split,
        requests=item.leases,
        slots=item.variant.spec.slots,
        pinned=item.pinned,
        idle_seconds=None if item.busy else round(time.monotonic() - item.last_used, 1),
    )


def instances(gateway: Gateway) -> Instances:
    scheduler = gateway.fleet.scheduler
    loaded = [instance(gateway, i) for i in scheduler.instances]
    entries, reloads = gateway.catalog.entries(), gateway.reloads
    fetching = [f"{one.model}/{one.name}" for one in entries if one.fetching or one.successor]
    return Instances(loaded, len(scheduler.waiting), reloads.edition, reloads.error, fetching)


def running(gateway: Gateway) -> list[RunningRequest]:
    now, found = time.monotonic(), []
    for record in gateway.activity.running():
        route = record.caller.name, record.model, record.variant, record.priority
        progress = _phase(gateway, record), round(now - record.arrived, 3), record.pieces
        found.append(RunningRequest(record.id, record.api, *route, *progress))
    return found


def _phase(gateway: Gateway, record: Record) -> Phase:
    """Refine the record's phase by the state of the variants that it is waiting for."""
    awaited = record.awaited_variants
    if record.phase == "download":
        for entry in gateway.catalog.entries():
            if entry.id in awaited:
                return entry.resolver.progress.current()
    states = {i.state for i in gateway.fleet.scheduler.instances if i.variant.id in awaited}
    is_loading = "loading" in states and "ready" not in states
    return "load" if record.phase == "queue" and is_loading else record.phase

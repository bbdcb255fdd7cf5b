"""The routes by which a client finds Ollama, and learns of its models."""

import asyncio
import hashlib
import json
import math
import time
from datetime import UTC, datetime
from typing import Any

from litestar import Controller, HttpMethod, get, post, route
from msgspec import Struct, structs, to_builtins

from infermux.api.routes.dependencies import CallerDep, GatewayDep, Payload
from infermux.api.routes.listing import ModelCard, model_card
from infermux.api.routes.ollama.facts import Details, Facts, facts_of
from infermux.catalog.entry import CatalogEntry
from infermux.catalog.names import Route
from infermux.config.importing.ollama import PARAMETERS
from infermux.control_plane.gateway import Gateway
from infermux.core.devices import CPU, Device
from infermux.core.record import Caller
from infermux.request_path.infill import infill_tokens
from infermux.scheduling.state import Instance

# The Ollama release whose API this is. Clients enable features by this number.
VERSION = "0.24.0"
# Ollama's CLI calls anything over twenty years away "Forever".
_FOREVER_SECONDS = 200 * 365 * 86_400
_GET_OR_HEAD = [HttpMethod.GET, HttpMethod.HEAD]
# Clients inspect a Go template to learn what a model takes, but the model's own is Jinja.
_TEMPLATE = "{{ .Prompt }}"
_INFILL_TEMPLATE = "{{ .Prompt }}{{ if .Suffix }}{{ .Suffix }}{{ end }}"


class Named(Struct, kw_only=True):
    model: str | None = None
    # The older spelling of `model`.
    name: str | None = None

    @property
    def asked(self) -> str:
        return self.model or self.name or ""


class Listed(Struct):
    name: str
    model: str
    size: int
    digest: str
    details: Details


class Tag(Listed):
    modified_at: datetime


class Running(Listed):
    expires_at: datetime
    size_vram: int
    context_length: int


class Tags(Struct):
    models: list[Tag]


class Processes(Struct):
    models: list[Running]


class Shown(Struct, omit_defaults=True):
    modelfile: str
    template: str
    parameters: str
    details: Details
    model_info: dict[str, Any]
    capabilities: list[str]
    modified_at: datetime
    system: str | None = None


class OllamaListingsController(Controller):
    @route("/", http_method=_GET_OR_HEAD)
    async def root(self) -> str:
        """Say what Ollama's clients look for."""
        return "Ollama is running"

    @route("/api/version", http_method=_GET_OR_HEAD)
    async def version(self) -> dict[str, str]:
        """Give the release of Ollama whose API this is."""
        return {"version": VERSION}

    @route("/api/tags", http_method=_GET_OR_HEAD)
    async def list_tags(self, gateway: GatewayDep, caller: CallerDep) -> Tags:
        """List the models and presets."""
        routes = gateway.catalog.routes(caller)
        return Tags(await asyncio.gather(*(_tag(gateway, one) for one in routes)))

    @get("/api/ps")
    async def ps(self, gateway: GatewayDep, caller: CallerDep) -> Processes:
        """List the models that are loaded."""
        fleet, usable = gateway.fleet, gateway.catalog.routes(caller)
        # A key that may use only a preset sees that name.
        routes = {one.model: one for one in reversed(usable)}
        ready = (i for i in fleet.model_instances() if i.state == "ready" and not i.leaving)
        loaded = {fleet.entry_of(instance.variant).model: instance for instance in ready}
        shown = (_running(gateway, routes[m], i) for m, i in loaded.items() if m in routes)
        return Processes(await asyncio.gather(*shown))

    @post("/api/show", status_code=200)
    async def show(self, gateway: GatewayDep, caller: CallerDep, payload: Payload[Named]) -> Shown:
        """Describe a model: its window, its defaults and what it can do."""
        return await _shown(gateway, gateway.catalog.route(payload.asked, caller), caller)


def _listed(named: Route, entry: CatalogEntry, facts: Facts) -> Listed:
    name = named.name if ":" in named.name.rpartition("/")[2] else f"{named.name}:latest"
    source = entry.config.source or named.model
    made_of = source, facts.size, named.system, named.defaults, named.adapter
    digest = hashlib.sha256(repr(made_of).encode()).hexdigest()
    return Listed(name, name, facts.size, digest, facts.details)


def _first_resolved(entries: list[CatalogEntry]) -> CatalogEntry:
    return next((entry for entry in entries if entry.variant), entries[0])


def _modified(gateway: Gateway, facts: Facts) -> datetime:
    return datetime.fromtimestamp(facts.modified or gateway.started, UTC)


async def _tag(gateway: Gateway, named: Route) -> Tag:
    await gateway.fleet.resolve_local(entries := gateway.catalog.models[named.model])
    facts = await facts_of(entry := _first_resolved(entries))
    listed = structs.asdict(_listed(named, entry, facts))
    return Tag(**listed, modified_at=_modified(gateway, facts))


async def _running(gateway: Gateway, named: Route, instance: Instance) -> Running:
    entry, claims = gateway.fleet.entry_of(instance.variant), instance.claims
    on_cards = sum(size for device, size in claims.items() if Device(id=device).kind != CPU)
    # A client takes any difference between the two sizes for layers on the CPU.
    whole = on_cards and not (instance.split and instance.split.partial)
    idle = 0 if instance.busy else time.monotonic() - instance.last_used
    left = math.inf if instance.pinned else instance.idle_timeout - idle
    listed = _listed(named, entry, await facts_of(entry))
    listed.size = on_cards if whole else sum(claims.values())
    window = int(instance.variant.spec.window(instance.context)) if instance.context else 0
    expires_at = datetime.fromtimestamp(time.time() + min(left, _FOREVER_SECONDS), UTC)
    return Running(
        **structs.asdict(listed), expires_at=expires_at, size_vram=on_cards, context_length=window
    )


async def _shown(gateway: Gateway, named: Route, caller: Caller) -> Shown:
    entries = gateway.catalog.models[named.model]
    card = await model_card(gateway, named)
    facts = await facts_of(entry := _first_resolved(entries))
    capabilities = _capabilities(card, facts, inserts=bool(await infill_tokens(entry)))
    family = facts.details.family
    info = {"general.basename": named.name} | facts.info | {"general.architecture": family}
    defaults = to_builtins(entry.config.defaults) | to_builtins(named.defaults or {})
    parameters = [
        (theirs, defaults[ours]) for theirs, ours in PARAMETERS.items() if ours in defaults
    ]
    if window := card.context_length:
        # Clients size their conversations by either value, so both give the window that is served.
        info[f"{family}.context_length"] = window
        parameters.append(("num_ctx", window))
    lines = [
        f"{name:30} {json.dumps(item, ensure_ascii=False)}"
        for name, value in parameters
        for item in (value if isinstance(value, tuple | list) else [value])
    ]
    system = [f'SYSTEM """{named.system}"""'] if named.system else []
    base = named.model if caller.may_use(named.model) else named.name
    modelfile = [f"FROM {base}", *system, *(f"PARAMETER {line}" for line in lines), ""]
    return Shown(
        modelfile="\n".join(modelfile),
        template=_INFILL_TEMPLATE if "insert" in capabilities else _TEMPLATE,
        parameters="\n".join(lines),
        details=facts.details,
        model_info=info,
        capabilities=capabilities,
        modified_at=_modified(gateway, facts),
        system=named.system or None,
    )


def _capabilities(card: ModelCard, facts: Facts, *, inserts: bool) -> list[str]:
    """List Ollama's capabilities. A model that is not downloaded is assumed to chat with tools."""
    if card.operations and "generate" not in card.operations:
        return ["embedding"] * ("embed" in card.operations)
    able = {
        "completion": True,
        "tools": "tools" in card.features or not card.operations,
        "insert": inserts,
        "vision": "image" in card.modalities,
        "thinking": facts.thinks,
    }
    return [name for name in able if able[name]]

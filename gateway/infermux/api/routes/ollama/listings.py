"""The routes by which a client finds Ollama, and learns of its models."""

import asyncio
import hashlib
import json
import time
from datetime import UTC, datetime
from typing import Any

import msgspec
from litestar import HttpMethod, Request, Response, get, post, route
from litestar.datastructures import State
from litestar.handlers import HTTPRouteHandler
from msgspec import Struct, structs

from infermux.api.http.body import read_json
from infermux.api.http.keys import caller_of
from infermux.api.routes.listing import ModelCard, model_card
from infermux.api.routes.ollama.facts import Details, Facts, facts_of
from infermux.catalog.entry import CatalogEntry
from infermux.catalog.names import Route
from infermux.config.importing.ollama import PARAMETERS
from infermux.control_plane.gateway import Gateway
from infermux.core.devices import CPU
from infermux.core.dialect import parse_body
from infermux.core.record import Caller
from infermux.request_path.infill import infill_tokens
from infermux.scheduling.state import Instance

# The release whose API this is. Clients turn features on by it.
VERSION = "0.24.0"
# Ollama's CLI calls anything over twenty years away "Forever".
_FOREVER = 200 * 365 * 86_400
_READS = [HttpMethod.GET, HttpMethod.HEAD]
# Clients look in a Go template for what the model takes. The model's own is Jinja.
_TEMPLATE = "{{ .Prompt }}"
_INFILL_TEMPLATE = "{{ .Prompt }}{{ if .Suffix }}{{ .Suffix }}{{ end }}"
Incoming = Request[None, None, State]


class Named(Struct, kw_only=True):
    model: str | None = None
    # Its older spelling.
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


def ollama_routes(gateway: Gateway) -> list[HTTPRouteHandler]:
    @route("/", http_method=_READS)
    async def root() -> Response[str]:
        """Say what Ollama's clients look for."""
        return Response("Ollama is running", media_type="text/plain")

    @route("/api/version", http_method=_READS, reply=dict[str, str])
    async def version() -> dict[str, str]:
        """Give the release of Ollama whose API this is."""
        return {"version": VERSION}

    @route("/api/tags", http_method=_READS, reply=Tags)
    async def tags(request: Incoming) -> Tags:
        """List the models and presets."""
        routes = gateway.catalog.routes(caller_of(request.scope))
        return Tags(await asyncio.gather(*(_tag(gateway, one) for one in routes)))

    @get("/api/ps", reply=Processes)
    async def ps(request: Incoming) -> Processes:
        """List the models that are loaded."""
        fleet, usable = gateway.fleet, gateway.catalog.routes(caller_of(request.scope))
        # A key that may use only a preset sees that name.
        routes = {one.model: one for one in reversed(usable)}
        ready = (i for i in fleet.scheduler.instances if i.state == "ready" and not i.leaving)
        loaded = {fleet.entry_of(instance.variant).model: instance for instance in ready}
        shown = (_running(gateway, routes[m], i) for m, i in loaded.items() if m in routes)
        return Processes(await asyncio.gather(*shown))

    @post("/api/show", status_code=200, body=Named, reply=Shown)
    async def show(request: Incoming) -> Shown:
        """Describe a model: its window, its defaults and what it can do."""
        raw = await read_json(request.scope, request.receive, gateway.config.limits)
        asked, caller = parse_body(raw, Named).asked, caller_of(request.scope)
        return await _shown(gateway, gateway.catalog.route(asked, caller), caller)

    return [root, version, tags, ps, show]


def _listed(one: Route, entry: CatalogEntry, facts: Facts) -> Listed:
    name = one.name if ":" in one.name.rpartition("/")[2] else f"{one.name}:latest"
    made_of = entry.config.source or one.model, facts.size, one.system, one.defaults, one.adapter
    digest = hashlib.sha256(repr(made_of).encode()).hexdigest()
    return Listed(name, name, facts.size, digest, facts.details)


def _best(entries: list[CatalogEntry]) -> CatalogEntry:
    return next((entry for entry in entries if entry.variant), entries[0])


def _modified(gateway: Gateway, facts: Facts) -> datetime:
    return datetime.fromtimestamp(facts.modified or gateway.started, UTC)


async def _tag(gateway: Gateway, one: Route) -> Tag:
    await gateway.fleet.resolve_local(entries := gateway.catalog.models[one.model])
    facts = await facts_of(entry := _best(entries))
    listed = structs.asdict(_listed(one, entry, facts))
    return Tag(**listed, modified_at=_modified(gateway, facts))


async def _running(gateway: Gateway, one: Route, instance: Instance) -> Running:
    entry, claims = gateway.fleet.entry_of(instance.variant), instance.claims
    on_cards = sum(size for device, size in claims.items() if device != CPU)
    # A client takes any difference between the two sizes for layers on the CPU.
    whole = on_cards and not (instance.split and instance.split.partial)
    idle = 0 if instance.busy else time.monotonic() - instance.last_used
    left = _FOREVER if instance.pinned else min(instance.idle_timeout - idle, _FOREVER)
    listed = _listed(one, entry, await facts_of(entry))
    listed.size = on_cards if whole else sum(claims.values())
    return Running(
        **structs.asdict(listed),
        expires_at=datetime.fromtimestamp(time.time() + left, UTC),
        size_vram=on_cards,
        context_length=int(instance.variant.spec.window(instance.context))
        if instance.context
        else 0,
    )


async def _shown(gateway: Gateway, one: Route, caller: Caller) -> Shown:
    entries = gateway.catalog.models[one.model]
    card = await model_card(gateway, one)
    facts = await facts_of(entry := _best(entries))
    capabilities = _capabilities(card, facts, inserts=bool(await infill_tokens(entry)))
    family = facts.details.family
    info = {"general.basename": one.name} | facts.info | {"general.architecture": family}
    defaults = msgspec.to_builtins(entry.config.defaults) | msgspec.to_builtins(one.defaults or {})
    parameters = [
        (theirs, defaults[ours]) for theirs, ours in PARAMETERS.items() if ours in defaults
    ]
    if window := card.context_length:
        # Clients size their conversations by either, so both are the window that is served.
        info[f"{family}.context_length"] = window
        parameters.append(("num_ctx", window))
    lines = [
        f"{name:30} {json.dumps(item, ensure_ascii=False)}"
        for name, value in parameters
        for item in (value if isinstance(value, tuple | list) else [value])
    ]
    system = [f'SYSTEM """{one.system}"""'] if one.system else []
    base = one.model if caller.may_use(one.model) else one.name
    modelfile = [f"FROM {base}", *system, *(f"PARAMETER {line}" for line in lines), ""]
    return Shown(
        modelfile="\n".join(modelfile),
        template=_INFILL_TEMPLATE if "insert" in capabilities else _TEMPLATE,
        parameters="\n".join(lines),
        details=facts.details,
        model_info=info,
        capabilities=capabilities,
        modified_at=_modified(gateway, facts),
        system=one.system or None,
    )


def _capabilities(card: ModelCard, facts: Facts, *, inserts: bool) -> list[str]:
    """Until its weights are here, a model is taken to be one that chats and calls tools."""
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

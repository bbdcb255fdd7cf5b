"""The routes behind the commands that inspect and control a gateway."""

from typing import Annotated, TypeVar

from litestar import Request, Router, get, post
from litestar.datastructures import State
from msgspec import Meta, Struct

from infermux.api.http.body import read_json
from infermux.api.routes.listing import model_card
from infermux.control_plane import cancelling, changes, reports
from infermux.control_plane.agents import client_scripts
from infermux.control_plane.explain import Explanation, Question, explain
from infermux.control_plane.gateway import Gateway
from infermux.core.dialect import parse_body
from infermux.core.errors import InvalidRequest
from infermux.observability.activity import ActivityReport, RequestReport, RunningRequest
from infermux.observability.journal import Logs
from infermux.observability.misses import Miss

T = TypeVar("T")
Incoming = Request[None, None, State]


class Target(Struct, forbid_unknown_fields=True):
    model: str
    variant: str | None = None


class Cancellation(Struct, forbid_unknown_fields=True):
    """Either a request, by its id, or a model."""

    request: str | None = None
    model: str | None = None
    variant: str | None = None


class Addition(Struct, forbid_unknown_fields=True):
    source: str
    name: str | None = None


class Removal(Struct, forbid_unknown_fields=True):
    model: str


class ClientQuestion(Struct, forbid_unknown_fields=True):
    model: str
    # The gateway's, as the client would reach it.
    url: Annotated[str, Meta(pattern=r"^https?://[!-~]+\Z")]


def admin_routes(gateway: Gateway) -> Router:
    async def body(request: Incoming, kind: type[T]) -> T:
        return parse_body(
            await read_json(request.scope, request.receive, gateway.config.limits), kind
        )

    @get("/devices", reply=reports.Devices)
    async def devices() -> reports.Devices:
        """List the devices, their budgets, and the engines that can use each."""
        return reports.devices(gateway)

    @get("/engines", reply=reports.Engines)
    async def engines() -> reports.Engines:
        """List the engines, and why any is unavailable."""
        return await reports.engines(gateway)

    @get("/models", reply=reports.Models)
    async def models() -> reports.Models:
        """List every variant, with its state."""
        return await reports.models(gateway)

    @get("/ps", reply=reports.Instances)
    async def ps() -> reports.Instances:
        """List what is loaded."""
        return reports.instances(gateway)

    @get("/cache-misses", reply=list[Miss])
    async def cache_misses() -> list[Miss]:
        """List the latest turns that prefilled their conversation again, each with the cause."""
        return list(gateway.misses.recent)

    @get("/requests", reply=list[RequestReport])
    async def requests() -> list[RequestReport]:
        """List the latest requests, with their routes and timings."""
        return list(gateway.activity.requests)

    @get("/running", reply=list[RunningRequest])
    async def running() -> list[RunningRequest]:
        """List the requests that are running or waiting, each with its phase."""
        return gateway.activity.running()

    @get("/activity", reply=ActivityReport)
    async def activity() -> ActivityReport:
        """Give the throughput and the latency of the last ten minutes."""
        return gateway.activity.report()

    @get("/logs", reply=Logs)
    async def logs() -> Logs:
        """Give the latest loads and failures, and the output of each engine's process."""
        return gateway.fleet.journal.report()

    @post("/load", status_code=200, body=Target, reply=reports.InstanceReport)
    async def load(request: Incoming) -> reports.InstanceReport:
        """Load a model, and answer once it is ready."""
        target = await body(request, Target)
        instance = await gateway.upkeep.load(gateway.catalog.select(target.model, target.variant))
        assert instance
        return reports.instance(gateway, instance)

    @post("/unload", status_code=200, body=Target, reply=reports.Instances)
    async def unload(request: Incoming) -> reports.Instances:
        """Unload a model once its requests have finished, and list what remains."""
        target = await body(request, Target)
        entries = gateway.catalog.select(target.model, target.variant)
        await gateway.fleet.scheduler_loop.unload(
            filter(None, map(gateway.fleet.scheduled, entries))
        )
        return reports.instances(gateway)

    @post("/explain", status_code=200, body=Question, reply=Explanation)
    async def dry_run(request: Incoming) -> Explanation:
        """Say where a request would go, without doing anything."""
        return await explain(gateway, await body(request, Question))

    @post("/reload", status_code=200, reply=reports.Models)
    async def reload() -> reports.Models:
        """Read the config file again."""
        await gateway.upkeep.reload()
        return await reports.models(gateway)

    @post("/cancel", status_code=200, body=Cancellation, reply=dict[str, str])
    async def cancel(request: Incoming) -> dict[str, str]:
        """Cancel a request, or a model's download and load with the requests that wait for it."""
        asked = await body(request, Cancellation)
        if asked.request and not asked.model:
            cancelling.cancel_request(gateway, asked.request)
        elif asked.model and not asked.request:
            await cancelling.cancel_load(
                gateway, gateway.catalog.select(asked.model, asked.variant)
            )
        else:
            raise InvalidRequest("It is not clear what to cancel.", "Send `request` or `model`.")
        return {"status": "cancelled"}

    @post("/preview", status_code=200, body=Addition, reply=Explanation)
    async def preview(request: Incoming) -> Explanation:
        """Say what adding a hub id would fetch, and whether it would fit."""
        entries = changes.candidate(gateway, (await body(request, Addition)).source.strip())
        return await explain(gateway, Question(), entries)

    @post("/add", status_code=200, body=Addition, reply=reports.Models)
    async def add(request: Incoming) -> reports.Models:
        """Add a hub id to the config file, and begin to fetch it."""
        asked = await body(request, Addition)
        await changes.add(gateway, asked.source.strip(), asked.name and asked.name.strip())
        return await reports.models(gateway)

    @post("/remove", status_code=200, body=Removal, reply=reports.Models)
    async def remove(request: Incoming) -> reports.Models:
        """Take a model out of the config file. Its weights stay on disk."""
        await changes.remove(gateway, (await body(request, Removal)).model)
        return await reports.models(gateway)

    @post("/clients", status_code=200, body=ClientQuestion, reply=dict[str, str])
    async def clients(request: Incoming) -> dict[str, str]:
        """Give the shell commands that point each agent and client at a model."""
        asked = await body(request, ClientQuestion)
        card = await model_card(gateway, gateway.catalog.names.find(asked.model))
        sees = "image" in card.modalities
        return client_scripts(asked.url.rstrip("/"), card.id, card.context_length, sees=sees)

    listings = [devices, engines, models, ps, cache_misses, requests, running, activity, logs]
    actions = [load, unload, dry_run, reload, cancel, preview, add, remove, clients]
    return Router("/admin", route_handlers=[*listings, *actions])

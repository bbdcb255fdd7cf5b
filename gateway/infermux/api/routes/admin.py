"""The routes behind the commands that inspect and control a gateway."""

from typing import Annotated

from litestar import Controller, get, post
from litestar.params import FromQuery
from msgspec import Meta, Struct

from infermux.api.routes.dependencies import GatewayDep, Payload
from infermux.api.routes.listing import model_card
from infermux.control_plane import cancelling, changes, reports, updating
from infermux.control_plane.client_scripts import client_scripts
from infermux.control_plane.explain import Explanation, Question, explain
from infermux.control_plane.updating import Updates
from infermux.control_plane.usage_report import UsageReport, usage_report
from infermux.core.errors import InvalidRequest
from infermux.fleet.remote_status import RemoteStatus
from infermux.observability.activity import ActivityReport, RequestReport, RunningRequest
from infermux.observability.journal import Logs
from infermux.observability.misses import Miss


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
    # True to have a gateway that has no config file serve the model until it stops.
    may_be_unsaved: bool = False


class UpdateQuestion(Struct, forbid_unknown_fields=True):
    model: str | None = None


class NewCommit(Struct, forbid_unknown_fields=True):
    source: str
    commit: Annotated[str, Meta(pattern=r"^[0-9a-f]{40}\Z")]


class Removal(Struct, forbid_unknown_fields=True):
    model: str


class ClientQuestion(Struct, forbid_unknown_fields=True):
    model: str
    # The gateway's URL, as the client would reach it.
    url: Annotated[str, Meta(pattern=r"^https?://[!-~]+\Z")]
    # The window to tell agents of, if the gateway does not know the model's.
    context: Annotated[int, Meta(ge=1024, le=2**30)] | None = None


class AdminController(Controller):
    path = "/admin"

    @get("/devices")
    async def devices(self, gateway: GatewayDep) -> reports.Devices:
        """List the devices, their budgets, and the engines that can use each."""
        return reports.devices(gateway)

    @get("/remotes")
    async def remotes(self, gateway: GatewayDep) -> list[RemoteStatus]:
        """Ask each remote server whether it is up and, if it is a gateway, for its devices."""
        return await gateway.remote_statuses.ask(gateway.config, gateway.catalog.entries())

    @get("/engines")
    async def engines(self, gateway: GatewayDep) -> reports.Engines:
        """List the engines, and why any is unavailable."""
        return await reports.engines(gateway)

    @get("/models")
    async def models(self, gateway: GatewayDep) -> reports.Models:
        """List every variant, with its state."""
        return await reports.models(gateway)

    @get("/ps")
    async def ps(self, gateway: GatewayDep) -> reports.Instances:
        """List what is loaded."""
        return reports.instances(gateway)

    @get("/cache-misses")
    async def cache_misses(self, gateway: GatewayDep) -> list[Miss]:
        """List the latest turns that prefilled their conversation again, each with the cause."""
        return list(gateway.misses.recent)

    @get("/requests")
    async def requests(self, gateway: GatewayDep) -> list[RequestReport]:
        """List the latest requests, with their routes and timings."""
        return list(gateway.activity.requests)

    @get("/running")
    async def running(self, gateway: GatewayDep) -> list[RunningRequest]:
        """List the requests that are running or waiting, each with its phase."""
        return reports.running(gateway)

    @get("/activity")
    async def activity(self, gateway: GatewayDep) -> ActivityReport:
        """Give the throughput and the latency of the last ten minutes."""
        return gateway.activity.report()

    @get("/usage")
    async def usage(
        self, gateway: GatewayDep, since: FromQuery[str] = "", by: FromQuery[str] = ""
    ) -> UsageReport:
        """Add up the usage `since` a day, `by` key, model, variant or day."""
        return await usage_report(gateway, since, by)

    @get("/logs")
    async def logs(self, gateway: GatewayDep) -> Logs:
        """Give the latest loads and failures, and the output of each engine's process."""
        return gateway.fleet.journal.report()

    @post("/load", status_code=200)
    async def load(self, gateway: GatewayDep, payload: Payload[Target]) -> reports.InstanceReport:
        """Load a model, and answer once it is ready."""
        entries = gateway.catalog.select(payload.model, payload.variant)
        instance = await gateway.upkeep.load(entries)
        assert instance
        return reports.instance(gateway, instance)

    @post("/unload", status_code=200)
    async def unload(self, gateway: GatewayDep, payload: Payload[Target]) -> reports.Instances:
        """Unload a model once its requests have finished, and list what remains."""
        await gateway.upkeep.unload(gateway.catalog.select(payload.model, payload.variant))
        return reports.instances(gateway)

    @post("/explain", status_code=200)
    async def dry_run(self, gateway: GatewayDep, payload: Payload[Question]) -> Explanation:
        """Say where a request would go, without doing anything."""
        entries = changes.configured_or_candidate(gateway, payload.model)
        return await explain(gateway, payload, entries)

    @post("/reload", status_code=200)
    async def reload(self, gateway: GatewayDep) -> reports.Models:
        """Read the config file again."""
        await gateway.upkeep.reload()
        return await reports.models(gateway)

    @post("/cancel", status_code=200)
    async def cancel(self, gateway: GatewayDep, payload: Payload[Cancellation]) -> dict[str, str]:
        """Cancel a request, or a model's download and load with the requests that wait for it."""
        if payload.request and not payload.model:
            cancelling.cancel_request(gateway, payload.request)
        elif payload.model and not payload.request:
            entries = gateway.catalog.select(payload.model, payload.variant)
            await cancelling.cancel_load(gateway, entries)
        else:
            raise InvalidRequest("It is not clear what to cancel.", "Send `request` or `model`.")
        return {"status": "cancelled"}

    @post("/preview", status_code=200)
    async def preview(self, gateway: GatewayDep, payload: Payload[Addition]) -> Explanation:
        """Say what adding a hub id would fetch, and whether it would fit."""
        entries = changes.candidate(gateway, payload.source.strip())
        return await explain(gateway, Question(), entries)

    @post("/add", status_code=200)
    async def add(self, gateway: GatewayDep, payload: Payload[Addition]) -> reports.Models:
        """Add a hub id to the config file, and begin to fetch it."""
        source, name = payload.source.strip(), payload.name and payload.name.strip()
        await changes.add(gateway, source, name, may_be_unsaved=payload.may_be_unsaved)
        return await reports.models(gateway)

    @post("/updates", status_code=200)
    async def updates(self, gateway: GatewayDep, payload: Payload[UpdateQuestion]) -> Updates:
        """Say which of a model's files, or of all models', have changed on the hub."""
        return await updating.check(gateway, payload.model)

    @post("/update", status_code=200)
    async def update(self, gateway: GatewayDep, payload: Payload[NewCommit]) -> dict[str, str]:
        """Fetch a source at a commit, and switch to that once it has loaded."""
        await updating.apply(gateway, payload.source, payload.commit)
        return {"status": "updated"}

    @post("/remove", status_code=200)
    async def remove(self, gateway: GatewayDep, payload: Payload[Removal]) -> reports.Models:
        """Take a model out of the config file. Its weights stay on disk."""
        await changes.remove(gateway, payload.model)
        return await reports.models(gateway)

    @post("/clients", status_code=200)
    async def clients(
        self, gateway: GatewayDep, payload: Payload[ClientQuestion]
    ) -> dict[str, str]:
        """Give the shell commands that point each agent and client at a model."""
        card = await model_card(gateway, gateway.catalog.names.find(payload.model))
        url, sees = payload.url.rstrip("/"), "image" in card.modalities
        context = card.context_length or payload.context
        return client_scripts(url, card.id, card.operations, context, sees=sees)

"""The routes behind the commands that inspect and control a gateway."""

from typing import TypeVar

from litestar import Request, Router, get, post
from litestar.datastructures import State
from msgspec import Struct

from infermux.api.http.body import read_json
from infermux.core.dialect import parse_body
from infermux.observability.activity import ActivityReport, RequestReport
from infermux.observability.journal import Logs
from infermux.observability.misses import Miss
from infermux.service import reports
from infermux.service.explain import Explanation, Question, explain
from infermux.service.gateway import Gateway

T = TypeVar("T")
Incoming = Request[None, None, State]


class Target(Struct, forbid_unknown_fields=True):
    model: str
    variant: str | None = None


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
        return reports.engines(gateway)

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
        await gateway.fleet.runner.unload(filter(None, map(gateway.fleet.scheduled, entries)))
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

    listings = [devices, engines, models, ps, cache_misses, requests, activity, logs]
    return Router("/admin", route_handlers=[*listings, load, unload, dry_run, reload])

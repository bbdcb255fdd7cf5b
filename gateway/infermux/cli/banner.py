"""What `infermux serve` prints once it is ready."""

from dataclasses import dataclass, field

from infermux.catalog.entry import CatalogEntry
from infermux.control_plane import reports
from infermux.control_plane.client_scripts import EXAMPLES, curl_command
from infermux.control_plane.gateway import Gateway
from infermux.system.processes import SHELL_VARIABLE, shell_word


@dataclass
class ModelStatus:
    # The operations of each model that works.
    working: dict[str, set[str]] = field(default_factory=dict)
    # Models that are downloaded or contacted only when a request first names them.
    untried: list[str] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    # An engine that would fix one of the problems.
    engine_to_install: str | None = None


async def check_models(gateway: Gateway) -> ModelStatus:
    """Find which models work, without downloading, loading, or waiting for another server."""
    found, models = ModelStatus(), dict(gateway.catalog.models)
    await gateway.fleet.resolve_local(filter(_is_local, gateway.catalog.entries()))
    for name in models:
        variants = [reports.variant(gateway, entry) for entry in models[name]]
        usable = [variant for variant in variants if not variant.problem]
        if failure := gateway.upkeep.preload_errors.get(name):
            found.problems[name] = str(failure)
        elif not usable:
            found.problems[name] = str(variants[0].problem)
        elif operations := {name for variant in usable for name in variant.operations}:
            found.working[name] = operations
        else:
            found.untried.append(name)
    errors = (entry.problem for name in found.problems for entry in models[name] if entry.problem)
    found.engine_to_install = next(filter(None, (e.engine_to_install for e in errors)), None)
    return found


def _is_local(entry: CatalogEntry) -> bool:
    return any(engine.hosting != "remote" for engine in entry.resolver.engines.values())


def render(gateway: Gateway, url: str, found: ModelStatus) -> str:
    lines = ["", "infermux is ready.", f"  base_url: {url}/v1"]
    routes = gateway.catalog.names.routes
    for label, models in (("models:  ", found.working), ("untried: ", found.untried)):
        if names := [name for name, route in routes.items() if route.model in models]:
            lines.append(f"  {label} {', '.join(names)}")
    lines.append(f"  dashboard: {url}/ui")
    able = found.working | {name: {"generate"} for name in found.untried}
    config = gateway.config
    preloaded_first = sorted(able, key=lambda name: not config.models[name].preload)
    tries = ((name, kind) for name in preloaded_first for kind in EXAMPLES if kind in able[name])
    if example := next(tries, None):
        settings = config.server
        needs_key = bool(settings.api_keys or settings.admin_keys) and not settings.allow_anonymous
        key = SHELL_VARIABLE.format("INFERMUX_API_KEY")
        lines += [
            "",
            curl_command(url, *example, key=key if needs_key else None, quoted=shell_word),
        ]
    return "\n".join([*lines, ""])

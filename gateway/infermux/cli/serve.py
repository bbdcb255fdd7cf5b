"""`infermux serve`."""

import asyncio
import os
import sys
from typing import TYPE_CHECKING

import rich_click as click

from infermux.cli.engines import offer_install
from infermux.system import loop
from infermux.system.processes import replace_with

if TYPE_CHECKING:
    from infermux.cli.banner import ModelStatus
    from infermux.config.load import Flags
    from infermux.config.schema import Config
    from infermux.http_server import Server


@click.command()
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@click.option("--config", "config_file", metavar="FILE", help="The config file to serve.")
@click.option("--host", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), help="The port. 0 picks a free one.")
@click.option("--api-key", "api_keys", multiple=True, help="A key that clients must send.")
@click.option("--allow-anonymous", is_flag=True, default=None, help="Serve clients with no key.")
@click.option("--allowed-media-domains", metavar="A,B", help="Where media may be fetched from.")
def serve(
    sources: tuple[str, ...],
    config_file: str | None,
    allowed_media_domains: str | None,
    api_keys: tuple[str, ...],
    **given: object,
) -> None:
    """Serve the models of a config, or each SOURCE: a short name, a hub id, a path or a URL."""
    import structlog

    from infermux.http_server import Server
    from infermux.observability.logs import configure_logging
    from infermux.registry import Plugins
    from infermux.system.allocator import tune_for_serving
    from infermux.system.lossy_output import ignore_failed_writes

    ignore_failed_writes()
    warnings = configure_logging()
    log = structlog.get_logger()
    given["api_keys"] = list(api_keys) or None
    flags: Flags = {"server": {key: value for key, value in given.items() if value is not None}}
    if allowed_media_domains is not None:
        flags["media"] = {"allowed_domains": allowed_media_domains.replace(",", " ").split()}
    config = _config(sources, config_file, flags)
    plugins = Plugins()
    for name, reason in plugins.broken.items():
        log.warning("a plugin did not load", plugin=name, reason=reason)
    server = Server(config, plugins)
    warnings.listener = server.gateway.fleet.journal.note_warning
    tune_for_serving()
    failure = loop.run(_run(server, needs_a_model=bool(sources)))
    if failure and offer_install(failure.engine_to_install):
        # Restart, since this process has already chosen its engines and cannot stop its threads.
        replace_with([sys.executable, "-P", "-m", "infermux", *sys.argv[1:]], os.environ)
    sys.stdout.flush()
    sys.stderr.flush()
    # The hub client's threads cannot be stopped, and Python would wait for a download to finish.
    os._exit(2 if failure else 0)


def _config(sources: tuple[str, ...], config_file: str | None, flags: "Flags") -> "Config":
    from infermux.config.command_line import sources_config
    from infermux.config.load import find_config, load_config, parse_config

    if not sources:
        return load_config(find_config(config_file), flags)
    if config_file:
        raise click.UsageError("Give either --config or sources. A config can list any source.")
    return parse_config({"models": sources_config(sources)}, "the command line", flags=flags)


async def _run(server: "Server", *, needs_a_model: bool) -> "ModelStatus | None":
    """Serve until told to stop. If `needs_a_model` and none works, stop and return why."""
    from infermux.cli import banner
    from infermux.fleet.advice import for_idle_cards
    from infermux.system.allocator import collect_regularly

    def stop() -> None:
        if server.should_exit:
            os._exit(130)
        click.echo("Finishing the requests in progress. Interrupt again to quit now.", err=True)
        server.should_exit = True

    async def announce() -> "ModelStatus | None":
        gateway = server.gateway
        await gateway.upkeep.settled.wait()
        found = await banner.check_models(gateway)
        for name, problem in found.problems.items():
            click.echo(f"error: {name}: {problem}", err=True)
        if needs_a_model and not (found.working or found.untried):
            server.should_exit = True
            return found
        click.echo(banner.render(gateway, server.url, found))
        sys.stdout.flush()
        if advice := for_idle_cards(gateway.fleet.inventory):
            click.echo(f"note: {advice}", err=True)
        return None

    loop.on_interrupt(stop)
    loop.on_terminate(stop)
    loop.on_hang_up(server.gateway.upkeep.reload_soon)
    announcing = asyncio.create_task(announce())
    collecting = asyncio.create_task(
        collect_regularly(
            busy=lambda: bool(server.gateway.activity.live),
            loaded=lambda: bool(server.gateway.fleet.scheduler.instances),
        )
    )
    await server.run_until_stopped()
    collecting.cancel()
    return announcing.result() if announcing.done() else None

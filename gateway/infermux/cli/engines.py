"""`infermux engines`, and its `install` and `remove`."""

import asyncio
from typing import TYPE_CHECKING, Any

import rich_click as click

from infermux.cli import display
from infermux.cli.client import Client, client_command
from infermux.core.errors import ConfigError, did_you_mean, quote

if TYPE_CHECKING:
    from infermux.core.builds import Installable
    from infermux.registry import Plugins
    from infermux.service.gateway import Gateway


async def _engines(gateway: "Gateway") -> object:
    from infermux.service import reports

    return reports.engines(gateway)


@client_command(display.engines, group=True)
def engines(client: Client) -> Any:
    """List the engines and why any cannot run, or install or remove one."""
    return client.call("engines", otherwise=_engines)


@click.command()
@click.argument("name")
@click.option("--channel", metavar="URL", help="A mirror of conda-forge, or a folder with a copy.")
def install(name: str, channel: str | None) -> None:
    """Put a prebuilt engine that suits this machine in infermux's own folder."""
    install_engine(name, channel)


@click.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove an engine that `install` put there."""
    from infermux.installing import folders
    from infermux.registry import Plugins

    name, _ = _installable(name, Plugins())
    if not folders.remove(name):
        raise ConfigError(f"infermux has not installed {name}.", "`infermux engines` lists them.")
    display.say(f"Removed {name}.")


def install_engine(name: str, channel: str | None = None) -> None:
    from infermux.core.builds import unsupported
    from infermux.fleet.inventory import Inventory
    from infermux.installing import folders
    from infermux.observability.logs import configure_logging
    from infermux.registry import Plugins

    configure_logging(quiet=True)
    name, engine = _installable(name, plugins := Plugins())
    if reason := unsupported(plugins.engines[name]):
        raise ConfigError(reason)
    inventory = Inventory(plugins)
    asyncio.run(inventory.refresh({}))
    builds = engine.builds(inventory.devices())
    if (instead := builds[0].engine) != name:
        display.say(f"No prebuilt library matches {name}, so {instead} takes its place.")
    installed = folders.install(builds, display.say, channel)
    inventory = Inventory(plugins)
    asyncio.run(inventory.refresh({}))
    usable = [device for device in inventory.known if instead in inventory.engines_for(device)]
    display.say(f"{instead} is in {installed.folder}. It can use {', '.join(usable) or 'nothing'}.")
    for device, known in inventory.known.items():
        if reason := known.refusals.get(instead):
            display.say(f"Not {device}: {reason}")


def _installable(name: str, plugins: "Plugins") -> tuple[str, "Installable"]:
    from infermux.core.builds import Installable

    known = {n: engine for n, engine in plugins.engines.items() if isinstance(engine, Installable)}
    if (name := name.lower()) in known:
        return name, known[name]
    if name in plugins.engines:
        reason = plugins.engines[name].unavailable() or "it needs no installing."
        raise ConfigError(f"infermux does not install {name}: {reason}")
    raise ConfigError(f"No engine is named {quote(name)}.", did_you_mean(name, known))


assert isinstance(engines, click.Group)
engines.add_command(install)
engines.add_command(remove)

"""`infermux engines`, and its `install`, `update` and `remove`."""

import asyncio
import contextlib
import sys
from typing import TYPE_CHECKING, Any

import rich_click as click

from infermux.cli import display
from infermux.cli.client import Client, client_command
from infermux.core.errors import ConfigError, InfermuxError, did_you_mean, quote

if TYPE_CHECKING:
    from infermux.control_plane.gateway import Gateway
    from infermux.core.builds import BuildReport, BuildRequest
    from infermux.core.engine import Engine
    from infermux.fleet.inventory import Inventory
    from infermux.registry import Plugins


async def _engines(gateway: "Gateway") -> object:
    from infermux.control_plane import reports

    return await reports.engines(gateway)


@client_command(display.engines, group=True)
def engines(client: Client) -> Any:
    """List the engines and why any cannot run, or install, update or remove one."""
    return client.call("engines", otherwise=_engines)


@click.command()
@click.argument("name")
@click.option(
    "--from",
    "source",
    metavar="SOURCE",
    help="For llama.cpp: release, source, conda, your build's folder, an archive, or a URL.",
)
@click.option("--version", metavar="TAG", help="For llama.cpp: a release's tag, or latest.")
@click.option("--sha256", metavar="HEX", help="The checksum that the archive must have.")
@click.option("--channel", metavar="URL", help="A mirror of conda-forge, or a folder with a copy.")
def install(
    name: str, source: str | None, version: str | None, sha256: str | None, channel: str | None
) -> None:
    """Put an engine that suits this machine in infermux's own folder, and test it."""
    from infermux.core.builds import BuildRequest

    checksum = sha256 and sha256.strip().lower().removeprefix("sha256:")
    install_engine(name, BuildRequest(source=source, version=version, sha256=checksum), channel)


@click.command()
@click.argument("name", required=False)
def update(name: str | None) -> None:
    """Install the latest build of the engine NAME, or of every engine that `install` put there."""
    from infermux.core.builds import BuildRequest, installation
    from infermux.registry import Plugins

    plugins = Plugins()
    names = [_installable(name, plugins)[0]] if name else plugins.engines
    owners = dict.fromkeys(_sharing_engines(name, plugins)[0] for name in names)
    if not (present := {owner: found for owner in owners if (found := installation(owner))}):
        cause = f"infermux has not installed {name or 'any engine'}."
        raise ConfigError(cause, f"Run `infermux engines install {name or 'NAME'}`.")
    failed = False
    for owner, found in present.items():
        maker = plugins.engines[owner].build_maker
        try:
            for wanted in maker.updates(found) if maker else [BuildRequest()]:
                install_engine(owner, wanted, may_downgrade=False)
        except InfermuxError as error:
            failed = True
            click.echo(display.plain(f"error: {owner}: {error.message}"), err=True)
    raise SystemExit(failed)


@click.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove an engine that `install` put there."""
    from infermux.installing import folders
    from infermux.registry import Plugins

    name, _ = _installable(name, plugins := Plugins())
    owner, *others = _sharing_engines(name, plugins)
    if not folders.remove(owner, others):
        raise ConfigError(f"infermux has not installed {name}.", "`infermux engines` lists them.")
    display.say(f"Removed {' and '.join((owner, *others))}.")


def install_engine(
    name: str,
    wanted: "BuildRequest | None" = None,
    channel: str | None = None,
    *,
    may_downgrade: bool = True,
) -> None:
    from infermux.core.availability import unsupported
    from infermux.core.builds import BuildRequest
    from infermux.installing.installer import Installer
    from infermux.observability.logs import configure_logging
    from infermux.registry import Plugins

    configure_logging(quiet=True)
    name, engine = _installable(name, plugins := Plugins())
    if reason := unsupported(plugins.engines[name]):
        raise ConfigError(reason)
    devices, wanted = _inventory(plugins).devices(), wanted or BuildRequest()
    maker, is_plain = engine.build_maker, wanted == BuildRequest()
    if maker:
        only_conda = BuildRequest(source="conda") if channel and is_plain else None
        builds = maker.builds_for(devices, only_conda or wanted)
    elif is_plain:
        builds = engine.builds(devices)
    else:
        cause = f"{name} has one pinned build, so it takes no --from, --version or --sha256."
        raise ConfigError(cause, "For another, name its environment in a variant's `python`.")
    unmanaged = asyncio.run(_unmanaged_builds(_sharing_engines(name, plugins), plugins))
    may_downgrade = may_downgrade and not is_plain
    Installer(display.say, maker, devices, channel, may_downgrade, unmanaged).install(builds)
    _say_what_is_installed(_sharing_engines(name, plugins), _inventory(plugins))


async def _unmanaged_builds(names: tuple[str, ...], plugins: "Plugins") -> list["BuildReport"]:
    """Describe the builds that these engines run now, if infermux did not install them."""
    from infermux.core.builds import installation

    found = []
    for engine in (plugins.engines[name] for name in names if not installation(name)):
        if not engine.unavailable():
            with contextlib.suppress(InfermuxError):
                found.append(await engine.describe_build())
    # A build that does not list its backends cannot be compared with a new one.
    return [report for report in found if report and report.backends]


def _inventory(plugins: "Plugins") -> "Inventory":
    from infermux.fleet.inventory import Inventory

    asyncio.run((inventory := Inventory(plugins)).refresh({}))
    return inventory


def _say_what_is_installed(names: tuple[str, ...], inventory: "Inventory") -> None:
    from infermux.core.builds import installation

    notes: list[str] = []
    for name in names:
        if not (found := installation(name)):
            continue
        usable = ", ".join(d for d in inventory.known if name in inventory.engines_for(d))
        where = found.build.own_folder or found.folder
        display.say(
            f"{name} runs {found.build.label}, in {where}. It can use {usable or 'nothing'}."
        )
        refusals = {device: known.refusals.get(name) for device, known in inventory.known.items()}
        notes += [f"{name}: not on {device}: {why}" for device, why in refusals.items() if why]
        if report := found.report:
            notes += [f"{found.build.label}: {note}" for note in (*report.notes, *report.slowness)]
    for note in dict.fromkeys(notes):
        display.say(note)


def offer_install(name: str | None, problem: str = "", *, is_agreed: bool = False) -> bool:
    """On a terminal, show `problem` and offer to install an engine. Return True if it was done."""
    if not (name and (is_agreed or (sys.stdin.isatty() and sys.stderr.isatty()))):
        return False
    if problem:
        click.echo(display.plain(problem), err=True)
    try:
        question = f"Run `infermux engines install {name}` now?"
        if not (is_agreed or click.confirm(question, default=True, err=True)):
            return False
        install_engine(name)
    except click.Abort:
        return False
    except InfermuxError as error:
        click.echo(display.plain(f"error: {error.message}"), err=True)
        return False
    return True


def _sharing_engines(name: str, plugins: "Plugins") -> tuple[str, ...]:
    """Return the engines that share this one's installation, with its owner first."""
    maker = plugins.engines[name].build_maker
    return maker.shared_by if maker else (name,)


def _installable(name: str, plugins: "Plugins") -> tuple[str, "Engine"]:
    known = {n: engine for n, engine in plugins.engines.items() if engine.is_installable}
    if (name := name.lower()) in known:
        return name, known[name]
    if name in plugins.engines:
        reason = plugins.engines[name].unavailable() or "it needs no installing."
        raise ConfigError(f"infermux does not install {name}: {reason}")
    raise ConfigError(f"No engine is named {quote(name)}.", did_you_mean(name, known))


assert isinstance(engines, click.Group)
engines.add_command(install)
engines.add_command(update)
engines.add_command(remove)

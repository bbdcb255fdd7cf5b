"""`infermux run`, which goes from a model's name to a chat."""

import contextlib
import fnmatch
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import rich_click as click

from infermux.cli.chat import chat_options, talk, with_piped_input
from infermux.cli.client import Client, client_options
from infermux.cli.display import plain
from infermux.cli.engines import offer_install
from infermux.cli.models import add_to_config
from infermux.cli.own_gateway import own_gateway
from infermux.cli.progress import model_card, with_progress
from infermux.core.errors import ConfigError, InfermuxError, ModelNotFound

# A gateway notices a new engine at its next probe of the devices.
_NOTICE_SECONDS = 60


@click.command()
@click.argument("model")
@click.argument("words", nargs=-1, metavar="[PROMPT]")
@click.option("--yes", "-y", is_flag=True, help="Install the engine that it needs without asking.")
@chat_options
@client_options
def run(client: Client, model: str, words: tuple[str, ...], yes: bool, **settings: Any) -> None:
    """Chat with MODEL, fetching and serving it if need be. With a PROMPT, answer it and exit.

    MODEL is a name in the config, a short name such as smollm3, a hub id or link, or a path.
    """
    prompt = with_piped_input(" ".join(words)) if words or not sys.stdin.isatty() else None
    if prompt == "":
        raise ConfigError("There is no prompt, and no terminal to chat in.", "Give a PROMPT.")
    serving = _on_running_gateway if client.finds_gateway() else _on_own_gateway
    with serving(client, model, yes) as (client, name):
        if "generate" not in (operations := model_card(client, name)["operations"]):
            cause = f"{name} does not chat. It can {' and '.join(operations)}."
            raise ConfigError(
                cause, "Try it in the dashboard's playground, under `infermux serve`."
            )
        talk(client, name, prompt, **settings)


def configured_or_added(client: Client, model: str) -> tuple[str, dict[str, str]]:
    """Return a model's name and, if the config lacks the model, its source by that name."""
    from infermux.catalog.names import Names
    from infermux.config.load import ANY_HOST, find_config, load_config, unused_name

    names = Names(config := load_config(find_config(client.config_file), ANY_HOST))
    with contextlib.suppress(ModelNotFound):
        return names.find(model, wildcards=False).name, {}
    try:
        name, source = _name_and_source(model, names.routes)
    except ConfigError:
        if config.remotes:
            # A remote may list it, which only the gateway can find out.
            return model, {}
        raise
    with contextlib.suppress(ModelNotFound):
        return names.find(source, wildcards=False).name, {}
    name = unused_name(name, names.routes)
    return name, {name: source}


def _name_and_source(model: str, configured: Iterable[str]) -> tuple[str, str]:
    """Return a new model's default name, and its source as a config should have it."""
    from infermux.config.command_line import named_source
    from infermux.weights.sources.source import normalize_source, parse_source

    name, source = named_source(model, configured)
    if not isinstance(path := parse_source(source, Path.cwd()), Path):
        return name, normalize_source(source, Path.cwd())
    if not path.exists():
        raise ConfigError(f"{path} does not exist.", "Check the path.")
    return name, str(path)


@contextlib.contextmanager
def _on_own_gateway(client: Client, model: str, yes: bool) -> Iterator[tuple[Client, str]]:
    name, added = configured_or_added(client, model)
    with own_gateway(client.config_file, added) as own:
        if added:
            _offer_an_engine_for_idle_cards(own, yes)
        _load(own, name, yes)
        # Only a model that has loaded is saved, so that a mistake leaves nothing in the config.
        for source in added.values():
            try:
                path = add_to_config(client.config_file, name, {"source": source})
                click.echo(plain(f"Added {name} to {path}."), err=True)
            except ConfigError as error:
                click.echo(plain(f"note: {name} was not added to the config. {error}"), err=True)
        yield own, name


@contextlib.contextmanager
def _on_running_gateway(client: Client, model: str, yes: bool) -> Iterator[tuple[Client, str]]:
    client = client.with_admin_key()
    name = _served_name(client, model) or _add(client, model, yes)
    _load(client, name, yes)
    yield client, name


def _served_name(client: Client, model: str) -> str | None:
    """Return the gateway's name for a model. An alias such as gpt-* stands for no real one."""
    from infermux.config.presets import spellings

    with contextlib.suppress(ConfigError):
        card = model_card(client, model)
        asked, own = (
            set(spellings(model)),
            {name.casefold() for name in (card["id"], *card["aliases"])},
        )
        patterns = (alias.replace("[", "[[]") for alias in own if "*" in alias or "?" in alias)
        if asked & own or not any(fnmatch.filter(asked, pattern) for pattern in patterns):
            return str(card["id"])
    return None


def _add(client: Client, model: str, yes: bool) -> str:
    """Add a model to a running gateway, unless it has that source already. Return its name."""
    from infermux.config.load import unused_name
    from infermux.weights.sources.source import HubSource, parse_source

    taken = [card["id"] for card in client.call("/v1/models")["data"]]
    name, source = _name_and_source(model, taken)
    if found := _served_name(client, source):
        return found
    name, config_file = unused_name(name, taken), client.call("models")["config_file"]
    if isinstance(parse_source(source, Path.cwd()), HubSource):
        _offer_an_engine_for_idle_cards(client, yes)
        answer = client.call("preview", {"source": source})
        if answer["action"] == "refuse":
            error = ConfigError(" ".join(answer["others"].values()))
            _install_or_raise(client, error.fixed_by_installing(answer["engine_to_install"]), yes)
        client.call("add", {"source": source, "name": name, "may_be_unsaved": True})
    elif config_file and client.is_local:
        add_to_config(config_file, name, {"source": source})
        client.call("reload", {})
    else:
        cause = f"The gateway at {client.url} can be given only a model from the hub."
        raise ConfigError(cause, "Add this one to its config, or stop that gateway.")
    where = f"to {config_file}" if config_file else "until the gateway stops, as it has no config"
    click.echo(plain(f"Added {name} {where}."), err=True)
    return name


def _load(client: Client, name: str, yes: bool) -> None:
    def load() -> None:
        # In Ollama's API an empty request only loads. Unlike /admin/load, it needs no admin key.
        with_progress(client, name, lambda: client.call("/api/generate", {"model": name}))

    if client.is_own and sys.stderr.isatty():
        click.echo(plain(f"Loading {name}."), err=True)
    try:
        load()
    except InfermuxError as error:
        _install_or_raise(client, error.fixed_by_installing(_needed_engine(client, name)), yes)
        _wait_until(lambda: not _needed_engine(client, name))
        load()


def _needed_engine(client: Client, name: str) -> str | None:
    with contextlib.suppress(InfermuxError):
        for model in client.call("models")["models"]:
            if name in (model["name"], *(preset["name"] for preset in model["presets"])):
                return next(filter(None, (v["engine_to_install"] for v in model["variants"])), None)
    return None


def _offer_an_engine_for_idle_cards(client: Client, yes: bool) -> None:
    devices = client.call("devices")
    if devices["advice"] and not _install(
        client, devices["engine_to_install"], devices["advice"], yes
    ):
        click.echo(plain(f"note: {devices['advice']}"), err=True)


def _install_or_raise(client: Client, error: InfermuxError, yes: bool) -> None:
    if not _install(client, error.engine_to_install, error.message, yes):
        if error.engine_to_install and client.is_local and not (yes or sys.stdin.isatty()):
            raise type(error)(error.message, "With --yes, this command does that.")
        raise error


def _install(client: Client, engine: str | None, problem: str, yes: bool) -> bool:
    """Offer to install an engine, and wait for the gateway to see it. Return True if agreed."""
    # Standard output is for the model's answer alone.
    with contextlib.redirect_stdout(sys.stderr):
        if not (client.is_local and offer_install(engine, problem, is_agreed=yes)):
            return False

    def is_usable() -> bool:
        listed = client.call("engines")["engines"]
        has_devices = any(one["name"] == engine and one["devices"] for one in listed)
        return has_devices and not client.call("devices")["engine_to_install"]

    _wait_until(is_usable)
    return True


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _NOTICE_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.5)

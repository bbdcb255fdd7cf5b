"""The commands that inspect and control a gateway."""

from typing import TYPE_CHECKING, Any

import rich_click as click

from infermux.cli import display
from infermux.cli.client import Client, client_command
from infermux.cli.options import variant_option
from infermux.core.errors import ConfigError, did_you_mean, quote

if TYPE_CHECKING:
    from infermux.control_plane.gateway import Gateway


async def local_devices(gateway: "Gateway") -> object:
    from infermux.control_plane import reports

    return reports.devices(gateway)


async def _models(gateway: "Gateway") -> object:
    from infermux.control_plane import reports

    return await reports.models(gateway)


@client_command(display.devices)
def devices(client: Client) -> Any:
    """List the devices, their budgets, and the engines that can use each."""
    return client.call("devices", otherwise=local_devices)


@client_command(display.models)
def models(client: Client) -> Any:
    """List every model's variants, with their state."""
    return client.call("models", otherwise=_models)


def find_model(client: Client, name: str) -> Any:
    """Return the report of the model with this name, and of the preset if it names one."""
    from infermux.config.presets import spellings

    known = {
        word.casefold(): {"name": word, "model": model, "preset": None if own is model else own}
        for model in client.call("models", otherwise=_models)["models"]
        for own in (model, *model["presets"])
        for word in (*own["aliases"], own["name"])
    }
    for word in spellings(name):
        if word in known:
            return known[word]
    raise ConfigError(f"There is no model named {quote(name)}.", did_you_mean(name, known))


@client_command(display.model)
@click.argument("model")
def show(client: Client, model: str) -> Any:
    """Describe a model or a preset: its weights, window, defaults and what it can do."""
    return find_model(client, model)


@client_command(display.instances)
def ps(client: Client) -> Any:
    """List what is loaded, and where."""
    return client.call("ps")


@client_command(display.loaded)
@click.argument("model")
@variant_option
def load(client: Client, model: str, variant: str | None) -> Any:
    """Load a model, fetching it if need be."""
    return client.call("load", {"model": model, "variant": variant})


@client_command(display.instances)
@click.argument("model")
@variant_option
def unload(client: Client, model: str, variant: str | None) -> Any:
    """Unload a model once its requests have finished."""
    return client.call("unload", {"model": model, "variant": variant})


@client_command(display.explanation)
@click.argument("model")
@click.option("--image", is_flag=True, help="The request has an image.")
@click.option("--audio", is_flag=True, help="The request has audio.")
@click.option("--tokens", type=click.IntRange(0), default=0, help="The prompt's length.")
def explain(client: Client, **question: Any) -> Any:
    """Say where a request would go, what it would evict, and why other variants lose."""

    async def locally(gateway: "Gateway") -> object:
        from infermux.control_plane.changes import configured_or_candidate
        from infermux.control_plane.explain import Question, explain

        entries = configured_or_candidate(gateway, question["model"])
        return await explain(gateway, Question(**question), entries)

    return client.call("explain", question, otherwise=locally)


async def _check_config(gateway: "Gateway") -> object:
    from infermux.config.upgrading import changed_defaults

    warnings = list(changed_defaults(gateway.catalog.written))
    for remote, names in gateway.catalog.remotes.shadowed.items():
        if names:
            warnings.append(
                f"remotes.{remote} lists {', '.join(names)}, which this config's own names take."
                " To fall back to it, add it to a model as a variant. To keep both, set `prefix`."
            )
    return await _models(gateway), warnings


@click.command()
@click.option("--config", "config_file", metavar="FILE", help="The config file to check.")
def check(config_file: str | None) -> None:
    """Check a config. What only this machine lacks is a warning. Nothing is fetched or loaded."""
    client = Client(None, None, config_file)
    report, warnings = client.locally(_check_config)
    for warning in warnings:
        display.say(f"warning: {warning}")
    for model in report["models"]:
        for variant in model["variants"]:
            if variant["problem"]:
                display.say(f"warning: {model['name']}/{variant['name']}: {variant['problem']}")
    count = len(report["models"])
    if not (count or client.config.remotes):
        display.say("warning: it has no models. Add one with `infermux add SOURCE`.")
    display.say(f"{client.config.origin} is valid, with {count} model{'s' * (count != 1)}.")


def _renamed(command: click.Command, name: str, summary: str) -> click.Command:
    return click.RichCommand(
        name=name, params=command.params, callback=command.callback, help=summary
    )


# Ollama's words.
list_models = _renamed(models, "list", "List the models. This is another name for `models`.")
stop = _renamed(unload, "stop", "Unload a model. This is another name for `unload`.")

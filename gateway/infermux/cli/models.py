"""`infermux add`, `rm` and `disk`, which work on this machine's config and files."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec
import rich_click as click

from infermux.cli import display
from infermux.cli.client import Client
from infermux.cli.display import say
from infermux.cli.options import config_option, json_option
from infermux.core.errors import ConfigError, InfermuxError
from infermux.core.paths import user_config
from infermux.core.units import format_size

if TYPE_CHECKING:
    from infermux.config.editing import ConfigEdit
    from infermux.control_plane.storage import Stored

T = TypeVar("T")
_yes_option = click.option("--yes", "-y", is_flag=True, help="Delete without asking.")


@click.command()
@click.argument("source")
@click.option("--name", help="Default: from the source.")
@click.option("--engine", help="Default: the best that reads it.")
@click.option("--context", help="Its window, such as 32k. Default: the largest that fits.")
@click.option("--system", help="For requests that have no system message.")
@click.option("--adapter", type=click.Path(exists=True, resolve_path=True), help="A LoRA.")
@click.option("--alias", "aliases", multiple=True, help="Another name for it.")
@config_option
def add(source: str, name: str | None, config_file: str | None, **keys: object) -> None:
    """Add SOURCE to the config: a short name, a hub id or link, a path or a URL.

    The name of a model that the config has adds a preset of it.
    """
    from infermux.config.command_line import recommended_source
    from infermux.config.load import literal
    from infermux.config.recommended import nearest_names
    from infermux.weights.sources.source import normalize_source, parse_source, short_name

    table = {key: value for key, value in keys.items() if value}

    def change(edit: "ConfigEdit") -> str:
        if base := edit.find(source):
            if not name:
                raise ConfigError(f"The config already has {base}.", "Give a preset its --name.")
            edit.add(name, literal({"from": base} | table))
            return name
        if recommended := recommended_source(source):
            default_name, short = recommended
            edit.add(chosen := name or default_name, literal({"source": short} | table))
            return chosen
        if isinstance(parsed := parse_source(source, Path.cwd()), Path) and not parsed.exists():
            cause = f"{source} is not a model of the config's, a hub id or a file."
            raise ConfigError(cause, f'A hub id is like "org/name:Q4_K_M". {nearest_names(source)}')
        given = str(parsed) if isinstance(parsed, Path) else source
        written = normalize_source(given, _config_path(config_file).absolute().parent)
        edit.add(chosen := name or short_name(parsed), literal({"source": written} | table))
        return chosen

    added = _edit(config_file, change)
    say(f"Added {added} to {_config_path(config_file)}. {_reload(config_file)}")


@click.command()
@click.argument("model")
@click.option("--keep-weights", is_flag=True, help="Leave its files, and don't ask.")
@_yes_option
@config_option
def rm(model: str, keep_weights: bool, yes: bool, config_file: str | None) -> None:
    """Take MODEL out of the config, and offer to delete what infermux fetched or made for it."""
    used = set() if keep_weights else paths_in_use(config_file)
    name = _edit(config_file, lambda edit: edit.remove(model))
    say(f"Removed {name} from {_config_path(config_file)}. {_reload(config_file)}")
    if used:
        delete_newly_unused(config_file, used, is_agreed=yes)


@click.command()
@click.option("--prune", is_flag=True, help="Delete what infermux fetched or made, if unused.")
@_yes_option
@json_option
@config_option
def disk(prune: bool, yes: bool, as_json: bool, config_file: str | None) -> None:
    """List the weights, caches and engines on disk, and the models that use each."""
    found = _stored(config_file)
    unused = [one for one in found if one.prunable]
    if prune and unused:
        _offer_to_delete(unused, yes, config_file)
    elif prune:
        say("Nothing that infermux fetched or made is unused.")
    elif as_json:
        display.print_json({"files": found})
    else:
        rows = (
            (format_size(s.size), s.kind, ", ".join(s.used_by) or "nothing" * s.prunable, s.path)
            for s in found
        )
        display.table(("size", "kind", "used by", "path"), rows)
        spare = f" `infermux disk --prune` would free {_total_size(unused)}." if unused else ""
        say(f"{_total_size(found)} in all.{spare}")


def add_to_config(config_file: str | None, name: str, table: dict[str, str]) -> Path:
    from infermux.config.load import literal

    _edit(config_file, lambda edit: edit.add(name, literal(table)))
    return _config_path(config_file)


def paths_in_use(config_file: str | None) -> set[str]:
    return {one.path for one in _stored(config_file) if one.used_by}


def delete_newly_unused(
    config_file: str | None, used_before: set[str], *, is_agreed: bool, may_skip: bool = False
) -> None:
    """If it `may_skip`, a gateway that serves another config stops this without an error."""
    freed = [one for one in _stored(config_file) if one.prunable and one.path in used_before]
    if not (freed or may_skip):
        say("No weights were deleted. They are in use, or are not infermux's: see `infermux disk`.")
    elif may_skip and _other_config(config_file):
        say("The old weights stay on disk, until `infermux disk --prune` deletes them.")
    else:
        _offer_to_delete(freed, is_agreed, config_file)


def _config_path(config_file: str | None) -> Path:
    from infermux.config.load import find_config

    return find_config(config_file) or user_config()


def _other_config(config_file: str | None) -> str | None:
    """Return a warning if the gateway at this config's address serves a different config."""
    with contextlib.suppress(InfermuxError):
        theirs = Client(None, None, config_file).call("models").get("config_file")
        if not theirs or Path(theirs).resolve() != _config_path(config_file).resolve():
            return f"The running gateway serves {theirs or 'no config file'}, and not this one."
    return None


def _edit(config_file: str | None, change: Callable[["ConfigEdit"], T]) -> T:
    from infermux.catalog.catalog import Catalog
    from infermux.config.load import ANY_HOST
    from infermux.config.saving import edit_config
    from infermux.registry import Plugins

    path = _config_path(config_file)
    return edit_config(path, ANY_HOST, lambda new: Catalog(new, Plugins()), change)


def _reload(config_file: str | None) -> str:
    """Reload a running gateway, so that the next command sees the change. Return the outcome."""
    if other := _other_config(config_file):
        return other
    try:
        Client(None, None, config_file).call("reload", {})
    except InfermuxError as error:
        return f"A gateway that serves this config takes the change by itself. ({error.cause})"
    return "The gateway has taken the change."


def _stored(config_file: str | None) -> list["Stored"]:
    from infermux.control_plane.storage import Stored, stored

    return msgspec.convert(Client(None, None, config_file).locally(stored), list[Stored])


def _total_size(files: list["Stored"]) -> str:
    return format_size(sum(one.size for one in files))


def _offer_to_delete(files: list["Stored"], yes: bool, config_file: str | None) -> None:
    if not files:
        return
    if other := _other_config(config_file):
        raise ConfigError(f"No weights were deleted. {other}", "Stop it, or give --config.")
    for one in files:
        say(f"{format_size(one.size):>9}  {one.path}")
    if not yes:
        with contextlib.suppress(click.Abort):
            unused = f"No config that has been served here uses these {_total_size(files)}."
            yes = click.confirm(f"{display.plain(unused)} Delete them?")
    if not yes:
        say("They stay. `infermux disk --prune` deletes them later.")
        return
    for one in files:
        try:
            one.delete()
        except OSError as error:
            raise InfermuxError(f"{one.path} cannot be deleted ({error.strerror}).") from None
    say(f"Deleted {_total_size(files)}.")

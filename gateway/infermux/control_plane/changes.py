"""Adding and removing models under a running gateway, by editing its config file."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from infermux.catalog.entry import CatalogEntry
from infermux.config.editing import ConfigEdit
from infermux.config.load import literal, parse_config, unused_name
from infermux.config.recommended import nearest_names, source_of_short_name
from infermux.config.saving import edit_config
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import ConfigError, InvalidModel, InvalidRequest, ModelNotFound, quote
from infermux.weights.sources.source import (
    HubSource,
    is_link,
    normalize_source,
    parse_source,
    short_name,
)

Table = dict[str, Any]


def to_fetch(gateway: Gateway, name: str) -> tuple[list[CatalogEntry], dict[str, Table]]:
    """Return a model's variants and, if the config lacks the model, a table to add."""
    catalog, base = gateway.catalog, gateway.config.base
    try:
        return catalog.models[catalog.names.find(name, wildcards=False).model], {}
    except ModelNotFound as error:
        short = source_of_short_name(name)
        if not isinstance(source := parse_source(short or name, base), HubSource):
            raise ModelNotFound(
                f"{error.cause} Models come from Hugging Face, and not Ollama's registry.",
                "Pull one as hf.co/ORG/NAME:Q4_K_M, or run `infermux init` to use Ollama's files."
                f" {nearest_names(name)}",
            ) from None
    with contextlib.suppress(ModelNotFound):
        found = catalog.names.find(short or normalize_source(name, base), wildcards=False)
        # The client will ask for the name that it pulled.
        return catalog.models[found.model], {name: {"from": found.name}} if short else {}
    _require_config_path(gateway)
    # A link makes a poor name. A client can still ask by it, since it is the model's source.
    is_named = short or not is_link(name)
    usual = name if is_named else unused_name(short_name(source), catalog.names.routes)
    return candidate(gateway, name), {usual: {"source": short or name}}


def candidate(gateway: Gateway, asked: str) -> list[CatalogEntry]:
    """Return the entries that a short name, a hub id or a link would have if it were added."""
    name, table = _hub_table(gateway, asked)
    return gateway.catalog.apart(parse_config({"models": {name: table}}, base=gateway.config.base))


def configured_or_candidate(gateway: Gateway, asked: str) -> list[CatalogEntry]:
    try:
        return gateway.catalog.select(asked)
    except ModelNotFound:
        with contextlib.suppress(InvalidRequest, InvalidModel):
            return candidate(gateway, asked)
        raise


def _hub_table(gateway: Gateway, asked: str) -> tuple[str, Table]:
    """Return the default name and the config table of a model on the hub."""
    base = gateway.config.base
    if short := source_of_short_name(asked):
        return asked.removesuffix(":latest"), {"source": short}
    if not isinstance(parsed := parse_source(asked, base), HubSource):
        cause = f"{quote(asked)} is not a hub id, a link to the hub or a short name."
        remedy = f'Write it like "org/name:Q4_K_M". {nearest_names(asked)}'
        raise InvalidRequest(cause, remedy, param="source")
    return short_name(parsed), literal({"source": normalize_source(asked, base)})


async def add(gateway: Gateway, source: str, name: str | None, *, may_be_unsaved: bool) -> None:
    """Add a model on the hub to the config, and begin to fetch it.

    If it `may_be_unsaved`, a gateway that has no config file serves it until that gateway stops.
    """
    usual, table = _hub_table(gateway, source)
    name = name or usual
    if may_be_unsaved and gateway.config.path is None:
        if unused_name(name, gateway.catalog.names.routes) != name:
            raise ConfigError(f"The gateway already has {quote(name)}.", "Give another name.")
        gateway.reloads.add_unsaved(parse_config({"models": {name: table}}))
    else:
        await _edit(gateway, lambda edit: edit.add(name, table))
    gateway.upkeep.fetch_soon(gateway.catalog.select(name)[0])


async def put(gateway: Gateway, name: str, table: Table) -> None:
    await _edit(gateway, lambda edit: None if edit.find(name) else edit.add(name, literal(table)))


async def derive(gateway: Gateway, name: str, base: str, keys: Table) -> None:
    source = gateway.catalog.names.find(base, wildcards=False).name
    await _edit(gateway, lambda edit: edit.derive(name, literal(source), literal(keys)))


async def copy(gateway: Gateway, name: str, original: str) -> None:
    source = gateway.catalog.names.find(original, wildcards=False).name
    await _edit(gateway, lambda edit: edit.copy(name, literal(source)))


async def remove(gateway: Gateway, name: str) -> None:
    before = gateway.catalog.entries()
    await _edit(gateway, lambda edit: edit.remove(name))
    for entry in before:
        if entry.retired:
            entry.cancel_fetch()


def _require_config_path(gateway: Gateway) -> Path:
    if gateway.config.path is None:
        raise ConfigError(
            "The gateway was started without a config file, so a change would be lost.",
            "Write one with `infermux init`, and serve that.",
        )
    return gateway.config.path


async def _edit(gateway: Gateway, change: Callable[[ConfigEdit], object]) -> None:
    flags, check = gateway.reloads.flags, gateway.catalog.check
    await asyncio.to_thread(edit_config, _require_config_path(gateway), flags, check, change)
    await gateway.upkeep.reload()

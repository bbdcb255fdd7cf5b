"""Adding and removing models under a running gateway, by editing its config file."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from infermux.catalog.entry import CatalogEntry
from infermux.config.editing import ConfigEdit
from infermux.config.load import literal, parse_config, unused_name
from infermux.config.saving import edit_config
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import ConfigError, InvalidRequest, ModelNotFound, quote
from infermux.weights.sources.source import (
    HubSource,
    is_link,
    normalize_source,
    parse_source,
    short_name,
)

Table = dict[str, Any]


def to_fetch(gateway: Gateway, name: str) -> tuple[list[CatalogEntry], dict[str, Table]]:
    """Return a model's variants and, for a hub id or link that the config lacks, a table to add."""
    catalog, base = gateway.catalog, gateway.config.base
    try:
        return catalog.models[catalog.names.find(name, wildcards=False).model], {}
    except ModelNotFound as error:
        if not isinstance(source := parse_source(name, base), HubSource):
            raise ModelNotFound(
                f"{error.cause} Models come from Hugging Face, and not Ollama's registry.",
                "Pull one as hf.co/ORG/NAME:Q4_K_M, or run `infermux init` to use Ollama's files.",
            ) from None
    with contextlib.suppress(ModelNotFound):
        return catalog.models[
            catalog.names.find(normalize_source(name, base), wildcards=False).model
        ], {}
    _require_config_path(gateway)
    # A link makes a poor name. A client can still ask by it, since it is the model's source.
    usual = unused_name(short_name(source), catalog.names.routes) if is_link(name) else name
    return candidate(gateway, name), {usual: {"source": name}}


def candidate(gateway: Gateway, source: str) -> list[CatalogEntry]:
    """Return the entries that a hub id would have if it were added, under its default name."""
    base = gateway.config.base
    if not isinstance(parsed := parse_source(source, base), HubSource):
        cause = f"{quote(source)} is not a hub id or a link to the hub."
        raise InvalidRequest(cause, 'Write it like "org/name:Q4_K_M".', param="source")
    table = {short_name(parsed): literal({"source": source})}
    return gateway.catalog.apart(parse_config({"models": table}, base=base))


async def add(gateway: Gateway, source: str, name: str | None) -> None:
    """Add a hub id or link to the config, and begin to fetch it."""
    usual = candidate(gateway, source)[0].model
    table = literal({"source": normalize_source(source, gateway.config.base)})
    await _edit(gateway, lambda edit: edit.add(name or usual, table))
    gateway.upkeep.fetch_soon(gateway.catalog.select(name or usual)[0])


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
        entry.resolver.progress.cancelled |= entry.retired and entry.fetching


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

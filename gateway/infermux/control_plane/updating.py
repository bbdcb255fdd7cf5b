"""Finding newer weights on the hub, and switching to them once they have loaded."""

import asyncio
import functools
from collections.abc import Iterable

from msgspec import Struct, to_builtins

from infermux.catalog.entry import CatalogEntry
from infermux.control_plane import reports
from infermux.control_plane.gateway import Gateway
from infermux.core.errors import InfermuxError, InvalidRequest, quote
from infermux.runtime.threads import in_background
from infermux.weights.sources import revisions
from infermux.weights.sources.source import HubSource, parse_source


class Update(Struct, kw_only=True):
    """What the hub has for one source. With no `files` and no `note`, the source is up to date."""

    source: str
    models: list[str]
    # Why the source was not compared, and whether that is a failure.
    note: str | None = None
    failed: bool = False
    old_commit: str | None = None
    new_commit: str | None = None
    files: list[dict[str, str | int]] = []
    download_bytes: int = 0
    titles: list[str] = []


class Updates(Struct):
    updates: list[Update]


async def check(gateway: Gateway, model: str | None) -> Updates:
    """Compare the hub sources of one model, or of all. Only lists of files are fetched."""
    catalog = gateway.catalog
    entries = catalog.select(model) if model else catalog.entries()
    await asyncio.gather(*(entry.resolve_local() for entry in entries))
    return Updates([await _check(gateway, *pair) for pair in _hub_sources(entries).items()])


def _hub_sources(entries: Iterable[CatalogEntry]) -> dict[HubSource, str]:
    return {
        source: text for entry in entries for source, text in entry.resolver.hub_sources.items()
    }


def _users(gateway: Gateway, source: HubSource) -> list[CatalogEntry]:
    return [entry for entry in gateway.catalog.entries() if source in entry.resolver.hub_sources]


async def _check(gateway: Gateway, source: HubSource, text: str) -> Update:
    from infermux.weights.sources.updates import difference

    users, known = _users(gateway, source), gateway.plugins.formats
    update = Update(source=text, models=list(dict.fromkeys(entry.model for entry in users)))
    if revisions.is_commit(source.revision) or any(entry.config.sha256 for entry in users):
        update.note = "The config fixes it, by a commit or by `sha256`."
        return update
    formats = [name for entry in users if (name := _fetched_format(entry, text))]
    formats += [each.name for each in known]
    try:
        found = await in_background(functools.partial(difference, source, formats, known))
    except InfermuxError as error:
        update.note, update.failed = str(error), True
        return update
    if found is None:
        update.note = "It has not been fetched, so it will get the latest weights."
        return update
    update.old_commit, update.new_commit = found.old_commit, found.new_commit
    update.files, update.titles = to_builtins(found.files), found.titles
    update.download_bytes = sum(file.size for file in found.files if file.change != "removed")
    return update


def _fetched_format(entry: CatalogEntry, text: str) -> str | None:
    """Return the format in which a variant's weights, or its draft's, came from the hub."""
    is_draft = text == entry.config.draft
    if not (
        weights := entry.variant and (entry.variant.draft if is_draft else entry.variant.weights)
    ):
        return None
    return weights.format if revisions.commit_of(weights.path) else "safetensors"


async def apply(gateway: Gateway, text: str, commit: str) -> None:
    """Fetch a source at a commit, and load it as each variant that can use it here. Then switch.

    Until then the old weights serve, and after any failure they stay in use.
    """
    source = parse_source(text, gateway.config.base)
    if not (isinstance(source, HubSource) and (users := _users(gateway, source))):
        cause = f"No model has {quote(text)} as a source on the hub."
        raise InvalidRequest(cause, "/admin/updates lists the sources.", param="source")
    await gateway.fleet.resolve_local(users)
    if any(entry.successor for entry in users):
        raise InvalidRequest(f"{text} is being updated already.", "Wait for that to end.")
    try:
        tried = [entry for entry in users if _can_serve(gateway, entry)] or users[:1]
        successors = [gateway.catalog.successor_of(entry, source, commit) for entry in tried]
        for entry, successor in zip(tried, successors, strict=True):
            await successor.resolve()
            if entry.config.pinned:
                # A pinned instance would never make room for its successor.
                await gateway.upkeep.unload([entry])
            await gateway.upkeep.load([successor])
            await gateway.upkeep.unload([successor])
        await asyncio.to_thread(revisions.switch, source, commit)
        gateway.reloads.renew(_users(gateway, source))
        gateway.fleet.journal.note(f"{text} was updated to commit {commit[:7]}.")
    finally:
        for entry in users:
            entry.forget_successor()
        gateway.upkeep.preload_soon([entry.model for entry in users])


def _can_serve(gateway: Gateway, entry: CatalogEntry) -> bool:
    """A config may have variants for other machines, whose cards or engines are not here."""
    return bool(entry.variant) and reports.variant(gateway, entry).state != "unplaceable"

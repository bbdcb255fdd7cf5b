"""Changing the catalog under a running fleet: from the config file, or from the remotes' lists."""

import asyncio
import secrets
from collections.abc import Callable, Collection

import structlog
from msgspec import structs

from infermux.catalog.catalog import Catalog
from infermux.catalog.entry import CatalogEntry
from infermux.config.load import Flags, load_config
from infermux.config.schema import Config
from infermux.core.builds import Installation, installation
from infermux.core.errors import ConfigError
from infermux.fleet.fleet import Fleet

log = structlog.get_logger()


class Reloads:
    """Calls `on_configured` with each config that is applied, including the first."""

    def __init__(
        self, catalog: Catalog, fleet: Fleet, on_configured: Callable[[Config], None]
    ) -> None:
        self._catalog, self._fleet, self._on_configured = catalog, fleet, on_configured
        # Why the last reload failed, if it did.
        self.error: str | None = None
        # Changes with each start, attempt to reload, and change to the catalog, for the dashboard.
        self.edition = secrets.token_hex(4)
        self._installed = self.installations()
        self._apply()

    @property
    def flags(self) -> Flags:
        """The flags for a reload. They pin the bound address, so the config is checked for it."""
        running = self._catalog.config
        bound = {"host": running.server.host, "port": running.server.port}
        return running.flags | {"server": running.flags.get("server", {}) | bound}

    async def reload(self) -> list[str]:
        """Read the file again and return the changed models. An invalid file changes nothing."""
        fleet = self._fleet
        try:
            changed = self._configure(await self._read())
        except ConfigError as error:
            self.error, self.edition = str(error), secrets.token_hex(4)
            fleet.journal.note(f"The config was not reloaded: {error}")
            log.error("the config was not reloaded", reason=self.error)
            fleet.metrics.reloads.labels("failed").inc()
            raise
        self.error = None
        await fleet.probe()
        log.info("the config was reloaded", changed=changed)
        fleet.journal.note("The config was reloaded.")
        fleet.metrics.reloads.labels("ok").inc()
        return changed

    async def discover(self) -> None:
        await self._fleet.probe_peers()
        if await self._catalog.remotes.refresh(self._catalog.written):
            log.info("the remotes' models changed", changed=self._configure(self._catalog.written))

    def notice_installs(self, installed: dict[str, Installation | None]) -> list[str]:
        """Reset the variants that an installed or removed engine affects. Return their models."""
        before, self._installed = self._installed, installed
        engines = self._fleet.inventory.plugins.engines
        changed = [engines[name] for name, one in self._installed.items() if one != before[name]]
        stale = [
            entry
            for entry in self._catalog.entries()
            for engine in changed
            if engine.name in entry.resolver.engines and not entry.resolver.own_program
            if not (weights := entry.variant and entry.variant.weights)
            or weights.format in engine.formats
        ]
        if stale:
            self.renew(stale)
        return list(dict.fromkeys(entry.model for entry in stale))

    def renew(self, stale: Collection[CatalogEntry]) -> None:
        """Replace these variants with new ones, which find their weights and engines again."""
        self._configure(self._catalog.written, stale)

    def add_unsaved(self, added: Config) -> None:
        """Serve another config's models too. This is for a gateway that has no file to reload."""
        written = self._catalog.written
        self._configure(structs.replace(written, models=written.models | added.models))

    def installations(self) -> dict[str, Installation | None]:
        return {name: installation(name) for name in self._fleet.inventory.plugins.engines}

    async def _read(self) -> Config:
        running = self._catalog.config
        if running.path is None:
            raise ConfigError("The gateway was started without a config file.")
        config = await asyncio.to_thread(load_config, running.path, self.flags)
        if self._catalog.models and not (config.models or config.remotes or config.emptied):
            # An empty file is more likely half-written than intended.
            raise ConfigError(f"{config.origin}: it has no models.", "Add one.")
        return config

    def _configure(self, written: Config, stale: Collection[CatalogEntry] = ()) -> list[str]:
        catalog, fleet = self._catalog, self._fleet
        before, entries = catalog.config.models, catalog.entries()
        catalog.configure(
            written, in_use=lambda entry: bool(fleet.instances_of(entry)), stale=stale
        )
        for entry in sorted(entries, key=lambda entry: entry.retired):
            fleet.reconfigure(entry)
        self._apply()
        self.edition = secrets.token_hex(4)
        return [name for name, model in catalog.config.models.items() if model != before.get(name)]

    def _apply(self) -> None:
        self._fleet.configure(self._catalog.config, self._catalog.best_kinds)
        self._on_configured(self._catalog.config)

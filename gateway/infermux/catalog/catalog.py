"""The models that can be asked for, by name, each with its variants."""

import contextlib
import itertools
from collections.abc import Callable, Collection

from infermux.catalog.candidates import Devices, candidates_for
from infermux.catalog.discovery import Remotes
from infermux.catalog.entry import CatalogEntry
from infermux.catalog.names import Names, Route
from infermux.catalog.resolver import HasCard, Resolver
from infermux.catalog.tuning import tuned
from infermux.config.schema import Config
from infermux.config.tables import child_key, key_error
from infermux.core.devices import DEVICE_KINDS, Device
from infermux.core.errors import (
    ConfigError,
    Forbidden,
    InvalidRequest,
    ModelNotFound,
    did_you_mean,
    quote,
)
from infermux.core.record import Caller
from infermux.core.variant import VariantId
from infermux.registry import Plugins
from infermux.weights.sources.source import HubSource


class Catalog:
    def __init__(
        self,
        config: Config,
        plugins: Plugins,
        devices: Devices = tuple,
        has_card: HasCard | None = None,
        on_problem: Callable[[str], object] = len,
    ) -> None:
        self._on_problem = on_problem
        self._has_card = has_card
        self._plugins = plugins
        self._devices = devices
        self._ids = map(VariantId, itertools.count(1))
        self.remotes = Remotes(plugins)
        self.models: dict[str, list[CatalogEntry]] = {}
        self.configure(config)

    def configure(
        self,
        written: Config,
        in_use: Callable[[CatalogEntry], bool] = lambda _: False,
        stale: Collection[CatalogEntry] = (),
    ) -> None:
        """Apply a config, keeping the entry of each variant that is unchanged and not `stale`.

        An invalid config raises, and changes nothing.
        """
        config, best_kinds = tuned(self.remotes.merged(written), self._plugins)
        names = Names(config)
        resolvers = self._resolvers(config, names)
        old, self.models = self.models, {}
        for name, group in resolvers.items():
            # Variants are matched by their settings, since an unnamed one's name is its position.
            kept = (entry for entry in old.get(name, ()) if entry not in stale)
            old[name] = sorted(kept, key=lambda entry: not in_use(entry))
            self.models[name] = [self._reuse_or_create(resolver, old[name]) for resolver in group]
        for entry in itertools.chain(stale, *old.values()):
            entry.retired = True
        # `written` is the user's config, and `config` adds what discovery and tuning found.
        self.written, self.config = written, config
        # The kind of device that was measured to be fastest, by model and variant.
        self.best_kinds = best_kinds
        self.names = names

    def check(self, written: Config) -> None:
        """Raise for a config that `configure` would refuse."""
        config = self.remotes.merged(written)
        self._resolvers(config, Names(config))

    def apart(self, written: Config) -> list[CatalogEntry]:
        """Return entries for another config, to inspect or fetch. No request can reach them."""
        groups = self._resolvers(written, Names(written)).values()
        entries = [CatalogEntry(next(self._ids), one) for one in itertools.chain(*groups)]
        for entry in entries:
            entry.retired = True
        return entries

    def successor_of(self, entry: CatalogEntry, source: HubSource, commit: str) -> CatalogEntry:
        """Give an entry a `successor`, in which `source` is at a commit, and return that."""
        resolver = entry.resolver.at_commit(source, commit)
        entry.successor = CatalogEntry(next(self._ids), resolver, self._on_problem)
        entry.successor.retired = True
        return entry.successor

    def entries(self) -> list[CatalogEntry]:
        return list(itertools.chain(*self.models.values()))

    def routes(self, caller: Caller) -> list[Route]:
        """Return the models and presets that a caller may use."""
        return [route for name, route in self.names.routes.items() if caller.may_use(name)]

    def route(self, asked: str, caller: Caller) -> Route:
        """Look up a name, and raise unless the caller may use it."""
        if caller.models == ("*",):
            return self.names.find(asked)
        # A restricted key gets the same error whether or not the model exists.
        with contextlib.suppress(ModelNotFound, InvalidRequest):
            if caller.may_use((route := self.names.find(asked)).name):
                return route
        raise Forbidden(
            f"This key may not use {quote(asked)}.",
            did_you_mean(asked, filter(caller.may_use, self.names.routes))
            or "Add it to its `models`.",
            param="model",
        )

    def select(self, model: str, variant: str | None = None) -> list[CatalogEntry]:
        """Return all of a model's variants, or only the named one."""
        entries = self.models[self.names.find(model).model]
        if chosen := [entry for entry in entries if variant in (None, entry.name)]:
            return chosen
        raise ModelNotFound(
            f"The model has no variant named {quote(variant or '')}.",
            did_you_mean(variant or "", (entry.name for entry in entries)),
        )

    def _resolvers(self, config: Config, names: Names) -> dict[str, list[Resolver]]:
        """Make a resolver for each variant, checking all that needs no access to a source."""
        plugins, found = self._plugins, {name: list[Resolver]() for name in config.models}
        try:
            kinds = {*DEVICE_KINDS, *(k for e in plugins.engines.values() for k in e.device_kinds)}
            for device in config.devices:
                if (kind := Device(id=device).kind) not in kinds:
                    key = child_key("devices", device)
                    raise key_error(key, "no device is of this kind.", did_you_mean(kind, kinds))
            if (provider := config.search.provider) not in plugins.search_providers:
                remedy = did_you_mean(provider, plugins.search_providers)
                raise key_error("search.provider", "no plugin provides this.", remedy)
            for name, model in config.models.items():
                adapters = names.adapters_of(name) if config.presets else ()
                for key, variant in model.variants.items():
                    candidates = candidates_for(variant, key, config.base, plugins, self._devices)
                    found[name].append(
                        Resolver(name, variant, candidates, plugins, self._has_card, adapters)
                    )
        except ConfigError as error:
            raise ConfigError(f"{config.origin}: {error.cause}", error.remedy) from None
        return found

    def _reuse_or_create(self, resolver: Resolver, old_entries: list[CatalogEntry]) -> CatalogEntry:
        """Remove and return the matching entry of `old_entries`, or else make a new entry."""
        config = resolver.config
        if not (same := [entry for entry in old_entries if entry.can_reuse_for(resolver)]):
            return CatalogEntry(next(self._ids), resolver, self._on_problem)
        entry = min(same, key=lambda entry: entry.name != config.name)
        old_entries.remove(entry)
        entry.resolver.config = config
        return entry

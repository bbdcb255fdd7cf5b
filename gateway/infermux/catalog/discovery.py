"""Models that the config doesn't list, but that one of its `[remotes]` does."""

import asyncio
import fnmatch

import structlog
from msgspec import structs

from infermux.catalog.candidates import candidates_for
from infermux.catalog.names import Names
from infermux.catalog.resolver import Resolver
from infermux.config.presets import spellings
from infermux.config.schema import Config, ModelConfig, RemoteConfig, VariantConfig
from infermux.config.tables import child_key, key_error
from infermux.core.engine import Engine
from infermux.core.errors import ConfigError, InfermuxError
from infermux.core.variant import Variant
from infermux.registry import Plugins

# Model names become metric labels, so their number and length are limited.
_MAX_MODELS, _MAX_CHARS = 256, 200
log = structlog.get_logger()


class Remotes:
    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        # Model names, by a remote's name and URL. A server that is down keeps its last list.
        self._listed: dict[tuple[str, str], list[str]] = {}
        self.problems: dict[str, str] = {}
        # By remote: the listed names that are not served from it, because the config uses them.
        self.shadowed: dict[str, list[str]] = {}

    def merged(self, config: Config) -> Config:
        """Return `config` plus each discovered model whose name it does not already use."""
        models, first_spellings = dict(config.models), dict[str, str]()
        local = Names(config) if config.remotes else None
        # `local` lacks the presets of discovered models, so their names are matched separately.
        presets = [word for name, one in config.presets.items() for word in (*one.aliases, name)]
        presets = [word.casefold().replace("[", "[[]") for word in presets]
        bases = {word for one in config.presets.values() for word in spellings(one.model)}
        for name, remote in config.remotes.items():
            self._lister(config, name)  # Raises if the remote's config is invalid.
            shadowed = self.shadowed[name] = []
            for remote_name in self._listed.get((name, remote.source), ()):
                if any(fnmatch.fnmatch(remote_name.casefold(), p.casefold()) for p in remote.only):
                    public = remote.prefix + remote_name
                    is_preset = public.casefold() not in bases and any(
                        fnmatch.filter(spellings(public), pattern) for pattern in presets
                    )
                    if (local and local.has(public)) or is_preset:
                        shadowed.append(public)
                        continue
                    public = first_spellings.setdefault(public.casefold(), public)
                    empty = ModelConfig(aliases=(), preload=False, variants={}, discovered=True)
                    model = models.get(public, empty)
                    if all(variant.name != name for variant in model.variants.values()):
                        own = {child_key("remotes", name): _variant(name, remote, remote_name)}
                        models[public] = structs.replace(model, variants=model.variants | own)
        return structs.replace(config, models=models)

    async def refresh(self, config: Config) -> bool:
        """Ask each server for its models. Return True if any list has changed."""
        before = dict(self._listed)
        await asyncio.gather(*(self._list_models(config, name) for name in config.remotes))
        return self._listed != before

    async def _list_models(self, config: Config, name: str) -> None:
        engine, variant = self._lister(config, name)
        problem = ""
        try:
            names = await engine.discover(variant)
        except InfermuxError as error:
            problem = str(error)
        else:
            usable = (n for n in names if n.strip() and n.isprintable() and len(n) <= _MAX_CHARS)
            self._listed[name, variant.source] = kept = sorted(usable)[:_MAX_MODELS]
            if len(kept) < len(names):
                problem = f"{len(names) - len(kept)} of its names are unusable, or one too many."
        if problem and problem != self.problems.get(name):
            log.warning("a remote's models were not all listed", remote=name, reason=problem)
        self.problems[name] = problem

    def _lister(self, config: Config, name: str) -> tuple[Engine, Variant]:
        """Return the engine and the variant that list a remote's models."""
        key, remote = child_key("remotes", name), config.remotes[name]
        try:
            if "model" in remote.options:
                raise key_error(f"{key}.options.model", "every model is taken.", "Use `only`.")
            written = _variant(name, remote, "")
            candidates = candidates_for(written, key, config.base, self._plugins, tuple)
            engine, _ = candidates.engines[0]
            if not engine.can_discover:
                raise key_error(f"{key}.engine", "it cannot list models.", "Leave this key out.")
        except ConfigError as error:
            raise ConfigError(f"{config.origin}: {error.cause}", error.remedy) from None
        return engine, Resolver(name, written, candidates, self._plugins).describe()


def _variant(name: str, remote: RemoteConfig, model: str) -> VariantConfig:
    return VariantConfig(
        name=name,
        engine=remote.engine,
        source=remote.source,
        slots=remote.slots,
        spill=remote.spill,
        price=remote.price,
        options=remote.options | {"model": model},
    )

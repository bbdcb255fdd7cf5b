"""The configured variants, and finding the weights and the engine for each."""

import asyncio
from pathlib import Path

from msgspec import Struct

from infermux.config.schema import Config, VariantConfig
from infermux.config.tables import convert, key_error
from infermux.core.engine import Capabilities, Engine, Variant, Weights
from infermux.core.errors import ConfigError, InvalidModel, did_you_mean
from infermux.hosting.threads import in_background
from infermux.models.formats import FORMATS
from infermux.models.library import obtain
from infermux.models.sources import Source, UrlSource, parse_source
from infermux.registry import Plugins


class Resolved(Struct, frozen=True):
    """A variant whose weights are here, and whose engine has accepted them."""

    engine: Engine
    variant: Variant
    capabilities: Capabilities


class Entry:
    """One configured variant."""

    def __init__(
        self, model: str, config: VariantConfig, key: str, base: Path, plugins: Plugins
    ) -> None:
        self.model = model
        self.config = config
        self.resolved: Resolved | None = None
        self._resolving: asyncio.Task[Resolved | None] | None = None
        engines = _candidates(config, key, plugins)
        self._source: Source | None = None
        if any(engine.formats for engine in engines):
            self._source = _source(config, key, base)
            engines = _readers(engines, self._source, key)
        self._engines = _with_options(engines, config, key)

    @property
    def name(self) -> str:
        return self.config.name

    async def look(self) -> Resolved | None:
        """Resolve the variant if that takes no download or conversion."""
        return self.resolved or await self._resolve(fetch=False)

    async def resolve(self) -> Resolved:
        """Fetch and check the weights. Callers share the work, and it outlives them."""
        if self._resolving is None or self._resolving.done():
            self._resolving = asyncio.create_task(self._resolve(fetch=True))
            self._resolving.add_done_callback(lambda task: task.cancelled() or task.exception())
        resolved = await asyncio.shield(self._resolving)
        assert resolved
        return resolved

    async def _resolve(self, *, fetch: bool) -> Resolved | None:
        reasons = {engine.name: engine.unavailable() for engine, _ in self._engines}
        if all(reasons.values()):
            raise InvalidModel(" ".join(_unavailable(*pair) for pair in reasons.items()))
        engines, source = self._engines, self._source
        weights: Weights | None = None
        if source is not None and not isinstance(source, UrlSource):
            readable = {name for e, _ in engines if not reasons[e.name] for name in e.formats}
            weights = await in_background(lambda: obtain(source, readable, fetch=fetch))
            if weights is None:
                return None
            found = weights.format
            engines = [pair for pair in engines if found in pair[0].formats]
            engines.sort(key=lambda pair: pair[0].formats.index(found))
        refusals, missing = [], []
        for engine, options in engines:
            if reason := reasons[engine.name]:
                missing.append(_unavailable(engine.name, reason))
                continue
            variant = Variant(
                model=self.model,
                name=self.name,
                source=self.config.source,
                weights=weights,
                chat_template=self.config.chat_template,
                options=options,
            )
            try:
                self.resolved = Resolved(engine, variant, await engine.inspect(variant))
                return self.resolved
            except InvalidModel as error:
                refusals.append(str(error))
        raise InvalidModel(" ".join(dict.fromkeys(refusals + missing)))


def build_catalog(config: Config, plugins: Plugins) -> dict[str, list[Entry]]:
    """Each model's variants. Checks all that can be checked without touching a source."""
    try:
        return {
            name: [
                Entry(name, variant, key, config.base, plugins)
                for key, variant in model.variants.items()
            ]
            for name, model in config.models.items()
        }
    except ConfigError as error:
        raise ConfigError(f"{config.origin}: {error.cause}", error.remedy) from None


def _unavailable(engine: str, reason: str | None) -> str:
    return f"The {engine} engine is unavailable: {reason}"


def _candidates(config: VariantConfig, key: str, plugins: Plugins) -> list[Engine]:
    name = config.engine
    if name is None:
        if engines := [engine for engine in plugins.engines.values() if engine.formats]:
            return engines
        raise key_error(key, "no installed engine is chosen by format.", "Name its `engine`.")
    if name in plugins.engines:
        return [plugins.engines[name]]
    if name in plugins.broken:
        raise key_error(
            f"{key}.engine",
            f"the plugin {name!r} did not load ({plugins.broken[name]}).",
            "Repair or reinstall it.",
        )
    raise key_error(
        f"{key}.engine", f"no engine is named {name!r}.", did_you_mean(name, plugins.engines)
    )


def _source(config: VariantConfig, key: str, base: Path) -> Source:
    if not config.source:
        raise key_error(
            f"{key}.source", "this key is required.", 'Give a path, a URL or an "org/name" hub id.'
        )
    try:
        return parse_source(config.source, base)
    except InvalidModel as error:
        raise key_error(f"{key}.source", error.cause, error.remedy) from None


def _readers(engines: list[Engine], source: Source, key: str) -> list[Engine]:
    is_url = isinstance(source, UrlSource)
    wanted = {"url"} if is_url else set(FORMATS)
    if readers := [engine for engine in engines if wanted.intersection(engine.formats)]:
        return readers
    remedy = 'Use engine = "remote".' if is_url else 'Give a URL such as "http://host:8000/v1".'
    names = " or ".join(engine.name for engine in engines)
    raise key_error(f"{key}.source", f"the {names} engine cannot use this source.", remedy)


def _with_options(
    engines: list[Engine], config: VariantConfig, key: str
) -> list[tuple[Engine, Struct]]:
    """The engines that accept the variant's options, each with its own reading of them."""
    accepted, errors = [], []
    for engine in engines:
        try:
            accepted.append((engine, convert(config.options, engine.options, f"{key}.options")))
        except ConfigError as error:
            errors.append((set(config.options) - set(engine.options.__struct_fields__), error))
    if not accepted:
        raise min(errors, key=lambda pair: len(pair[0]))[1]
    return accepted

"""From what the user wrote to a `Variant`: its weights, and the engine that accepts them."""

import contextlib
import functools
import shutil
from pathlib import Path

from msgspec import Struct, structs

from infermux.catalog.candidates import Candidates
from infermux.config.schema import VariantConfig
from infermux.core.engine import Capabilities, Engine, Variant, Weights, hosting_of
from infermux.core.errors import InvalidModel, NotAccepted
from infermux.core.request import Modality
from infermux.isolation.engine import Isolated, with_child
from infermux.registry import Plugins
from infermux.runtime.threads import in_background
from infermux.weights.companions import with_projector
from infermux.weights.formats.finder import OtherFormat
from infermux.weights.library import obtain
from infermux.weights.sources.progress import Progress
from infermux.weights.sources.source import HubSource, UrlSource


class Resolver:
    def __init__(
        self, model: str, config: VariantConfig, candidates: Candidates, plugins: Plugins
    ) -> None:
        self.model = model
        self.config = config
        self.engines = {engine.name: engine for engine, _ in candidates.engines}
        self.progress = Progress()
        self._candidates = candidates
        self._plugins = plugins

    @property
    def modalities(self) -> frozenset[Modality] | None:
        """What the config limits the variant to, if anything."""
        listed = self.config.modalities
        return None if listed is None else frozenset(listed) | {"text"}

    @property
    def own_program(self) -> bool:
        """Whether it names another installation, of which the installed engine knows nothing."""
        config = self.config
        return bool(config.python or config.options.get("command") or "PATH" in config.env)

    def unavailable(self, engine: Engine) -> str | None:
        return None if self.own_program else engine.unavailable()

    def describe(self, options: Struct | None = None, weights: Weights | None = None) -> Variant:
        """The variant as an engine is first shown it."""
        config = self.config
        return Variant(
            model=self.model,
            name=config.name,
            source=config.source,
            weights=weights,
            chat_template=config.chat_template,
            parser=config.parser,
            tool_syntaxes=self._plugins.tool_syntaxes,
            modalities=self.modalities,
            task=config.task,
            env={name: str(value) for name, value in config.env.items()},
            python=Path(shutil.which(config.python) or config.python) if config.python else None,
            hang_timeout=config.hang_timeout,
            options=options or self._candidates.engines[0][1],
        )

    def engine_of(self, variant: Variant) -> Engine:
        """What opens a variant that `resolve` gave."""
        engine = self.engines[variant.engine]
        origin = self._isolates(engine, variant.capabilities)
        return Isolated(engine, origin) if origin else engine

    async def resolve(self, *, fetch: bool) -> Variant | None:
        """Without `fetch`, gives None rather than download or convert anything."""
        engines = self._candidates.engines
        try:
            return await self._resolve_among(engines, fetch=fetch)
        except InvalidModel:
            # The best files were of no use, and the source may hold others that are.
            compiled = {each.name for each in self._plugins.formats if each.is_compiled}
            spare = [
                (engine, options)
                for engine, options in engines
                if (engine.last_resort and not self._tagged)
                or compiled.intersection(engine.formats)
            ]
            if 0 < len(spare) < len(engines):
                with contextlib.suppress(InvalidModel):
                    return await self._resolve_among(spare, fetch=fetch)
            raise

    @property
    def _tagged(self) -> bool:
        """A tag asks for a quantisation, which the weights as they are would not be."""
        source = self._candidates.source
        return isinstance(source, HubSource) and bool(source.tag)

    async def _resolve_among(
        self, engines: list[tuple[Engine, Struct]], *, fetch: bool
    ) -> Variant | None:
        reasons = {engine.name: self.unavailable(engine) for engine, _ in engines}
        if all(reasons.values()):
            raise NotAccepted(" ".join(_unavailable(*pair) for pair in reasons.items()))
        source, known = self._candidates.source, self._plugins.formats
        weights: Weights | None = None
        if source is not None and not isinstance(source, UrlSource):
            weights = await in_background(lambda: self._obtain(source, reasons, fetch=fetch))
            if weights is None:
                return None
            weights = await in_background(functools.partial(self._with_projector, weights))
            engines = [pair for pair in engines if weights.format in pair[0].formats]
            engines.sort(key=lambda pair: _preference(pair[0], weights.format))
        draft = None
        if small := self._candidates.draft:
            draft = await in_background(lambda: obtain(small, ["gguf"], fetch=fetch, known=known))
            if draft is None:
                return None
            draft = structs.replace(draft, projector=None)

        refusals, missing = [], []
        for engine, options in engines:
            if reason := reasons[engine.name]:
                missing.append(_unavailable(engine.name, reason))
                continue
            try:
                variant = structs.replace(self.describe(options, weights), draft=draft)
                return await self._accepted_by(engine, variant)
            except InvalidModel as error:
                refusals.append(str(error))
        raise NotAccepted(" ".join(dict.fromkeys(refusals + missing)))

    async def _accepted_by(self, engine: Engine, variant: Variant) -> Variant:
        found = await engine.inspect(variant)
        if variant.draft and not found.drafts:
            raise InvalidModel(f"The {engine.name} engine takes no `draft`.", "Remove it.")
        kinds = [device.partition(":")[0] for device in self.config.devices]
        kinds = [k for k in engine.device_kinds if k in kinds or not kinds]
        if kinds and all(kind in found.refusals for kind in kinds):
            reasons = dict.fromkeys(found.refusals[kind] for kind in kinds)
            raise InvalidModel(f"It cannot use {' or '.join(kinds)}:", " ".join(reasons))
        allowed = found.modalities & (self.modalities or found.modalities)
        found = structs.replace(found, modalities=allowed)
        if self._isolates(engine, found):
            found = with_child(found)
        return structs.replace(variant, engine=engine.name, capabilities=found)

    def _isolates(self, engine: Engine, found: Capabilities) -> str | None:
        """Its origin, if it asks for a process of its own and the config doesn't object."""
        wanted = found.isolate and hosting_of(engine) == "thread" and not self.config.isolation
        return self._plugins.origins.get(engine.name) if wanted else None

    def _with_projector(self, weights: Weights) -> Weights:
        if self.modalities == frozenset({"text"}):
            return structs.replace(weights, projector=None)
        named = self.config.projector
        return with_projector(weights, Path(named)) if named else weights

    def _obtain(
        self, source: HubSource | Path, reasons: dict[str, str | None], *, fetch: bool
    ) -> Weights | None:
        """Weights for an engine that is available. `reasons` says why each is not."""

        def get(engines: list[Engine]) -> Weights | None:
            readable = {name for engine in engines for name in engine.formats}
            return obtain(
                source,
                readable,
                fetch=fetch,
                progress=self.progress,
                sha256=self.config.sha256,
                known=self._plugins.formats,
            )

        among = [self.engines[name] for name in reasons]
        available = [engine for engine in among if not reasons[engine.name]]
        try:
            return get([engine for engine in available if not engine.last_resort] or available)
        except OtherFormat as error:
            readers = [e for e in among if set(e.formats).intersection(error.formats)]
            if (
                spare := [engine for engine in readers if engine in available]
            ) and not self._tagged:
                return get(spare)
            missing = (_unavailable(e.name, why) for e in readers if (why := reasons[e.name]))
            raise NotAccepted(error.cause, " ".join((error.remedy, *missing))) from None


def _preference(engine: Engine, weights_format: str) -> tuple[bool, int, bool]:
    rank = engine.formats.index(weights_format)
    return engine.last_resort, rank, hosting_of(engine) == "server"


def _unavailable(engine: str, reason: str | None) -> str:
    return f"The {engine} engine is unavailable: {reason}"

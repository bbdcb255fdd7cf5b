"""From what the user wrote to a `Variant`: its weights, and the engine that accepts them."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from msgspec import Struct, structs

from infermux.catalog.adapters import with_usable_adapters
from infermux.catalog.candidates import Candidates
from infermux.config.schema import VariantConfig
from infermux.core.builds import own_python, unavailable
from infermux.core.engine import Engine, PlannedGguf, Variant, Weights
from infermux.core.errors import InfermuxError, InvalidModel, NotAccepted
from infermux.core.request import Modality
from infermux.isolation.engine import Isolated, with_child
from infermux.registry import Plugins
from infermux.runtime.threads import in_background
from infermux.system.processes import find_program
from infermux.weights.companions import with_projector
from infermux.weights.convert.export import ToolNotInstalled
from infermux.weights.formats.finder import NeedsEngine, OtherFormat
from infermux.weights.library import obtain
from infermux.weights.sources.previews import Preview
from infermux.weights.sources.progress import Tracker
from infermux.weights.sources.source import HubSource, UrlSource

# Whether an engine can use a card of this machine, among any of a variant's `devices`.
HasCard = Callable[[str, Collection[str]], bool]


class _Seen(InfermuxError):
    """Ends a download that was only to be looked at."""

    files: dict[str, int]
    variant: Variant | None


class Resolver:
    def __init__(
        self,
        model: str,
        config: VariantConfig,
        candidates: Candidates,
        plugins: Plugins,
        has_card: HasCard | None = None,
        adapters: Iterable[str] = (),
    ) -> None:
        """`adapters` are those of the model's presets."""
        self._has_card = has_card
        self.adapters = tuple(sorted({*adapters, *filter(None, [config.adapter])}))
        self.model = model
        self.config = config
        self.engines = {engine.name: engine for engine, _ in candidates.engines}
        self.progress = Tracker()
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
        return None if self.own_program else unavailable(engine)

    def describe(self, options: Struct | None = None, weights: Weights | None = None) -> Variant:
        """The variant as an engine is first shown it."""
        config = self.config
        return Variant(
            model=self.model,
            name=config.name,
            source=config.source,
            weights=weights,
            adapters=self.adapters,
            chat_template=config.chat_template,
            parser=config.parser,
            tool_syntaxes=self._plugins.tool_syntaxes,
            modalities=self.modalities,
            task=config.task,
            env={name: str(value) for name, value in config.env.items()},
            python=Path(find_program(config.python) or config.python) if config.python else None,
            hang_timeout=config.hang_timeout,
            options=options or self._candidates.engines[0][1],
        )

    def engine_of(self, variant: Variant) -> Engine:
        """What opens a variant that `resolve` gave."""
        engine = self.engines[variant.engine]
        origin = self._isolates(engine, variant.capabilities.isolate, variant.python)
        return Isolated(engine, origin) if origin else engine

    async def preview(self) -> tuple[dict[str, int], Variant | None] | None:
        """The files that a download would fetch, and for a GGUF the variant that they would make.

        None if there is nothing to download. Only a list of files and their headers are fetched.
        """
        try:
            if isinstance(self._candidates.source, HubSource):
                await self.resolve(fetch=False, looking=True)
        except _Seen as seen:
            return seen.files, seen.variant
        return None

    async def resolve(self, *, fetch: bool, looking: bool = False) -> Variant | None:
        """Without `fetch`, gives None rather than download or convert anything."""
        engines = self._candidates.engines
        try:
            return await self._resolve_among(engines, fetch=fetch, looking=looking)
        except (InvalidModel, ToolNotInstalled):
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
                    return await self._resolve_among(spare, fetch=fetch, looking=looking)
            raise

    @property
    def _tagged(self) -> bool:
        """A tag asks for a quantisation, which the weights as they are would not be."""
        source = self._candidates.source
        return isinstance(source, HubSource) and bool(source.tag)

    async def _resolve_among(
        self, engines: list[tuple[Engine, Struct]], *, fetch: bool, looking: bool
    ) -> Variant | None:
        reasons = {engine.name: self.unavailable(engine) for engine, _ in engines}
        if all(reasons.values()):
            raise NotAccepted(" ".join(_unavailable(*pair) for pair in reasons.items()))
        source, known = self._candidates.source, self._plugins.formats
        loop = asyncio.get_running_loop()

        def judge(preview: Preview) -> None:
            seen = _Seen("")
            seen.files, seen.variant = preview.files, None
            if preview.weights:
                choosing = self._choose(engines, reasons, preview.weights, None)
                seen.variant = asyncio.run_coroutine_threadsafe(choosing, loop).result()
            if looking:
                raise seen

        def check_runnable(planned: PlannedGguf) -> None:
            checking = self._check_runnable(engines, reasons, planned)
            asyncio.run_coroutine_threadsafe(checking, loop).result()

        weights: Weights | None = None
        if source is not None and not isinstance(source, UrlSource):
            obtaining = functools.partial(
                self._obtain, source, reasons, judge, check_runnable, fetch=fetch, looking=looking
            )
            if (weights := await in_background(obtaining)) is None:
                return None
        draft = None
        if small := self._candidates.draft:
            progress = self.progress if fetch else None
            draft = await in_background(
                lambda: obtain(small, ["gguf"], fetch=fetch, progress=progress, known=known)
            )
            if draft is None:
                return None
            draft = structs.replace(draft, projector=None)
        return await self._choose(engines, reasons, weights, draft)

    async def _choose(
        self,
        engines: list[tuple[Engine, Struct]],
        reasons: dict[str, str | None],
        weights: Weights | None,
        draft: Weights | None,
    ) -> Variant:
        """The best engine that accepts these weights."""
        if weights:
            found = weights = await in_background(functools.partial(self._with_projector, weights))
            engines = [pair for pair in engines if found.format in pair[0].formats]
            engines.sort(key=lambda pair: self._preference(pair[0], found.format))
        refusals, missing, slow = [], [], None
        for engine, options in engines:
            if reason := reasons[engine.name]:
                missing.append(_unavailable(engine.name, reason))
                continue
            try:
                variant = structs.replace(self.describe(options, weights), draft=draft)
                variant = await self._accepted_by(engine, variant)
            except InvalidModel as error:
                refusals.append(str(error))
                continue
            if variant.capabilities.slow_on_cpu and not self._can_use_a_card(engine):
                slow = slow or variant
            elif not slow or _does_as_much(variant, slow):
                return variant
        if slow:
            return slow
        raise NotAccepted(" ".join(dict.fromkeys(refusals + missing)))

    async def _check_runnable(
        self,
        engines: list[tuple[Engine, Struct]],
        reasons: dict[str, str | None],
        planned: PlannedGguf,
    ) -> None:
        """Raise unless an available engine could run what a conversion would make."""
        readers = [pair for pair in engines if "gguf" in pair[0].formats]
        readers.sort(key=lambda pair: self._preference(pair[0], "gguf"))
        refusals, missing = [], []
        for engine, options in readers:
            if reason := reasons[engine.name]:
                missing.append(_unavailable(engine.name, reason))
            elif self.config.python:
                return
            elif refusal := await engine.refuses_gguf(self.describe(options), planned):
                refusals.append(refusal)
            else:
                return
        cause = "No installed engine could run this model once it was converted to a GGUF."
        raise NeedsEngine.of(" ".join((cause, *refusals)), "".join(missing[:1]), ["safetensors"])

    async def _accepted_by(self, engine: Engine, variant: Variant) -> Variant:
        if not variant.python and (self.config.isolation != "none" or engine.unavailable()):
            variant = structs.replace(variant, python=own_python(engine))
        if origin := self._isolates(engine, False, variant.python):
            engine = Isolated(engine, origin)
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
        if self._isolates(engine, found.isolate, None):
            found = with_child(found)
        variant = structs.replace(variant, engine=engine.name, capabilities=found)
        if variant.adapters:
            return await asyncio.to_thread(with_usable_adapters, variant, self.config.adapter)
        return variant

    def _isolates(self, engine: Engine, asks: bool, python: Path | None) -> str | None:
        """Its origin, if it has another Python, or asks for a process and the config allows."""
        wanted = (python or (asks and not self.config.isolation)) and engine.hosting == "thread"
        return self._plugins.origins.get(engine.name) if wanted else None

    def _preference(self, engine: Engine, weights_format: str) -> tuple[bool, int, bool, bool]:
        rank = engine.formats.index(weights_format)
        on_card = self._can_use_a_card(engine)
        return engine.last_resort, rank, not on_card, engine.hosting == "server"

    def _can_use_a_card(self, engine: Engine) -> bool:
        return bool(self._has_card and self._has_card(engine.name, self.config.devices))

    def _with_projector(self, weights: Weights) -> Weights:
        if self.modalities == frozenset({"text"}):
            return structs.replace(weights, projector=None)
        named = self.config.projector
        return with_projector(weights, Path(named)) if named else weights

    def _obtain(
        self,
        source: HubSource | Path,
        reasons: dict[str, str | None],
        judge: Callable[[Preview], None],
        check_runnable: Callable[[PlannedGguf], None],
        *,
        fetch: bool,
        looking: bool,
    ) -> Weights | None:
        """Weights for an engine that is available. `reasons` says why each is not."""

        def get(engines: list[Engine]) -> Weights | None:
            readable = {name for engine in engines for name in engine.formats}
            return obtain(
                source,
                readable,
                fetch=fetch,
                progress=self.progress if fetch else None,
                sha256=self.config.sha256,
                known=self._plugins.formats,
                judge=judge if fetch or looking else None,
                gguf_embeds=any(engine.formats[:1] == ("gguf",) for engine in engines),
                check_runnable=check_runnable,
                converts_projector=self.modalities != frozenset({"text"})
                and not self.config.projector,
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
            if isinstance(error, NeedsEngine):
                raise NotAccepted(error.cause, error.remedy) from None
            missing = (_unavailable(e.name, why) for e in readers if (why := reasons[e.name]))
            raise NotAccepted(error.cause, " ".join((error.remedy, *missing))) from None


def _does_as_much(variant: Variant, other: Variant) -> bool:
    able, needed = variant.capabilities, other.capabilities
    applies_adapters = set(variant.adapters) >= set(other.adapters)
    same_input = able.modalities >= needed.modalities
    return able.operations >= needed.operations and same_input and applies_adapters


def _unavailable(engine: str, reason: str | None) -> str:
    return f"The {engine} engine is unavailable: {reason}"

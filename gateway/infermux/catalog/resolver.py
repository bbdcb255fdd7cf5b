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
from infermux.core.availability import own_python, unavailable, unsupported
from infermux.core.engine import Engine
from infermux.core.errors import InfermuxError, InvalidModel, NotAccepted
from infermux.core.request import Modality
from infermux.core.variant import PlannedGguf, Variant, Weights
from infermux.isolation.engine import Isolated, with_child
from infermux.registry import Plugins
from infermux.registry.engine_check import checked_capabilities
from infermux.runtime.threads import in_background
from infermux.system.processes import find_program
from infermux.weights.companions import with_projector
from infermux.weights.convert.tools import ToolNotInstalled
from infermux.weights.formats.finder import NeedsEngine, OtherFormat
from infermux.weights.library import obtain
from infermux.weights.sources.previews import Preview
from infermux.weights.sources.progress import ProgressTracker
from infermux.weights.sources.source import HubSource, UrlSource

# Takes an engine's name and a variant's `devices`. Returns whether the engine can use a card here.
HasCard = Callable[[str, Collection[str]], bool]


class _Previewed(InfermuxError):
    """Raised to stop before the download, and to carry the result back to `preview`."""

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
        """`adapters` are the ones that the model's presets apply."""
        self._has_card = has_card
        self.adapters = tuple(sorted({*adapters, *filter(None, [config.adapter])}))
        self.model = model
        self.config = config
        self.engines = {engine.name: engine for engine, _ in candidates.engines}
        self.progress = ProgressTracker()
        self._candidates = candidates
        self._plugins = plugins

    @property
    def modalities(self) -> frozenset[Modality] | None:
        """The kinds of input that the config limits the variant to, if it does."""
        listed = self.config.modalities
        return None if listed is None else frozenset(listed) | {"text"}

    @property
    def own_program(self) -> bool:
        """Whether the config names its own Python or command, in place of the installed engine."""
        config = self.config
        return bool(config.python or config.options.get("command") or "PATH" in config.env)

    @property
    def hub_sources(self) -> dict[HubSource, str]:
        """Those of the variant's `source` and `draft` that are on the hub, each as written."""
        parsed, config = self._candidates, self.config
        pairs = (parsed.source, config.source), (parsed.draft, config.draft or "")
        return {source: text for source, text in pairs if isinstance(source, HubSource)}

    def at_commit(self, source: HubSource, commit: str) -> "Resolver":
        """Return a resolver for this variant as it would be with `source` at a commit."""
        candidates, exact = self._candidates, structs.replace(source, revision=commit)
        fields = (name for name in ("source", "draft") if getattr(candidates, name) == source)
        candidates = structs.replace(candidates, **dict.fromkeys(fields, exact))
        return Resolver(
            self.model, self.config, candidates, self._plugins, self._has_card, self.adapters
        )

    def unavailable(self, engine: Engine) -> str | None:
        return None if self.own_program else unavailable(engine)

    def describe(self, options: Struct | None = None, weights: Weights | None = None) -> Variant:
        """Make the `Variant` that `Engine.inspect` gets."""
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
        """Return the engine that opens a resolved variant, isolated if it must be."""
        engine = self.engines[variant.engine]
        origin = self._isolated_origin(engine, variant.capabilities.isolate, variant.python)
        return Isolated(engine, origin) if origin else engine

    async def preview(self) -> tuple[dict[str, int], Variant | None] | None:
        """Return the files that a download would fetch, and for a GGUF the variant they make.

        Return None if there is nothing to download. Only a listing and headers are fetched.
        """
        try:
            if isinstance(self._candidates.source, HubSource):
                await self.resolve(fetch=False, previewing=True)
        except _Previewed as seen:
            return seen.files, seen.variant
        return None

    async def resolve(self, *, fetch: bool, previewing: bool = False) -> Variant | None:
        """Find the weights and engine. Without `fetch`, return None instead of fetching any."""
        engines = self._candidates.engines
        try:
            return await self._resolve_among(engines, fetch=fetch, previewing=previewing)
        except (InvalidModel, ToolNotInstalled):
            # No engine could use the preferred files, but the source may hold another format.
            compiled = {each.name for each in self._plugins.formats if each.is_compiled}
            fallbacks = [
                (engine, options)
                for engine, options in engines
                if (engine.last_resort and not self._has_tag)
                or compiled.intersection(engine.formats)
            ]
            if 0 < len(fallbacks) < len(engines):
                with contextlib.suppress(InvalidModel):
                    return await self._resolve_among(fallbacks, fetch=fetch, previewing=previewing)
            raise

    @property
    def _has_tag(self) -> bool:
        """Whether the source asks for a quantization, which rules out unconverted weights."""
        source = self._candidates.source
        return isinstance(source, HubSource) and bool(source.tag)

    async def _resolve_among(
        self, engines: list[tuple[Engine, Struct]], *, fetch: bool, previewing: bool
    ) -> Variant | None:
        reasons = {engine.name: self.unavailable(engine) for engine, _ in engines}
        if all(reasons.values()):
            error = NotAccepted(" ".join(_unavailable(*pair) for pair in reasons.items()))
            raise error.fixed_by_installing(self._first_installable(reasons))
        source, known = self._candidates.source, self._plugins.formats
        loop = asyncio.get_running_loop()

        def check_preview(preview: Preview) -> None:
            seen = _Previewed("")
            seen.files, seen.variant = preview.files, None
            if preview.weights:
                choosing = self._choose(engines, reasons, preview.weights, None)
                seen.variant = asyncio.run_coroutine_threadsafe(choosing, loop).result()
            if previewing:
                raise seen

        def check_runnable(planned: PlannedGguf) -> None:
            checking = self._check_runnable(engines, reasons, planned)
            asyncio.run_coroutine_threadsafe(checking, loop).result()

        weights: Weights | None = None
        if source is not None and not isinstance(source, UrlSource):
            obtaining = functools.partial(
                self._obtain,
                source,
                reasons,
                check_preview,
                check_runnable,
                fetch=fetch,
                previewing=previewing,
            )
            if (weights := await in_background(obtaining)) is None:
                return None
        draft = None
        if draft_source := self._candidates.draft:
            progress = self.progress if fetch else None
            draft = await in_background(
                lambda: obtain(draft_source, ["gguf"], fetch=fetch, progress=progress, known=known)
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
        """Return the variant on the most preferred engine that accepts these weights."""
        if weights:
            found = weights = await in_background(functools.partial(self._with_projector, weights))
            engines = [pair for pair in engines if found.format in pair[0].formats]
            engines.sort(key=lambda pair: self._preference(pair[0], found.format))
        missing = {e.name: reason for e, _ in engines if (reason := reasons[e.name])}
        refusals: list[InvalidModel] = []
        slow = None
        for engine, options in engines:
            if engine.name in missing:
                continue
            try:
                variant = structs.replace(self.describe(options, weights), draft=draft)
                variant = await self._accepted_by(engine, variant)
            except InvalidModel as error:
                refusals.append(error.fresh())
                continue
            if variant.capabilities.slow_on_cpu and not self._can_use_a_card(engine):
                slow = slow or variant
            elif not slow or _is_as_capable(variant, slow):
                return variant
        if slow:
            return slow
        causes = [*map(str, refusals), *(_unavailable(*pair) for pair in missing.items())]
        named = (each.engine_to_install for each in refusals if each.engine_to_install)
        to_install = next(named, self._first_installable(missing))
        raise NotAccepted(" ".join(dict.fromkeys(causes))).fixed_by_installing(to_install)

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
            if reasons[engine.name]:
                missing.append(engine.name)
            elif self.config.python:
                return
            elif refusal := await engine.refuses_gguf(self.describe(options), planned):
                refusals.append(refusal)
            else:
                return
        cause = "No installed engine could run this model once it was converted to a GGUF."
        remedy = _unavailable(missing[0], reasons[missing[0]]) if missing else ""
        error = NeedsEngine.of(" ".join((cause, *refusals)), remedy, ["safetensors"])
        raise error.fixed_by_installing(self._first_installable(missing[:1]))

    def _first_installable(self, names: Iterable[str]) -> str | None:
        engines = (self.engines[name] for name in names)
        return next((e.name for e in engines if e.is_installable and not unsupported(e)), None)

    async def _accepted_by(self, engine: Engine, variant: Variant) -> Variant:
        if not variant.python and (self.config.isolation != "none" or engine.unavailable()):
            variant = structs.replace(variant, python=own_python(engine))
        if origin := self._isolated_origin(engine, False, variant.python):
            engine = Isolated(engine, origin)
        found = checked_capabilities(engine, await engine.inspect(variant))
        if variant.draft and not found.drafts:
            raise InvalidModel(f"The {engine.name} engine takes no `draft`.", "Remove it.")
        kinds = [device.partition(":")[0] for device in self.config.devices]
        kinds = [k for k in engine.device_kinds if k in kinds or not kinds]
        if kinds and all(kind in found.refusals for kind in kinds):
            reasons = dict.fromkeys(found.refusals[kind] for kind in kinds)
            raise InvalidModel(f"It cannot use {' or '.join(kinds)}:", " ".join(reasons))
        allowed = found.modalities & (self.modalities or found.modalities)
        found = structs.replace(found, modalities=allowed)
        if self._isolated_origin(engine, found.isolate, None):
            found = with_child(found)
        variant = structs.replace(variant, engine=engine.name, capabilities=found)
        if variant.adapters:
            return await asyncio.to_thread(with_usable_adapters, variant, self.config.adapter)
        return variant

    def _isolated_origin(self, engine: Engine, asks: bool, python: Path | None) -> str | None:
        """Return the entry point to import in a child process, if the engine is to run in one."""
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
        check_preview: Callable[[Preview], None],
        check_runnable: Callable[[PlannedGguf], None],
        *,
        fetch: bool,
        previewing: bool,
    ) -> Weights | None:
        """Get weights that an available engine reads. `reasons` says why others are unavailable."""

        def get(engines: list[Engine]) -> Weights | None:
            readable = {name for engine in engines for name in engine.formats}
            return obtain(
                source,
                readable,
                fetch=fetch,
                progress=self.progress if fetch else None,
                sha256=self.config.sha256,
                known=self._plugins.formats,
                converters=self._plugins.converters,
                check_preview=check_preview if fetch or previewing else None,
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
                fallbacks := [engine for engine in readers if engine in available]
            ) and not self._has_tag:
                return get(fallbacks)
            if isinstance(error, NeedsEngine):
                refusal = NotAccepted(error.cause, error.remedy)
                raise refusal.fixed_by_installing(error.engine_to_install) from None
            missing = [engine.name for engine in readers if reasons[engine.name]]
            remedies = error.remedy, *(_unavailable(name, reasons[name]) for name in missing)
            refusal = NotAccepted(error.cause, " ".join(remedies))
            raise refusal.fixed_by_installing(self._first_installable(missing)) from None


def _is_as_capable(variant: Variant, other: Variant) -> bool:
    offered, needed = variant.capabilities, other.capabilities
    applies_adapters = set(variant.adapters) >= set(other.adapters)
    same_input = offered.modalities >= needed.modalities
    return offered.operations >= needed.operations and same_input and applies_adapters


def _unavailable(engine: str, reason: str | None) -> str:
    return f"The {engine} engine is unavailable: {reason}"

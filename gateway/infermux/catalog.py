"""The configured variants, and finding the weights and the engine for each."""

import asyncio
import contextlib
import difflib
import functools
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import structlog
from msgspec import Struct, structs

from infermux.config.schema import Config, VariantConfig
from infermux.config.tables import child_key, convert, key_error
from infermux.core.devices import DEVICE_KINDS, Device
from infermux.core.engine import Capabilities, Engine, Variant, Weights
from infermux.core.errors import (
    ConfigError,
    InfermuxError,
    InvalidModel,
    NotAccepted,
    did_you_mean,
    quote,
)
from infermux.core.request import Modality
from infermux.hosting.server import ServerEngine
from infermux.hosting.threads import in_background
from infermux.isolation.engine import Isolated, with_child
from infermux.models.companions import with_projector
from infermux.models.formats import FORMATS, OtherFormat
from infermux.models.library import obtain
from infermux.models.on_device import FILE_FORMATS
from infermux.models.progress import Progress
from infermux.models.sources import HubSource, Source, UrlSource, parse_source
from infermux.registry import Plugins

Devices = Callable[[], Iterable[Device]]
# A look that fails slowly, as one in a child process does, is not repeated for a while.
_SLOW_LOOK_SECONDS, _RELOOK_SECONDS = 0.5, 30
log = structlog.get_logger()


class Resolved(Struct, frozen=True):
    """A variant whose weights are here, and whose engine has accepted them."""

    engine: Engine
    variant: Variant
    capabilities: Capabilities


class Entry:
    """One configured variant."""

    def __init__(
        self,
        model: str,
        config: VariantConfig,
        key: str,
        base: Path,
        plugins: Plugins,
        devices: Devices = tuple,
    ) -> None:
        self.model = model
        self.config = config
        self.resolved: Resolved | None = None
        # Why the last attempt to resolve it failed.
        self.problem: InfermuxError | None = None
        self._next_look = 0.0
        self._progress = Progress()
        self._origins = plugins.origins
        self._work: dict[bool, asyncio.Task[Resolved | None]] = {}
        engines = _candidates(config, key, plugins)
        self._source: Source | None = None
        if any(engine.formats for engine in engines):
            self._source = _source(config, key, base)
            engines = _readers(engines, self._source, key)
        self._draft = _draft_source(config, key, base)
        if config.sha256 and (self._source is None or isinstance(self._source, UrlSource)):
            raise key_error(
                f"{key}.sha256", "the gateway never sees this model's files.", "Remove it."
            )
        engines = [
            _hosted(e, config, key, plugins, devices) for e in _on_devices(engines, config, key)
        ]
        self._engines = _with_options(engines, config, key)
        self.engines = [engine for engine, _ in self._engines]

    @property
    def name(self) -> str:
        return self.config.name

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

    def variant(self, options: Struct | None = None, weights: Weights | None = None) -> Variant:
        config = self.config
        return Variant(
            model=self.model,
            name=self.name,
            source=config.source,
            weights=weights,
            chat_template=config.chat_template,
            parser=config.parser,
            modalities=self.modalities,
            task=config.task,
            env={name: str(value) for name, value in config.env.items()},
            python=Path(shutil.which(config.python) or config.python) if config.python else None,
            hang_timeout=config.hang_timeout,
            options=options or self._engines[0][1],
        )

    @property
    def fetching(self) -> bool:
        return True in self._work and not self._work[True].done()

    @property
    def download(self) -> Progress | None:
        under_way = self.fetching and self._progress.done < self._progress.total
        return self._progress if under_way else None

    async def look(self) -> Resolved | None:
        """Resolve the variant if that takes no download or conversion. A failure sets `problem`."""
        if self.resolved or time.monotonic() < self._next_look:
            return self.resolved
        with contextlib.suppress(InfermuxError):
            return await self._shared(fetch=False)
        return None

    async def resolve(self) -> Resolved:
        """Fetch and check the weights."""
        resolved = await self._shared(fetch=True)
        assert resolved
        return resolved

    async def _shared(self, *, fetch: bool) -> Resolved | None:
        """Callers share the work, and it outlives them."""
        if fetch not in self._work or self._work[fetch].done():
            task = self._work[fetch] = asyncio.create_task(self._noted(fetch=fetch))
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._work[fetch])

    async def _noted(self, *, fetch: bool) -> Resolved | None:
        began = time.monotonic()
        try:
            resolved = await self._resolve(fetch=fetch)
        except InfermuxError as error:
            self.problem = error.fresh()
            if not fetch and time.monotonic() - began > _SLOW_LOOK_SECONDS:
                self._next_look = time.monotonic() + _RELOOK_SECONDS
            raise
        except Exception as error:
            log.exception("inspection failed", model=self.model)
            cause = f"Its files could not be inspected: {quote(repr(error))}."
            self.problem = InvalidModel(cause, "Fetch them again, and see the gateway's log.")
            raise self.problem.fresh() from None
        self.problem = None if resolved else self.problem
        return resolved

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
            sha256 = self.config.sha256
            return obtain(source, readable, fetch=fetch, progress=self._progress, sha256=sha256)

        among = [engine for engine in self.engines if engine.name in reasons]
        available = [engine for engine in among if not reasons[engine.name]]
        try:
            return get([engine for engine in available if not engine.last_resort] or available)
        except OtherFormat as error:
            readers = [e for e in among if set(e.formats).intersection(error.formats)]
            # A tag asks for a quantisation, which the weights as they are would not be.
            tagged = isinstance(source, HubSource) and source.tag
            if (spare := [engine for engine in readers if engine in available]) and not tagged:
                return get(spare)
            missing = (_unavailable(e.name, why) for e in readers if (why := reasons[e.name]))
            raise NotAccepted(error.cause, " ".join((error.remedy, *missing))) from None

    def _placed(self, engine: Engine, variant: Variant, found: Capabilities) -> Resolved:
        """With a process of its own, if the engine asks for one and the config doesn't object."""
        origin = self._origins.get(engine.name)
        if found.isolate and origin and runs_in_process(engine) and not self.config.isolation:
            return Resolved(Isolated(engine, origin), variant, with_child(found))
        return Resolved(engine, variant, found)

    async def _resolve(self, *, fetch: bool) -> Resolved | None:
        try:
            return await self._resolve_among(self._engines, fetch=fetch)
        except InvalidModel:
            # The best files were of no use, and the source may hold others that are.
            tagged = isinstance(self._source, HubSource) and self._source.tag
            spare = [
                (engine, options)
                for engine, options in self._engines
                if (engine.last_resort and not tagged) or set(engine.formats) & set(FILE_FORMATS)
            ]
            if 0 < len(spare) < len(self._engines):
                with contextlib.suppress(InvalidModel):
                    return await self._resolve_among(spare, fetch=fetch)
            raise

    async def _resolve_among(
        self, engines: list[tuple[Engine, Struct]], *, fetch: bool
    ) -> Resolved | None:
        reasons = {engine.name: self.unavailable(engine) for engine, _ in engines}
        if all(reasons.values()):
            raise NotAccepted(" ".join(_unavailable(*pair) for pair in reasons.items()))
        source = self._source
        weights: Weights | None = None
        if source is not None and not isinstance(source, UrlSource):
            weights = await in_background(lambda: self._obtain(source, reasons, fetch=fetch))
            if weights is None:
                return None
            weights = await in_background(functools.partial(self._with_projector, weights))
            engines = [pair for pair in engines if weights.format in pair[0].formats]
            engines.sort(key=lambda pair: _preference(pair[0], weights.format))
        draft = None
        if small := self._draft:
            draft = await in_background(lambda: obtain(small, ["gguf"], fetch=fetch))
            if draft is None:
                return None
        refusals, missing = [], []
        for engine, options in engines:
            if reason := reasons[engine.name]:
                missing.append(_unavailable(engine.name, reason))
                continue
            variant = self.variant(options, weights)
            if draft:
                variant = structs.replace(variant, draft=structs.replace(draft, projector=None))
            try:
                found = await engine.inspect(variant)
                if draft and not found.drafts:
                    raise InvalidModel(f"The {engine.name} engine takes no `draft`.", "Remove it.")
                kinds = [device.partition(":")[0] for device in self.config.devices]
                kinds = [k for k in engine.device_kinds if k in kinds or not kinds]
                if kinds and all(kind in found.refusals for kind in kinds):
                    reasons_given = dict.fromkeys(found.refusals[kind] for kind in kinds)
                    raise InvalidModel(
                        f"It cannot use {' or '.join(kinds)}:", " ".join(reasons_given)
                    )
                allowed = found.modalities & (self.modalities or found.modalities)
                self.resolved = self._placed(
                    engine, variant, structs.replace(found, modalities=allowed)
                )
                return self.resolved
            except InvalidModel as error:
                refusals.append(str(error))
        raise NotAccepted(" ".join(dict.fromkeys(refusals + missing)))


def build_catalog(
    config: Config, plugins: Plugins, devices: Devices = tuple
) -> dict[str, list[Entry]]:
    """Each model's variants. Checks all that can be checked without touching a source."""
    try:
        kinds = {*DEVICE_KINDS, *(k for e in plugins.engines.values() for k in e.device_kinds)}
        for device in config.devices:
            if (kind := device.partition(":")[0]) not in kinds:
                key = child_key("devices", device)
                raise key_error(key, "no device is of this kind.", did_you_mean(kind, kinds))
        return {
            name: [
                Entry(name, variant, key, config.base, plugins, devices)
                for key, variant in model.variants.items()
            ]
            for name, model in config.models.items()
        }
    except ConfigError as error:
        raise ConfigError(f"{config.origin}: {error.cause}", error.remedy) from None


def _preference(engine: Engine, weights_format: str) -> tuple[bool, int, bool]:
    rank = engine.formats.index(weights_format)
    return engine.last_resort, rank, isinstance(engine, ServerEngine)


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


def _draft_source(config: VariantConfig, key: str, base: Path) -> HubSource | Path | None:
    try:
        source = parse_source(config.draft, base) if config.draft else None
        if isinstance(source, UrlSource):
            raise InvalidModel("a server cannot be a draft model.", "Give a path or a hub id.")
    except InvalidModel as error:
        raise key_error(f"{key}.draft", error.cause, error.remedy) from None
    return source


def _readers(engines: list[Engine], source: Source, key: str) -> list[Engine]:
    is_url = isinstance(source, UrlSource)
    wanted = {"url"} if is_url else set(FORMATS)
    if readers := [engine for engine in engines if wanted.intersection(engine.formats)]:
        return readers
    remedy = 'Use engine = "remote".' if is_url else 'Give a URL such as "http://host:8000/v1".'
    names = " or ".join(engine.name for engine in engines)
    raise key_error(f"{key}.source", f"the {names} engine cannot use this source.", remedy)


def _on_devices(engines: list[Engine], config: VariantConfig, key: str) -> list[Engine]:
    """The engines that run on at least one of the variant's devices."""
    known = {kind for engine in engines for kind in engine.device_kinds}
    names = " or ".join(engine.name for engine in engines)
    for name in ("devices", "device_count", "memory", "env", "python"):
        if not known and getattr(config, name):
            raise key_error(f"{key}.{name}", f"the {names} engine runs elsewhere.", "Remove it.")
    kinds = [device.partition(":")[0] for device in config.devices]
    for kind in kinds:
        if kind not in known:
            cause = f"the {names} engine does not run on {kind!r}."
            raise key_error(f"{key}.devices", cause, did_you_mean(kind, known))
    return [e for e in engines if not kinds or set(kinds).intersection(e.device_kinds)]


def runs_in_process(engine: Engine) -> bool:
    return bool(engine.device_kinds) and not isinstance(engine, ServerEngine | Isolated)


def _hosted(
    engine: Engine, config: VariantConfig, key: str, plugins: Plugins, devices: Devices
) -> Engine:
    """The engine, in a child process if the variant needs one."""
    needs_one = bool(config.env or config.python)
    if not runs_in_process(engine) or not (needs_one or config.isolation == "process"):
        return engine
    if config.isolation == "none":
        cause = "`env` and `python` apply only to a process of its own."
        raise key_error(f"{key}.isolation", cause, "Remove them, or this key.")
    if engine.name not in plugins.origins:
        cause = f"another process cannot import the {engine.name} engine."
        raise key_error(f"{key}.isolation", cause, "Install its plugin, or pass it as a module.")
    return Isolated(engine, plugins.origins[engine.name], devices)


def _with_options(
    engines: list[Engine], config: VariantConfig, key: str
) -> list[tuple[Engine, Struct]]:
    """The engines that accept the variant's options, each with its own reading of them."""
    accepted, errors = [], []
    for engine in engines:
        try:
            accepted.append((engine, convert(config.options, engine.options, f"{key}.options")))
        except ConfigError as error:
            known = engine.options.__struct_fields__
            unknown = set(config.options) - set(known)
            strange = [name for name in unknown if not difflib.get_close_matches(name, known)]
            errors.append(((len(strange), len(unknown)), error))
    if not accepted:
        raise min(errors, key=lambda pair: pair[0])[1]
    return accepted

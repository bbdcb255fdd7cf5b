"""The engines that a variant's config allows, as far as is known without reading its source."""

import difflib
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Struct

from infermux.config.schema import VariantConfig
from infermux.config.tables import convert, key_error
from infermux.core.devices import Device
from infermux.core.engine import Engine
from infermux.core.errors import ConfigError, InvalidModel, did_you_mean
from infermux.isolation.engine import Isolated
from infermux.registry import Plugins
from infermux.weights.sources.source import HubSource, Source, UrlSource, parse_source

Devices = Callable[[], Iterable[Device]]


class Candidates(Struct, frozen=True):
    # Each engine, with the variant's options parsed into that engine's options type.
    engines: list[tuple[Engine, Struct]]
    # None if the engine reads `source` itself.
    source: Source | None
    draft: HubSource | Path | None


def candidates_for(
    config: VariantConfig, key: str, base: Path, plugins: Plugins, devices: Devices
) -> Candidates:
    """Check a variant's config. `key` is its dotted key in the file, for any `ConfigError`."""
    _check_names(config, key, plugins)
    engines, source = _engines(config, key, plugins), None
    if any(engine.formats for engine in engines):
        if not config.source:
            remedy = 'Give a path, a URL or an "org/name" hub id.'
            raise key_error(f"{key}.source", "this key is required.", remedy)
        source = _parse_source(config.source, f"{key}.source", base, plugins)
        engines = _readers(engines, source, key, plugins)
    draft = _parse_source(config.draft, f"{key}.draft", base, plugins) if config.draft else None
    if isinstance(draft, UrlSource):
        remedy = "Give a path or a hub id."
        raise key_error(f"{key}.draft", "a server cannot be a draft model.", remedy)
    if config.sha256 and (source is None or isinstance(source, UrlSource)):
        raise key_error(f"{key}.sha256", "the gateway never sees this model's files.", "Remove it.")
    engines = _on_devices(engines, config, key)
    engines = [_isolated_if_needed(engine, config, key, plugins, devices) for engine in engines]
    return Candidates(_with_options(engines, config, key), source, draft)


def _check_names(config: VariantConfig, key: str, plugins: Plugins) -> None:
    syntaxes = [syntax.name for syntax in plugins.tool_syntaxes]
    if config.parser is not None and config.parser not in syntaxes:
        remedy = did_you_mean(config.parser, syntaxes)
        raise key_error(f"{key}.parser", "there is no such tool syntax.", remedy)
    if config.task is not None and config.task not in plugins.operations:
        remedy = did_you_mean(config.task, plugins.operations)
        raise key_error(f"{key}.task", f"unknown value {config.task!r}.", remedy)


def _engines(config: VariantConfig, key: str, plugins: Plugins) -> list[Engine]:
    name = config.engine
    if name is None:
        if engines := [engine for engine in plugins.engines.values() if engine.formats]:
            return engines
        raise key_error(key, "no installed engine is chosen by format.", "Name its `engine`.")
    if name in plugins.engines:
        return [plugins.engines[name]]
    if name in plugins.broken:
        cause = f"the plugin {name!r} did not load ({plugins.broken[name]})."
        raise key_error(f"{key}.engine", cause, "Repair or reinstall it.")
    remedy = did_you_mean(name, plugins.engines)
    raise key_error(f"{key}.engine", f"no engine is named {name!r}.", remedy)


def _parse_source(text: str, key: str, base: Path, plugins: Plugins) -> Source:
    try:
        return parse_source(text, base, plugins.formats)
    except InvalidModel as error:
        raise key_error(key, error.cause, error.remedy) from None


def _readers(engines: list[Engine], source: Source, key: str, plugins: Plugins) -> list[Engine]:
    is_url = isinstance(source, UrlSource)
    wanted = {"url"} if is_url else {each.name for each in plugins.formats}
    if readers := [engine for engine in engines if wanted.intersection(engine.formats)]:
        return readers
    remedy = 'Use engine = "remote".' if is_url else 'Give a URL such as "http://host:8000/v1".'
    names = " or ".join(engine.name for engine in engines)
    raise key_error(f"{key}.source", f"the {names} engine cannot use this source.", remedy)


def _on_devices(engines: list[Engine], config: VariantConfig, key: str) -> list[Engine]:
    """Return the engines that run on at least one of the variant's devices."""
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


def _isolated_if_needed(
    engine: Engine, config: VariantConfig, key: str, plugins: Plugins, devices: Devices
) -> Engine:
    needs_process = bool(config.env or config.python)
    if engine.hosting != "thread" or not (needs_process or config.isolation == "process"):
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
    """Return the engines that accept the options. If none does, raise the nearest one's error."""
    accepted, errors = [], []
    for engine in engines:
        try:
            accepted.append((engine, convert(config.options, engine.options, f"{key}.options")))
        except ConfigError as error:
            known = engine.options.__struct_fields__
            unknown = set(config.options) - set(known)
            unlike_any = [name for name in unknown if not difflib.get_close_matches(name, known)]
            errors.append(((len(unlike_any), len(unknown)), error))
    if not accepted:
        raise min(errors, key=lambda pair: pair[0])[1]
    return accepted

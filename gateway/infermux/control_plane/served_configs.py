"""The configs that have been served from this home, whose weights must not be pruned."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
from msgspec import Struct

from infermux.config.load import ANY_HOST, literal, load_config, parse_config
from infermux.config.schema import Config
from infermux.core.errors import ConfigError, InvalidModel
from infermux.core.json_store import JsonStore
from infermux.core.paths import state_dir
from infermux.weights.sources.source import UrlSource, parse_source

VERSION = 1


class ServedConfig(Struct, frozen=True):
    # None for the built-in config, or sources on the command line.
    path: str | None
    # The folder that the config's relative paths start from.
    base: str
    # Each variant's keys that name weights, for when the file cannot be read.
    variants: list[dict[str, str]]
    # The process that last served the config.
    pid: int
    started: float


def note_served(config: Config) -> None:
    """Save which weights a config names, in a file of its own that no other gateway overwrites."""
    variants = [
        {key: value for key in ("source", "draft", "projector") if (value := getattr(variant, key))}
        for model in config.models.values()
        for variant in model.variants.values()
        # A server's URL may hold a password.
        if variant.source
        and variant.engine != "remote"
        and not _may_be_url(variant.source, config.base)
    ]
    path, process = str(config.path) if config.path else None, psutil.Process()
    name = hashlib.sha256(os.fsencode(path or repr(variants))).hexdigest()[:16]
    if path or variants:
        served = ServedConfig(path, str(config.base), variants, process.pid, process.create_time())
        _store(state_dir("served", f"{name}.json")).put("config", served)


def other_configs(own: Path | None) -> Iterator[Config]:
    """Yield each other config as its file is now, and as served if it is running or unreadable."""
    for file in sorted(state_dir("served").glob("*.json")):
        served = _store(file).entries.get("config")
        if served is None or (own and served.path == str(own)):
            continue
        is_needed = _is_running(served)
        if served.path and os.path.lexists(served.path):
            try:
                yield load_config(Path(served.path), ANY_HOST)
            except ConfigError:
                is_needed = True
        if is_needed:
            models = {f"model {at + 1}": literal(one) for at, one in enumerate(served.variants)}
            origin = served.path or "a running gateway"
            yield parse_config({"models": models}, origin, Path(served.base))


def _may_be_url(source: str, base: Path) -> bool:
    with contextlib.suppress(InvalidModel):
        return isinstance(parse_source(source, base), UrlSource)
    return True


def _is_running(served: ServedConfig) -> bool:
    with contextlib.suppress(psutil.Error):
        # psutil derives the start time from the wall clock, which may have been set since.
        return abs(psutil.Process(served.pid).create_time() - served.started) < 60
    return False


def _store(file: Path) -> JsonStore[ServedConfig]:
    return JsonStore(file, VERSION, "served", ServedConfig)

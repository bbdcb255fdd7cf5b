"""Memory footprints that have been measured, kept between runs."""

import functools
from importlib import resources
from typing import NamedTuple

import msgspec
from msgspec import Struct, structs

from infermux.core.engine import Engine
from infermux.core.json_store import JsonStore, hash_key
from infermux.core.paths import state_dir
from infermux.core.variant import Variant
from infermux.scheduling.state import LoadSpec

# Version 2 changed only how keys are made. A file keeps its version 1 keys, which are still read.
VERSION = 2


class VariantKey(NamedTuple):
    """A hash of all that decides a variant's footprint, except the context, which is linear."""

    current: str
    # What version 1 of the stored formats called the same variant.
    v1: str


class _V1Engine(Struct):
    """The Python names of a built-in engine that version 1 hashed into its keys."""

    engine_class: str
    options: list[str]


class Measurements:
    """Footprints without the KV cache, by variant and then by kind of device. The methods block."""

    def __init__(self) -> None:
        self._store = JsonStore(state_dir("measurements.json"), VERSION, "sizes", dict[str, int])

    def get(self, key: VariantKey) -> dict[str, int]:
        entries = self._store.entries
        return entries.get(key.v1, {}) | entries.get(key.current, {})

    def put(self, key: VariantKey, bytes_by_kind: dict[str, int]) -> None:
        self._store.put(key.current, bytes_by_kind)


def variant_key(variant: Variant, engine: Engine, spec: LoadSpec) -> VariantKey:
    """Hash a variant. `engine` must be the one that opens it: an `Isolated`, if it is isolated."""
    files = [str(file) for file in variant.weights.files] if variant.weights else []
    model = spec.engine, variant.source, files, spec.slots, spec.memory.fixed
    process = variant.python, variant.task, spec.memory.host
    options = structs.asdict(variant.options)
    # Options at their defaults are left out, so that a new option keeps the measurements.
    changed = sorted(
        (field.name, repr(options[field.name]))
        for field in structs.fields(variant.options)
        if options[field.name] != _default_of(field)
    )
    current = repr((model, engine.hosting, process, changed))

    engine_class, v1_options = type(engine).__name__, repr(variant.options)
    if v1 := _v1_engines().get(engine.name):
        engine_class = v1.engine_class
        values = ", ".join(f"{name}={options.get(name)!r}" for name in v1.options)
        v1_options = f"Options({values})"
    if engine.hosting == "child":
        engine_class = "Isolated"
    v1_text = f"({model}, {(engine_class, *process)}, {v1_options})"
    return VariantKey(hash_key(current), hash_key(v1_text))


def _default_of(field: structs.FieldInfo) -> object:
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


@functools.cache
def _v1_engines() -> dict[str, _V1Engine]:
    table = resources.files(__package__).joinpath("v1_engines.json").read_bytes()
    return msgspec.json.decode(table, type=dict[str, _V1Engine])

"""Memory footprints that have been measured, kept between runs."""

import hashlib

from infermux.core.engine import Engine, Variant
from infermux.core.json_store import JsonStore
from infermux.core.paths import state_dir
from infermux.scheduling.state import LoadSpec

VERSION = 1


def measurements() -> JsonStore[dict[str, int]]:
    """Bytes, without the context, by variant key and then by kind of device."""
    return JsonStore(state_dir("measurements.json"), VERSION, "sizes", dict[str, int])


def variant_key(variant: Variant, engine: Engine, spec: LoadSpec) -> str:
    """Changes with anything that changes the footprint, but for the context, which is linear."""
    files = variant.weights.files if variant.weights else ()
    facts = (spec.engine, variant.source, [str(f) for f in files], spec.slots, spec.memory.fixed)
    hosting = type(engine).__name__, variant.python, variant.task, spec.memory.host
    return hashlib.sha256(repr((facts, hosting, variant.options)).encode()).hexdigest()[:32]

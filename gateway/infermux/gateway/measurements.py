"""Memory footprints that have been measured, kept between runs."""

import hashlib

from infermux.catalog import Resolved
from infermux.core.paths import state_dir
from infermux.gateway.stored import Stored
from infermux.scheduling.state import Shape

VERSION = 1


def measurements() -> Stored[dict[str, int]]:
    """Bytes, without the context, by variant key and then by kind of device."""
    return Stored(state_dir("measurements.json"), VERSION, "sizes", dict[str, int])


def variant_key(resolved: Resolved, shape: Shape) -> str:
    """Changes with anything that changes the footprint, but for the context, which is linear."""
    variant = resolved.variant
    files = variant.weights.files if variant.weights else ()
    facts = (shape.engine, variant.source, [str(f) for f in files], shape.slots, shape.memory.fixed)
    hosting = type(resolved.engine).__name__, variant.python, variant.task, shape.memory.host
    return hashlib.sha256(repr((facts, hosting, variant.options)).encode()).hexdigest()[:32]

"""What a gateway was doing when it wrote each stored file, and does again to read it."""

import contextlib
import hashlib
import os
import shutil
from types import SimpleNamespace

from msgspec import structs

from infermux.fleet.measurements import VariantKey, variant_key
from infermux.isolation.engine import Isolated
from infermux.registry import Plugins
from infermux.sdk import (
    Build,
    Capabilities,
    Device,
    Finish,
    MemoryEstimate,
    SnapshotBudget,
    Snapshots,
    Usage,
    Variant,
    Weights,
)
from infermux.testing import ScriptedEngine, ScriptedProbe, run_gateway

GIB = 2**30
CPU = Device(id="cpu", memory=64 * GIB, cores=8)
TOKENS, STATE = list(range(1000, 1200)), bytes(range(256))
SETTINGS, ON_DISK = ("engine", 1), SnapshotBudget(disk=2**20)
CARD = Device(id="cuda:0", memory=24 * GIB, used=0)
BUILD = Build(engine="scripted", label="Scripted", kinds=("cpu",), pip=("scripted==1",))
VARIANT_KEY = VariantKey(current="current", v1="variant")
MODIFIED = 1_700_000_000 * 10**9


@contextlib.contextmanager
def box(loading=()):
    """One model with no files, so that no key depends on a path, beside a CPU and a card."""
    probe = ScriptedProbe(CPU, CARD)
    engine = ScriptedEngine(
        capabilities=Capabilities(memory=MemoryEstimate(fixed=4 * GIB, measurable=True)),
        device_kinds=("cuda", "cpu"),
        loading=loading,
    )
    config = {"models": {"m": {"engine": "scripted"}}}
    with run_gateway(config, [engine, probe], installed=False) as gateway:
        yield gateway, engine, probe


@contextlib.contextmanager
def with_a_key():
    """A gateway whose requests have the key `k`. Its admin's key is `a`."""
    reply = "Hi.", Finish("stop", Usage(6, 4, cached=2, reasoning=1))
    engine = ScriptedEngine(reply, capabilities=Capabilities(salts_cache=True))
    model = {"engine": "scripted", "price": {"output": 250_000}}
    config = {"server": {"api_keys": ["k"], "admin_keys": ["a"]}, "models": {"m": model}}
    with run_gateway(config, [engine, ScriptedProbe(CPU)], installed=False) as gateway:
        gateway.http.headers["authorization"] = "Bearer k"
        yield gateway, engine


def cache_salt():
    """The one that an engine is given for a key's request."""
    with with_a_key() as (gateway, engine):
        gateway.chat().raise_for_status()
    return engine.requests[0].cache_salt


def default_variant_key(name):
    """The key of a variant with an engine's default options. `name` may begin with "isolated "."""
    engine = Plugins().engines[name.removeprefix("isolated ")]
    required = [field.name for field in structs.fields(engine.options) if field.required]
    options = engine.options(**dict.fromkeys(required))
    variant = Variant(model="m", name="v", source="s", options=options)
    spec = SimpleNamespace(engine=engine.name, slots=4, memory=MemoryEstimate(fixed=5, host=6))
    return variant_key(variant, engine if name == engine.name else Isolated(engine, ""), spec)


def dated_copy(source, target):
    shutil.copytree(source, target)
    for file in target.iterdir():
        os.utime(file, ns=(MODIFIED, MODIFIED))
    return target


def snapshots_of(file):
    weights = Weights(format="safetensors", path=file.parent, files=(file,), immutable=True)
    return Snapshots().for_model(weights, SETTINGS, ON_DISK)


# Two names hold a hash of the model's path, so version 1's rule for each is written out here.


def snapshot_name(file):
    facts = [(str(file.resolve()), file.stat().st_size, MODIFIED)], SETTINGS
    return f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}-0123456789abcdef.state"


def converted_name(folder):
    facts = (repr((str(f), f.stat().st_size, MODIFIED)) for f in sorted(folder.iterdir()))
    return f"{folder.name}-{hashlib.sha256(''.join(facts).encode()).hexdigest()[:16]}-Q8_0.gguf"


@contextlib.contextmanager
def reading(source, weights_format):
    """A gateway whose only engine reads one format."""
    engine, config = ScriptedEngine(), {"models": {"m": {"source": str(source)}}}
    engine.formats = (weights_format,)
    with run_gateway(config, [engine, ScriptedProbe(CPU)], installed=False) as gateway:
        yield gateway, engine

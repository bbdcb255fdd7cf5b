"""Write down what the installed release offers and stores.

    python -m tests.compatibility.record NAME

Run it once for each release, on that release's commit.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace
from safetensors.numpy import save_file

from infermux.config.load import parse_config
from infermux.control_plane.served_configs import note_served
from infermux.core.builds import Installation
from infermux.fleet.shortfalls import Shortfalls
from infermux.registry import Plugins
from infermux.sdk import byte_alphabet
from infermux.testing import wait_until
from infermux.weights.sources.fetched import note_fetched
from tests.assets import ROOT
from tests.compatibility import scenes, surface

RELEASES = Path(__file__).parent / "releases"
_TUNE = """
from infermux.config.load import parse_config
from infermux.catalog.tuning import Winner, tuning, tuning_key
config = parse_config({"models": {"m": {"engine": "scripted"}}})
(variant,) = config.models["m"].variants.values()
assert tuning().put(tuning_key(config, variant), Winner("scripted", "cpu", 3))
"""


def write_source(folder):
    """The smallest Llama that can be converted."""
    folder.mkdir()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 257}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]} | sizes))
    vocabulary = {token: n for n, token in enumerate([*byte_alphabet(), "ab"])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": ["a b"]}
    tokenizer = {"pre_tokenizer": {"type": "ByteLevel"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    square = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    shapes = {f"layers.0.{name}": (32, 32) for name in square} | {"embed_tokens": (257, 32)}
    shapes |= {f"layers.0.{x}_layernorm": (32,) for x in ("input", "post_attention")} | {
        "norm": (32,)
    }
    random = np.random.default_rng(0)
    tensors = {f"model.{k}.weight": random.normal(size=v).astype("f2") for k, v in shapes.items()}
    save_file(tensors, folder / "model.safetensors")


def record_database(home, target):
    with scenes.with_a_key() as (gateway, _):
        made = gateway.http.post("/v1/responses", json={"input": "One."}).raise_for_status()
    (target / "response-id.txt").write_text(made.json()["id"])
    shutil.copyfile(home / "state/database/state.sqlite", target / "state.sqlite")


def record_served_config(home, target):
    """Its file cannot be read, so only the record says which weights it uses."""
    config = parse_config({"models": {"m": {"source": "org/tiny:Q8_0"}}}, base=Path())
    note_served(replace(config, path=Path("served.toml"), base=Path()))
    (file,) = (home / "state/served").glob("*.json")
    shutil.copyfile(file, target / "served.json")


def record_state(home, target):
    def loading(_):
        shutil.copytree(home / "state/loading", target / "loading")
        probe.devices[1] = replace(probe.devices[1], used=9 * scenes.GIB)
        return ()

    with scenes.box(loading) as (gateway, _, probe):
        gateway.chat().raise_for_status()
        wait_until((home / "state/measurements.json").exists)
    subprocess.run([sys.executable, "-c", _TUNE], check=True)
    Shortfalls().note(scenes.VARIANT_KEY, scenes.CARD, 20 * scenes.GIB)
    (target / "cache-salt.txt").write_text(scenes.cache_salt())
    shutil.copytree(home / "state/cache-secret", target / "cache-secret")
    for name in ("measurements.json", "tuning.json", "shortfalls.json"):
        shutil.copyfile(home / "state" / name, target / name)


def record_cache(home, target):
    write_source(target / "tiny")
    source = scenes.dated_copy(target / "tiny", home / "tiny")
    with scenes.reading(source, "gguf") as (gateway, _):
        gateway.chat().raise_for_status()
    converted = home / "cache/converted/v1" / scenes.converted_name(source)
    shutil.copyfile(converted, target / "converted.gguf")

    def fill(buffer):
        buffer[:] = scenes.STATE

    scenes.snapshots_of(source / "model.safetensors").save(
        scenes.TOKENS, 7, len(scenes.STATE), fill
    )
    shutil.copyfile(next(home.glob("cache/snapshots/v1/*.state")), target / "snapshot.state")
    # A relative path means the same wherever the tests run.
    with contextlib.chdir(source):
        note_fetched("org/tiny", [Path("model.safetensors")])
    shutil.copyfile(home / "state/fetched.json", target / "fetched.json")


def record_installation(target):
    (target / "installed.json").write_bytes(msgspec.json.encode(Installation(scenes.BUILD, "env")))


def write_table(file, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(entries.items()))
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(name):
    target = RELEASES / name
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as home:
        os.environ["INFERMUX_HOME"] = home
        record_served_config(Path(home), target)
        record_database(Path(home), target)
        for part, describe in surface.PARTS.items():
            found = surface.documented(describe(), ROOT) if part == "python_names" else describe()
            write_table(target / f"{part}.json", found)
        engines = (*Plugins().engines, "isolated llamacpp")
        keys = {engine: scenes.default_variant_key(engine).current for engine in engines}
        write_table(target / "variant_keys.json", keys)
        record_state(Path(home), target)
        record_cache(Path(home), target)
        record_installation(target)


if __name__ == "__main__":
    main(sys.argv[1])

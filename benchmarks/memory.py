"""Each test model's estimated memory beside its real footprint, and memory over 20 swaps.

Run it with `make bench`.
"""

import contextlib
import json
import random
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests import assets
from tests.assets import llama_cpp
from tests.support import QUESTION, serving, text_of

MIB = 2**20
CONTEXT = 2048
SWAP_BUDGET = 700 * MIB
# OpenVINO's memory grows with the number of different lengths that it has prefilled.
PROMPTS = {"openvino": 200, "llamacpp": 20}
MODELS = {
    "SmolLM2 GGUF, llamacpp": ("llamacpp", assets.smol_gguf),
    "SmolLM2 GGUF, openvino": ("openvino", assets.smol_gguf),
    "SmolLM2 IR, openvino": ("openvino", assets.smol_ir),
    "tiny Gemma 4 GGUF, llamacpp": ("llamacpp", assets.tiny_gemma_gguf),
    "tiny Gemma 4 IR, openvino": ("openvino", assets.tiny_gemma_ir),
}


@contextlib.contextmanager
def fresh_gateway(config):
    """A gateway process that remembers no measurement, and a way to read its resident memory."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "config.toml").write_text(config)
        llama_cpp.install_into(home)
        options = {"env": {"INFERMUX_HOME": home}, "stderr": subprocess.DEVNULL}
        with serving("--config", Path(home, "config.toml"), **options) as (gateway, process):
            yield gateway, lambda: psutil.Process(process.pid).memory_info().rss


def table(name, engine, source, context=CONTEXT):
    source = json.dumps(str(source))
    keys = f'engine = "{engine}", source = {source}, context = {context}, devices = "cpu"'
    return f"models.{name} = {{ {keys} }}\n"


def estimate_and_footprint(engine, source):
    """The estimate, the reservation after one reply, and how much the process grows in use."""
    # Snapshots have a budget of their own, so they go straight to disk.
    config = "snapshots.memory = 0\n" + table("m", engine, source)
    with fresh_gateway(config) as (gateway, resident):
        estimate = gateway.http.post("/admin/explain", json={"model": "m"}).json()["memory"]["cpu"]
        before = resident()
        chance = random.Random(0)
        for words in (*(chance.randrange(1, 230) for _ in range(PROMPTS[engine])), CONTEXT - 100):
            text_of(gateway.chat(f"{chance.random()} " + "word " * words, max_tokens=4))
        (instance,) = gateway.http.get("/admin/ps").json()["instances"]
        return estimate, instance["memory"]["cpu"], resident() - before


def swap(count):
    """Two clients for each engine, with room for one model, until there have been `count` swaps.

    Returns the resident memory during the replies of OpenVINO's instances, by the swaps so far,
    and each model's replies.
    """
    config = f"devices.cpu.memory = {SWAP_BUDGET}\nserver.swap_grace = 0.2\n"
    config += table("a", "openvino", assets.smol_ir(), 512)
    config += table("b", "llamacpp", assets.smol_gguf(), 8192)
    with fresh_gateway(config) as (gateway, resident), ThreadPoolExecutor(4) as pool:
        sizes, replies, failed = {}, {"a": [], "b": []}, threading.Event()

        def ask(model, swaps):
            with gateway.stream(QUESTION, model=model, temperature=0, max_tokens=8) as chunks:
                text = ""
                for chunk in chunks:
                    text += chunk["choices"][0]["delta"].get("content", "")
                    if model == "a":
                        sizes[swaps] = max(sizes.get(swaps, 0), resident())
            replies[model].append(text)
            # This lists instances that are loading or stopping too, which hold memory as well.
            instances = gateway.http.get("/admin/ps").json()["instances"]
            assert len(instances) <= 1, instances

        def client(model):
            try:
                while (swaps := gateway.metric("model_unloads_total", reason="evicted")) < count:
                    if failed.is_set():
                        return
                    ask(model, swaps)
            except BaseException:
                failed.set()
                raise

        list(pool.map(client, "abab"))
    return [sizes[swaps] for swaps in sorted(sizes)], replies


def main():
    print("| Model | Estimate, MiB | Reserved, MiB | Footprint, MiB |\n|---|---|---|---|")
    for name, (engine, source) in MODELS.items():
        sizes = estimate_and_footprint(engine, source())
        print(f"| {name} |", *(f"{size // MIB} |" for size in sizes), flush=True)
    sizes, replies = swap(20)
    count = sum(map(len, replies.values()))
    print(f"\n20 swaps, {count} replies. Resident MiB: {[size // MIB for size in sizes]}")


if __name__ == "__main__":
    main()

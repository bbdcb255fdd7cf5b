"""Embedding beside sentence-transformers and Ollama, and how soon speech begins."""

import json
import random
import re
import statistics
import time
from pydoc_data.topics import topics

import httpx
import numpy as np

from benchmarks import peers
from benchmarks.tables import print_table
from tests import assets

PASSAGES, RUNS, MIB = 2000, 3, 2**20


def passages(seed):
    """Of 20 to 120 words each, from Python's own manual."""
    words = [w for w in " ".join(topics.values()).split() if re.fullmatch(r"[A-Za-z,.]+", w)]
    chance = random.Random(seed)
    starts = (chance.randrange(len(words) - 120) for _ in range(PASSAGES))
    return [" ".join(words[start : start + chance.randint(20, 120)]) for start in starts]


def embed(server, texts):
    """The seconds that one request takes, and its vectors."""
    began, body = time.perf_counter(), {"model": "a", "input": texts}
    reply = httpx.post(f"{server.url}/v1/embeddings", json=body, timeout=900, trust_env=False)
    vectors = [item["embedding"] for item in reply.raise_for_status().json()["data"]]
    return time.perf_counter() - began, vectors


def resident(server):
    return sum(process.memory_info().rss for process in server.tree()) / MIB


def embedding():
    texts = passages(0)
    job = {"model": str(assets.from_hub(assets.MINILM)), "texts": texts, "timed": True}
    runs = {
        "sentence-transformers": assets.sentence_transformers("run", input=json.dumps([job] * RUNS))
    }
    memory = {}
    for name, *server in (
        ("Ollama", peers.ollama, assets.minilm_gguf(), {}),
        ("infermux, INT8", peers.infermux_source, f"{assets.MINILM}:INT8"),
        ("infermux", peers.infermux_source, assets.MINILM),
    ):
        with peers.started(*server) as running:
            embed(running, texts[:64])
            runs[name] = []
            for seed in range(10 if name == "infermux" else RUNS):
                runs[name].append(embed(running, texts if seed < RUNS else passages(seed)))
                if name == "infermux":
                    memory[f"{(seed + 1) * PASSAGES:,}"] = resident(running)
    rates = {
        n: PASSAGES / statistics.median(s for s, _ in found[:RUNS]) for n, found in runs.items()
    }
    exact, rows = np.array(runs["sentence-transformers"][0][1]), {}
    for name, rate in rates.items():
        cosines = (np.array(runs[name][0][1]) * exact).sum(axis=1)
        rows[name] = {"Passages/s": rate, "Ratio": rate / rates["sentence-transformers"]}
        rows[name] |= {"Least cosine": cosines.min(), "Mean cosine": cosines.mean()}
    print_table(rows)
    print_table({"Resident MiB, by passages embedded": memory})


def speech():
    text = " ".join(
        f"On day {day} of the voyage, the wind turned west, and the crew took in the sails."
        for day in range(1, 31)
    )

    def spoken(server, text):
        began, body = time.perf_counter(), {"input": text}
        url = f"{server.url}/v1/audio/speech"
        with httpx.stream("POST", url, json=body, timeout=900, trust_env=False) as response:
            moments = [
                time.perf_counter() - began for _ in response.raise_for_status().iter_bytes()
            ]
        return moments[0], moments[-1]

    with peers.started(peers.infermux_source, assets.VOICE) as server:
        spoken(server, "Hello.")
        first, whole = np.median([spoken(server, text) for _ in range(RUNS)], axis=0)
        row = {"First audio, s": first, "Whole, s": whole, "Ratio": first / whole}
        print_table({"30 sentences": row | {"Resident MiB": resident(server)}})


if __name__ == "__main__":
    speech()
    embedding()

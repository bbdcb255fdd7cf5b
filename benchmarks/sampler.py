"""What choosing a token costs on Gemma's vocabulary, beside an argmax."""

import asyncio
import statistics
import timeit

import numpy as np

from benchmarks.tables import print_table
from infermux.sdk import Job, Sampler, Sampling

WORDS, PROMPT = 262_144, 20_000
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.1}
SETTINGS = {
    "Temperature 1": {},
    "top_p 0.95, at temperature 0.7": {"temperature": 0.7, "top_p": 0.95},
    "top_p 0.5": {"top_p": 0.5},
    "top_k 64, top_p 0.95": {"top_k": 64, "top_p": 0.95},
    "min_p 0.05": {"min_p": 0.05},
    "top_p 0.95 and three penalties": {"top_p": 0.95, **PENALTIES},
}


def milliseconds(work):
    """A top_p may take several draws, so each timing is of many tokens."""
    return statistics.median(timeit.repeat(work, number=50, repeat=9)) * 1000 / 50


async def main():
    random, rows = np.random.default_rng(0), {}
    logits = random.normal(0, 3, WORDS).astype(np.float32)
    prompt = random.integers(WORDS, size=PROMPT).tolist()
    for name, settings in SETTINGS.items():
        sampler = Sampler(Job(tokens=prompt, max_tokens=1, sampling=Sampling(**settings)))
        ours = milliseconds(lambda sampler=sampler: sampler.sample(logits))
        rows[name] = {"A token, ms": ours, "Times an argmax": ours / milliseconds(logits.argmax)}
    print_table(rows)


if __name__ == "__main__":
    asyncio.run(main())

"""What a coding agent waits for, on servers that have room for one model, beside our peers.

Run it with `make bench`, or name some of the servers. Each run starts the server afresh, and the
servers take turns, so that a slow spell of the machine falls on all of them. `--large` takes
SmolLM3-3B as Q4_K_M, without thinking, and samples as people do.
"""

import argparse
import functools
import itertools
import json
import os
import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks import peers
from benchmarks.chart import bar_chart
from benchmarks.tables import print_table
from tests import assets
from tests.assets import llama_cpp

RUNS = int(os.environ.get("RUNS", "3"))
NGRAMS = (
    "--spec-type",
    "ngram-simple",
    "--spec-ngram-simple-size-n",
    3,
    "--spec-ngram-simple-size-m",
    8,
)
# Each peer has its defaults, and then the documented settings that suit some of this workload.
SERVERS = {
    "infermux, llamacpp": (peers.infermux_engine, "llamacpp"),
    "infermux, openvino": (peers.infermux_engine, "openvino"),
    "Ollama": (peers.ollama, {"OLLAMA_NUM_PARALLEL": "1"}),
    "Ollama, tuned": (peers.ollama, {"OLLAMA_NUM_PARALLEL": "4", "OLLAMA_FLASH_ATTENTION": "1"}),
    "llama-server": (peers.llama_server,),
    "llama-server, tuned": (peers.llama_server, *NGRAMS),
}
GREEDY, USUAL = {"temperature": 0}, {"temperature": 0.7, "top_p": 0.95, "seed": 1}
# llama-server closes a connection after a stream, without saying so.
ONCE = {"connection": "close"}
# About 2,500 tokens.
LIBRARY = "".join(f"def scale_{n}(value):\n    return value * {n} + offset\n\n" for n in range(130))
# About 1,100 tokens.
SHIFTS = "".join(f"def shift_{n}(value):\n    return value + {n} * step\n\n" for n in range(60))
SETTINGS = """def load_settings(path):
    with open(path) as handle:
        lines = handle.read().splitlines()
    settings = {}
    for line in lines:
        if not line or line.startswith("#"):
            continue
        key, value = line.split("=", 1)
        settings[key.strip()] = value.strip()
    return settings
"""


class Reply(NamedTuple):
    text: str
    tokens: int
    first_token: float
    seconds: float
    # The tokens of the prompt that were not cached.
    prefilled: int
    # The longest wait between two pieces of its text, in seconds.
    longest_pause: float = 0

    @property
    def rate(self):
        return (self.tokens - 1) / (self.seconds - self.first_token)


def ask(http, turns, tokens, model="a", **fields):
    """`turns` are texts, or messages."""
    messages = [{"role": "user", "content": t} if isinstance(t, str) else t for t in turns]
    body = {"model": model, "messages": messages, "max_tokens": tokens, **GREEDY, **fields}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began, first, pieces, usage, moments = time.perf_counter(), None, [], {}, []
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            chunk = json.loads(line[6:]) if line.startswith("data: {") else {"choices": []}
            usage = chunk.get("usage") or usage
            if text := "".join(choice["delta"].get("content") or "" for choice in chunk["choices"]):
                first = first or time.perf_counter() - began
                pieces.append(text)
                moments.append(time.perf_counter())
    count = usage.get("completion_tokens", len(pieces))
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    prefilled = usage.get("prompt_tokens", 0) - cached
    pause = max((later - earlier for earlier, later in itertools.pairwise(moments)), default=0)
    return Reply("".join(pieces), count, first, time.perf_counter() - began, prefilled, pause)


def one_day(http, sampling):
    say = functools.partial(ask, http, **sampling)
    found = {"Cold start, s": say(["Say hello."], 4).first_token}
    turns = [
        {"role": "system", "content": f"You review this code.\n{LIBRARY}"},
        "What does scale_3 do?",
    ]
    for name in ("First turn, s", "Next turn, s", "After a swap, s"):
        if "swap" in name:
            say(["Say hello."], 4, model="b")
        reply = say(turns, 12)
        found[name] = reply.first_token
        turns += [{"role": "assistant", "content": reply.text}, f"And scale_{len(turns)}?"]
    found["Prose, tok/s"] = say(["Write a long story about a lighthouse."], 96).rate
    edit = f"Repeat this code exactly.\n```python\n{SETTINGS}```"
    found["Code edit, tok/s"] = say([edit], 96).rate
    stories = [
        f"Write a long story about a {thing}." for thing in ("fox", "ship", "clock", "river")
    ]
    with ThreadPoolExecutor(4) as pool:
        began = time.perf_counter()
        tokens = sum(pool.map(lambda story: say([story], 96).tokens, stories))
    return found | {"Four at once, tok/s": tokens / (time.perf_counter() - began)}


def with_sub_agents(http, sampling):
    say = functools.partial(ask, http, **sampling)
    say(["Say hello."], 4)
    edits = [
        [f"Repeat this code exactly.\n```python\n{SETTINGS.replace('settings', word)}```"]
        for word in ("options", "values", "entries", "fields")
    ]
    system = {"role": "system", "content": f"You review this code.\n{SHIFTS}"}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda turns: say(turns, 1), edits))
        began = time.perf_counter()
        tokens = sum(pool.map(lambda turns: say(turns, 96).tokens, edits))
        found = {"Four edits, tok/s": tokens / (time.perf_counter() - began)}

        story = pool.submit(say, ["Write a very long story about a glacier."], 300)
        time.sleep(0.3)
        found["Prefill beside a reply, s"] = say([system, "What does shift_3 do?"], 4).first_token
        found["That reply's longest pause, s"] = story.result().longest_pause

        began = time.perf_counter()
        list(pool.map(lambda n: say([system, f"Explain shift_{n}."], 4), range(10, 14)))
        return found | {"Four forks, s": time.perf_counter() - began}


def advantage(rows, ours):
    """How many times better than the best peer, in each column."""
    theirs = [row for name, row in rows.items() if "infermux" not in name]
    return {
        column: min(row[column] for row in theirs) / value
        if column.endswith(", s")
        else value / max(row[column] for row in theirs)
        for column, value in rows[ours].items()
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("servers", nargs="*")
    parser.add_argument("--large", action="store_true")
    arguments = parser.parse_args()
    llama_cpp.use_home()
    model, sampling = assets.smol_gguf(), GREEDY
    if arguments.large:
        model = assets.smollm3_gguf("Q4_K_M")
        sampling = USUAL | {"chat_template_kwargs": {"enable_thinking": False}}
    # OpenVINO does not read SmolLM3, and Ollama ignores the request's switch for thinking.
    usual = [
        name for name in SERVERS if not arguments.large or re.search("llama(cpp|-server)", name)
    ]
    runs = {name: [] for name in arguments.servers or usual}
    for name in [*runs] * RUNS:
        describe, *settings = SERVERS[name]
        with (
            peers.started(describe, model, *settings) as server,
            httpx.Client(base_url=server.url, headers=ONCE, timeout=900, trust_env=False) as http,
        ):
            runs[name].append(one_day(http, sampling) | with_sub_agents(http, sampling))
        print(name, [round(value, 2) for value in runs[name][-1].values()], file=sys.stderr)
    rows = {
        name: {column: statistics.median(day[column] for day in days) for column in days[0]}
        for name, days in runs.items()
    }
    if rows.keys() == SERVERS.keys():
        shown = ("After a swap, s", "First turn, s", "Code edit, tok/s")
        Path(__file__).parent.parent.joinpath("docs/images/agent.svg").write_text(
            bar_chart(rows, shown)
        )
    if any("infermux" not in name for name in rows):
        rows |= {
            f"{name}, times better": advantage(rows, name) for name in rows if "infermux" in name
        }
    print_table(rows)


if __name__ == "__main__":
    main()

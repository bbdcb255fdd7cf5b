"""SmolLM3-3B on the installed release, beside llama-server of the same commit compiled natively.

All three servers stay loaded and take turns, so that a slow spell of the machine falls on each.
The turns are short, since such a spell may last only seconds. Every server has its default
settings. Name the quantizations to run only those.
"""

import contextlib
import os
import random
import statistics
import sys

import httpx

from benchmarks import peers
from benchmarks.agent import ONCE, ask
from benchmarks.tables import print_table
from tests import assets
from tests.assets import llama_cpp

RUNS = int(os.environ.get("RUNS", "15"))
PEER = "native llama-server"
SERVERS = {
    "llamacpp": (peers.infermux_engine, "llamacpp"),
    "llama-server": (peers.infermux_engine, "llama-server"),
    PEER: (peers.llama_server,),
}
PROMPT_WORDS, REPLY_TOKENS = 64, 20
WORDS = ("river", "stone", "light", "market", "winter", "garden", "engine", "letter", "island")


def rates(http, run):
    """The prompt is new in each run, and the story gives drafts nothing to copy."""
    noise = " ".join(random.Random(run).choices(WORDS, k=PROMPT_WORDS))
    question = f"{run}. {noise}\n\nIgnore those words. Write a long story about a lighthouse."
    reply = ask(http, [question], REPLY_TOKENS, chat_template_kwargs={"enable_thinking": False})
    return {"Prefill, tok/s": reply.prefilled / reply.first_token, "Decode, tok/s": reply.rate}


def compare(precision):
    model, runs = assets.smollm3_gguf(precision), {name: [] for name in SERVERS}
    with contextlib.ExitStack() as stack:
        clients = {}
        for name, (describe, *settings) in SERVERS.items():
            url = stack.enter_context(peers.started(describe, model, *settings)).url
            client = httpx.Client(base_url=url, headers=ONCE, timeout=900, trust_env=False)
            clients[name] = stack.enter_context(client)
            ask(client, ["Say hello."], 2, chat_template_kwargs={"enable_thinking": False})
        for run in range(RUNS):
            # Each goes first in turn.
            for name in [*SERVERS, *SERVERS][run % len(SERVERS) :][: len(SERVERS)]:
                runs[name].append(rates(clients[name], run))
                print(precision, name, runs[name][-1], file=sys.stderr)
    rows = {}
    for name, found in runs.items():
        row = rows[f"{precision}, {name}"] = {}
        for column in found[0]:
            pairs = zip(found, runs[PEER], strict=True)
            row[column] = statistics.median(one[column] for one in found)
            ratios = (ours[column] / theirs[column] for ours, theirs in pairs)
            row[column.replace("tok/s", "to the peer")] = statistics.median(ratios)
    return rows


if __name__ == "__main__":
    llama_cpp.use_home()
    precisions = sys.argv[1:] or ("Q8_0", "Q4_K_M")
    print_table({name: row for each in precisions for name, row in compare(each).items()})

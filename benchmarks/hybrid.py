"""Models with Qwen 3.5's layout: the tokens that are prefilled twice, and what drafts gain.

Their weights are random. For the code edit a schema makes the model write it, so the drafts, the
rollbacks and the time that they take are real.
"""

import itertools
import json
import re
import statistics

import httpx

from benchmarks import peers
from benchmarks.agent import ONCE, RUNS, SETTINGS, ask
from benchmarks.tables import print_table
from tests.assets.hybrids import small_hybrid, tiny_hybrid

SERVERS = {
    "infermux, llamacpp": (peers.infermux_engine, "llamacpp"),
    "llama-server": (peers.llama_server,),
}


def functions(start, count):
    return "".join(
        f"def shift_{n}(x):\n    return x + {n}\n\n" for n in range(start, start + count)
    )


def prefilled_again(http):
    def usage(*messages):
        body = {"model": "a", "messages": messages, "max_tokens": 8, "logit_bias": {"1000": 100}}
        found = http.post("/v1/chat/completions", json=body).raise_for_status().json()["usage"]
        return found["prompt_tokens"], found["prompt_tokens_details"]["cached_tokens"]

    def user(text):
        return {"role": "user", "content": text}

    talk, turns = [{"role": "system", "content": functions(0, 300)}, user("Begin.")], []
    for turn in range(10):
        turns.append(usage(*talk))
        talk += [{"role": "assistant", "content": "Go on."}, user(functions(300 + 10 * turn, 10))]
    again = [max(size - cached, 0) for (size, _), (_, cached) in itertools.pairwise(turns)]
    size, cached = usage(talk[0], user("Another matter."))
    return {
        "Worst turn": max(again),
        "Nine turns": sum(again),
        "Second conversation": size - cached,
    }


def code_edit(http):
    code = SETTINGS + functions(0, 6)
    schema = {"const": code.replace("handle", "file")}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    prompt = f"Rename `handle` to `file`.\n{json.dumps(code)}"
    rates = [ask(http, [prompt], 400, response_format=wanted).rate for _ in range(RUNS)]
    metrics = http.get("/metrics").text
    counts = dict(re.findall(r'draft_tokens_total{.*outcome="(\w+)".*} (.*)', metrics))
    share = float(counts.get("accepted", 0)) / (sum(map(float, counts.values())) or 1)
    return {"Code edit, tok/s": statistics.median(rates), "Drafts accepted, %": 100 * share}


def measured(measure, describe, *arguments):
    with (
        peers.started(describe, *arguments) as server,
        httpx.Client(base_url=server.url, headers=ONCE, timeout=600, trust_env=False) as http,
    ):
        return measure(http)


def main():
    print_table(
        {
            name: measured(prefilled_again, describe, tiny_hybrid(), *settings)
            for name, (describe, *settings) in SERVERS.items()
        }
    )
    engine = peers.infermux_engine, small_hybrid(), "llamacpp"
    print_table(
        {
            name: measured(code_edit, *engine, {"speculate": wanted})
            for name, wanted in (("With speculation", True), ("Without", False))
        }
    )


if __name__ == "__main__":
    main()

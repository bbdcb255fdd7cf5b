"""What infermux's loop costs on prose, where drafts do not pay.

`llamacpp` with speculation is measured beside itself without, and `openvino` beside a bare OpenVINO
GenAI pipeline in this process. The two of a pair take turns at each story. Every request has a
seed, so that no story is drafted from an earlier one.

Stories are sampled at temperature 1, since greedy ones repeat themselves and can be drafted. The
bare pipeline is greedy, which spares it the time of its sampler.
"""

import contextlib
import functools
import itertools
import os
import statistics
import time

import httpx

from benchmarks import peers
from benchmarks.agent import ONCE, ask
from benchmarks.tables import print_table
from tests import assets
from tests.assets import llama_cpp

RUNS = int(os.environ.get("RUNS", "100"))
TOKENS = 48
THINGS = ("lighthouse", "fox", "ship", "clock", "river", "glacier", "violin")


@contextlib.contextmanager
def through_infermux(engine, **options):
    with (
        peers.started(peers.infermux_engine, assets.smol_gguf(), engine, options) as server,
        httpx.Client(base_url=server.url, headers=ONCE, timeout=900, trust_env=False) as http,
    ):
        yield (
            lambda text, seed: (
                ask(http, [text], TOKENS, seed=seed, ignore_eos=True, temperature=1).rate
            )
        )


@contextlib.contextmanager
def bare_genai():
    import openvino_genai as genai

    pipeline = genai.LLMPipeline(assets.smol_gguf(), "CPU")

    def rate(text, seed):
        metrics = pipeline.generate([text], max_new_tokens=TOKENS, ignore_eos=True).perf_metrics
        return 1000 / metrics.get_tpot().mean

    yield rate


def compare(ours, peer):
    turns = []
    with ours() as our_rate, peer() as peer_rate:
        for seed, thing in zip(range(RUNS + 1), itertools.cycle(THINGS)):
            rates = {}
            for rate in (our_rate, peer_rate)[:: 1 if seed % 2 else -1]:
                # Let the other's threads stop spinning.
                time.sleep(0.1)
                rates[rate] = rate(f"Write a long story about a {thing}.", seed)
            turns.append((rates[our_rate], rates[peer_rate]))
    # The first turn only warms both up.
    low, ratio, high = statistics.quantiles(one / other for one, other in turns[1:])
    our_rate, peer_rate = map(statistics.median, zip(*turns[1:], strict=True))
    rates = {"Tok/s": our_rate, "The peer's, tok/s": peer_rate}
    return rates | {"Ratio": ratio, "Its lower quartile": low, "Its upper quartile": high}


def main():
    llama_cpp.use_home()
    llamacpp = functools.partial(through_infermux, "llamacpp")
    pairs = {
        "llamacpp, to speculation off": (llamacpp, functools.partial(llamacpp, speculate=False)),
        "openvino, to bare GenAI": (functools.partial(through_infermux, "openvino"), bare_genai),
    }
    print_table({name: compare(*pair) for name, pair in pairs.items()})


if __name__ == "__main__":
    main()

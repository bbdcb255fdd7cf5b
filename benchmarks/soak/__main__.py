"""The command. It exits with 1 if any run finds a problem."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.soak.run import soak
from benchmarks.soak.scenarios import Real, Scripted
from benchmarks.soak.sharing import beside_a_greedy_key, with_full_disks
from benchmarks.soak.usage import a_year_of_usage, usage_over_restarts


def listed(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common() if count)


def progress(result):
    rest = result.rests[-1]
    print(
        f"  {result.seconds:4.0f} s, {result.tally.requests:6,} requests. At rest:",
        f"{rest.memory / 2**20:.1f} MiB, {rest.descriptors} descriptors, {rest.threads} threads",
        flush=True,
    )


def passes(scenario, **extent):
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"The {scenario.name} run, in {folder}", flush=True)
    result = soak(scenario, folder, progress=progress, **extent)
    tally = result.tally
    print(f"  Clients: {listed(tally.manners)}")
    print(f"  Outcomes of those that stayed: {listed(tally.outcomes())}")
    print(f"  Answers: {listed(tally.answered)}")
    print(f"  Tokens: {listed(tally.tokens)}")
    print(f"  Faults: {listed(tally.faults)}")
    print(f"  The gateway counted: {listed(result.events)}")
    for problem in tally.problems[:20]:
        print(f"  PROBLEM: {problem}")
    if tally.problems:
        print(f"  Failed, with {len(tally.problems)} problems. The folder has the gateway's log.")
    else:
        print("  Passed.", flush=True)
        shutil.rmtree(folder)
    return not tally.problems


def shares_well(run, seconds):
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        problems, figures = run(Path(folder), seconds)
    print(f"The run {run.__name__.replace('_', ' ')}: {figures}")
    print(*[f"  PROBLEM: {problem}" for problem in problems] or ["  Passed."], sep="\n", flush=True)
    return not problems


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak")
    parser.add_argument("--requests", type=int, default=500_000, help="scripted ones; 0 for none")
    parser.add_argument("--minutes", type=float, default=60, help="on real engines; 0 for none")
    parser.add_argument("--seconds", type=float, default=60, help="for each short run; 0 for none")
    parser.add_argument("--rounds", type=int, default=8, help="each ends with an audit")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    # So that the gateway is stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    common = {"rounds": max(flags.rounds, 1), "seed": flags.seed}
    short_runs = beside_a_greedy_key, with_full_disks, usage_over_restarts, a_year_of_usage
    passed = all([shares_well(run, flags.seconds) for run in short_runs if flags.seconds])  # noqa: C419
    passed &= not flags.requests or passes(Scripted, requests=flags.requests, **common)
    passed &= not flags.minutes or passes(Real, seconds=flags.minutes * 60, **common)
    sys.exit(not passed)


main()

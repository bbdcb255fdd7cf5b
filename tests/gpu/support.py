"""Comparing a plan with what llama.cpp says that it took."""

import re
from collections import Counter

import pytest

from infermux.sdk import read_metadata
from infermux.weights.formats.finder import ModelFinder
from infermux_plugins.llama_server.arguments import CHECKPOINTS
from infermux_plugins.llamacpp.memory import RUNTIME_BYTES, Settings, checkpoint_size, process_bytes

MIB = 2**20


def logged(text):
    """MiB for each of llama.cpp's devices, from its load log."""
    sizes = Counter()
    # It sizes its compute buffers more than once.
    found = re.findall(r"(\w+) +(model|KV|RS|compute|output) buffer size = +([\d.]+) MiB", text)
    last = {name: float(size) for name, part, size in found if part == "compute"}
    for name, size in (
        *((n, float(s)) for n, part, s in found if part != "compute"),
        *last.items(),
    ):
        sizes["cpu" if re.match(r"CPU|\w+_Host", name) else name] += size
    return sizes


def spare_for_logits(source):
    """What a plan adds for a whole batch's logits, which only older llama-servers make room for."""
    metadata = read_metadata(ModelFinder().local(source))
    return Settings().batch * max(4 * metadata.vocabulary_size - 80 * metadata.hidden_size, 0)


def checkpoints_of_a_slot(source):
    """A server makes them as it runs, so a dry run does not report them."""
    weights = ModelFinder().local(source)
    return CHECKPOINTS * checkpoint_size(weights, read_metadata(weights), "f16")


def compare(plan, source, theirs, *, server_bytes=0, spare_bytes=0):
    """Within 10% on each card, and in RAM for a split.

    The plan also has memory that llama.cpp does not report, which is taken off first: the driver's
    on each card, and in RAM the program's own and `server_bytes`. So is `spare_bytes`, on the last.
    """
    ours = {name: size / MIB - RUNTIME_BYTES / MIB for name, size in plan["memory"].items()}
    ours[plan["devices"][-1]] -= spare_bytes / MIB
    names = sorted(name for name in theirs if name != "cpu")
    pairs = {
        card: (ours[card], theirs[name]) for card, name in zip(plan["devices"], names, strict=True)
    }
    if (split := plan["split"]) and (split["cpu_layers"] or split["cpu_experts"]):
        own = process_bytes(read_metadata(ModelFinder().local(source)), Settings()) + server_bytes
        pairs["cpu"] = (plan["memory"]["cpu"] - own) / MIB, theirs["cpu"]
    shown = ", ".join(
        f"{name} {a:.0f}/{b:.0f} ({a / b - 1:+.1%})" for name, (a, b) in pairs.items()
    )
    print(f"{source.name}, context {plan['context']}, {split}: planned/logged MiB: {shown}")
    assert {name: a for name, (a, _) in pairs.items()} == pytest.approx(
        {name: b for name, (_, b) in pairs.items()}, rel=0.1
    )

"""Plans for the published shapes, against llama.cpp's own dry run of each."""

import re
from pathlib import Path

import pytest

from infermux.core.builds import installation
from infermux.sdk import Placement, Split, Variant, as_arguments
from infermux_plugins.llama_server.arguments import offload_flags, settings_of
from infermux_plugins.llama_server.options import Options
from tests import assets
from tests.assets import vulkan
from tests.fleet.test_real_shapes import BOXES, PLACED, box, explain, files, toy  # noqa: F401
from tests.gpu.support import MIB, checkpoints_of_a_slot, compare


@pytest.mark.parametrize("tokens", [0, 60_000])
@pytest.mark.parametrize("sizes", BOXES, ids=str)
def test_each_plan_agrees_with_llama_fit_params(cards, toy, files, sizes, tokens):  # noqa: F811
    cards(len(sizes), vulkan.roomy_lavapipe)
    programs = installation("llama-server").program
    listed = re.findall(
        r"(\w+\d): .* free\)", assets.run(programs("llama-server"), "--list-devices")
    )
    # Its dry run gives each slot a cache of its own, so there is one.
    options = {"parallel": 1}
    models = {s.__name__: {"source": path, "options": options} for s, path in files.items()}
    with box(toy, sizes, **models) as gateway:
        plans = {files[s]: explain(gateway, s.__name__, tokens=tokens) for s in PLACED}
    for path, plan in plans.items():
        split = plan["split"] and Split(**plan["split"])
        placement = Placement(devices=(), context=plan["context"], slots=1, split=split)
        flags = offload_flags(settings_of(Variant(model="", name="", options=Options())), placement)
        flags |= {"--model": path, "--ctx-size": plan["context"], "--parallel": 1}
        flags |= {"--fit-print": "on", "--device": ",".join(listed[: len(plan["devices"])])}
        said = assets.run(programs("llama-fit-params"), *as_arguments(flags))
        rows = (line.split() for line in said.splitlines())
        theirs = {"cpu" if name == "Host" else name: sum(map(int, row)) for name, *row in rows}
        compare(plan, Path(path), theirs, server_bytes=60 * MIB + checkpoints_of_a_slot(Path(path)))

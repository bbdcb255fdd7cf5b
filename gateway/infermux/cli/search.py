"""`infermux search`."""

import re
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

import rich_click as click

from infermux.cli import display
from infermux.cli.client import Client, client_command
from infermux.cli.control import local_devices
from infermux.core.devices import CPU
from infermux.core.units import format_size

if TYPE_CHECKING:
    from infermux.weights.sources.hub_search import HubModel

# Beside its weights, a model takes about this much for a modest KV cache and the engine's buffers.
_OVERHEAD_SHARE, _OVERHEAD_BYTES = 0.1, 2**30
# A quantization with fewer bits loses quality fast, and one with more gains none.
_GOOD_BITS = range(4, 9)


class Room(NamedTuple):
    """The budgets that one model could have, in bytes."""

    cards: int
    ram: int
    borrowed: int


def room_of(devices: list[Any]) -> Room:
    by_kind, ram, borrowed = Counter[str](), 0, 0
    for item in devices:
        kind = item["device"]["id"].partition(":")[0]
        if "/" in kind:
            borrowed += item["budget"]
        elif kind == CPU:
            ram = item["budget"]
        elif not item["device"]["shared"] and kind not in ("npu", "adb"):
            by_kind[kind] += item["budget"]
    # A model is split only over cards of one kind.
    return Room(max(by_kind.values(), default=0), ram, borrowed)


def choose(sizes: dict[str, int], room: Room) -> tuple[str, str]:
    """Return the tag that suits a machine, and where that would run.

    On a card, that is the largest good one that fits. In RAM a smaller one is quicker, so it is
    the usual one, or else the largest below that which fits.
    """
    from infermux.weights.formats.gguf_files import pick_quant

    def fitting(tags: list[str], budget: int) -> list[str]:
        return [t for t in tags if sizes[t] * (1 + _OVERHEAD_SHARE) + _OVERHEAD_BYTES <= budget]

    largest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
    good = [tag for tag in largest_first if _bits(tag) in _GOOD_BITS]
    usual = pick_quant(good or largest_first[::-1], None, "")
    modest = [usual, *(tag for tag in largest_first if sizes[tag] < sizes[usual])]
    here = room.cards + room.ram
    for tags, budget, where in (
        (good or [usual], room.cards, "on the GPU"),
        (modest, here, "partly in RAM" if room.cards else "in RAM"),
        (modest, here + room.borrowed, "with borrowed devices"),
    ):
        if found := fitting(tags, budget):
            return found[0], "on the GPU" if fitting(found[:1], room.cards) else where
    return largest_first[-1], "no"


def _bits(tag: str) -> int:
    return int(found[0]) if (found := re.search(r"\d+", tag)) else 0


def _row(model: "HubModel", room: Room) -> dict[str, Any]:
    tag, fits = choose(model.sizes, room)
    return {
        "source": f"{model.repo}:{tag}" if tag else model.repo,
        "use": model.use,
        "size": model.sizes[tag],
        "fits": fits,
        "download": model.unconverted_bytes or model.sizes[tag],
        "converted": bool(model.unconverted_bytes),
        "gated": model.is_gated,
        "downloads": model.downloads,
    }


def _show(answer: Any) -> None:
    def cells(row: Any) -> list[object]:
        notes = [f"converted from {format_size(row['download'])}"] * row["converted"]
        notes += ["needs HF_TOKEN"] * row["gated"]
        size = "~" * row["converted"] + format_size(row["size"])
        return [row["source"], row["use"], size, row["fits"], row["downloads"], ", ".join(notes)]

    if not answer["models"]:
        display.say("The hub lists no model with those words that infermux can run.")
        return
    headings = "source", "use", "size", "fits here", "downloads", "notes"
    display.table(headings, map(cells, answer["models"]))
    display.say(
        "Fit is estimated from the size. `infermux explain SOURCE` gives a GGUF's real plan."
    )
    display.say("`infermux run SOURCE` fetches one, and chats with it.")


@client_command(_show)
@click.argument("words", nargs=-1, required=True)
@click.option("--limit", type=click.IntRange(1, 50), default=10, help="The most to list.")
def search(client: Client, words: tuple[str, ...], limit: int) -> Any:
    """Find models on the Hugging Face hub, each with the quantization that fits here."""
    from infermux.weights.sources import hub_search

    report = client.call("devices") if client.finds_gateway() else client.locally(local_devices)
    room = room_of(report["devices"])
    return {"models": [_row(model, room) for model in hub_search.search(" ".join(words), limit)]}

"""Divides a model's layers among this machine and the devices that it borrows.

This machine takes the first layers, as `splitting` divides them, and each borrowed device takes a
run of the rest. So a token visits each machine once, and no layer is parted from its experts by the
network.
"""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from infermux.core.offload import Layer, Offload, Split
from infermux.scheduling.splitting import (
    CONTEXT_STEP,
    USEFUL_CONTEXT,
    Division,
    Needs,
    divide,
    first_fit,
    least_context,
    round_up,
)

_SHARE_STEPS = 128


class BorrowedRoom(NamedTuple):
    size: int
    is_card: bool


class Rooms(NamedTuple):
    # This machine's cards and system memory, and whether the cards draw on that memory.
    cards: tuple[int, ...]
    host: int
    cards_are_shared: bool
    # In the order of the layers.
    borrowed: tuple[BorrowedRoom, ...]


class _Attempt(NamedTuple):
    # How much of each borrowed card, and of each borrowed CPU, may be used.
    card_share: float
    cpu_share: float
    may_use_ram: bool


@functools.lru_cache(maxsize=512)
def divide_in_pool(needs: Needs, rooms: Rooms) -> Division | None:
    """Find a division, or None if none fits. Its `cards` index our cards and then the borrowed."""
    least = least_context(needs)
    useful = min(max(USEFUL_CONTEXT, round_up(2 * needs.prompt_tokens)), needs.max_context)
    contexts = [*range(least, useful, CONTEXT_STEP), max(useful, least)]
    divided = functools.cache(functools.partial(_divide_at, needs, rooms))
    if not divided(least):
        return None
    too_long = bisect.bisect_left(contexts, True, key=lambda context: not divided(context))
    return divided(contexts[too_long - 1])


def _divide_at(needs: Needs, rooms: Rooms, context: int) -> Division | None:
    """Fill our cards first, then the borrowed cards, then our RAM, and last the borrowed CPUs."""
    shares = [step / _SHARE_STEPS for step in range(_SHARE_STEPS + 1)]
    attempts = [_Attempt(share, 0, may_use_ram=False) for share in shares]
    attempts += [_Attempt(1, share, may_use_ram=True) for share in shares]
    # Logits are large. Unless a card can compute them faster, they are not sent over the network.
    has_card = any(room.is_card for room in rooms.borrowed)
    for keeps_output in (False, True) if has_card else (True, False):
        pack = functools.partial(_pack, needs, rooms, context, keeps_output)
        if found := first_fit(attempts, pack):
            return found
    return None


def _pack(
    needs: Needs, rooms: Rooms, context: int, keeps_output: bool, attempt: _Attempt
) -> Division | None:
    offload, output = needs.offload, needs.offload.layers[-1]
    left = list(offload.layers[:-1] if keeps_output else offload.layers)
    per_cpu = offload.per_card if offload.per_borrowed_cpu is None else offload.per_borrowed_cpu
    taken: dict[int, tuple[int, int]] = {}
    for index, room in reversed(list(enumerate(rooms.borrowed, len(rooms.cards)))):
        # The output layer's bytes for each token are those of the attention mask, which all need.
        overhead = (offload.per_card if room.is_card else per_cpu) + output.per_token * context
        limit = (room.size - overhead) * (attempt.card_share if room.is_card else attempt.cpu_share)
        count = size = 0
        while left and size + (more := _whole_size(left[-1:], needs.slots, context)) <= limit:
            count, size = count + 1, size + more
            left.pop()
        if count:
            # An engine counts the output layer as the last device's, even if it stays in RAM.
            taken = {index: (count + (keeps_output and not taken), overhead + size)} | taken
    kept = _whole_size([output], needs.slots, context) * keeps_output
    host = structs.replace(offload.host, fixed=offload.host.fixed + kept)
    rest = structs.replace(offload, layers=tuple(left), host=host)
    ours = _pack_here(needs, rest, rooms, context, may_use_ram=attempt.may_use_ram)
    if not (taken and ours):
        return None
    counts, sizes = zip(*taken.values(), strict=True)
    split = structs.replace(
        ours.split, gpu_layers=(*ours.split.gpu_layers, *counts), output_in_ram=keeps_output
    )
    return Division(split, context, (*ours.cards, *taken), (*ours.sizes, *sizes), ours.host)


def _pack_here(
    needs: Needs, rest: Offload, rooms: Rooms, context: int, *, may_use_ram: bool
) -> Division | None:
    """Fit the layers that no borrowed device has taken."""
    if rest.layers and rooms.cards:
        cards, host_room = rooms.cards, rooms.host
        if rooms.cards_are_shared:
            host_room = min(rest.host.size(needs.slots, context), rooms.host)
            cards = (min(cards[0], rooms.host - host_room),)
        fixed = needs._replace(offload=rest, min_context=context, max_context=context)
        found = divide(fixed, cards, host_room)
        if found and (may_use_ram or not found.split.partial):
            return found
    size = _whole_size((rest.host, rest.first_card, *rest.layers), needs.slots, context)
    if size > rooms.host or (rest.layers and not may_use_ram):
        return None
    return Division(Split(gpu_layers=(), cpu_layers=len(rest.layers)), context, (), (), size)


def _whole_size(layers: Sequence[Layer], slots: int, context: int) -> int:
    return sum(layer.size(slots, context) + layer.experts for layer in layers)

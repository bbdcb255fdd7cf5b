"""Divides a model's layers among cards. What does not fit goes to RAM: experts, then layers."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from infermux.core.offload import Offload, Split

T = TypeVar("T")
U = TypeVar("U")
CONTEXT_STEP = 256
# When the weights don't all fit, the KV cache gets this share of the cards' memory, or enough for
# `USEFUL_CONTEXT` tokens if that is more.
_CACHE_SHARE = 0.25
USEFUL_CONTEXT = 16_384
# The context allowed for a reply, beyond a prompt of known length.
_REPLY_TOKENS = 1024
_BALANCE_STEPS = 64


class Needs(NamedTuple):
    offload: Offload
    slots: int
    min_context: int
    max_context: int
    prompt_tokens: int
    # The numbers of cards that may be used, fewest first.
    card_counts: range


class Division(NamedTuple):
    split: Split
    context: int
    # The indices of the cards used, the bytes on each, and the bytes in system memory.
    cards: tuple[int, ...]
    sizes: tuple[int, ...]
    host: int


@functools.lru_cache(maxsize=512)
def divide(needs: Needs, rooms: tuple[int, ...], host_room: int) -> Division | None:
    """Find the best division among cards with `rooms` bytes each, or None if none fits."""
    offload = needs.offload
    by_room = sorted(range(len(rooms)), key=lambda card: -rooms[card])
    # The user's shares are for the largest card first.
    order = list if offload.shares else sorted
    sets = [tuple(order(by_room[:count])) for count in needs.card_counts if count <= len(rooms)]
    if not sets:
        return None
    least = least_context(needs)
    per_token = sum(layer.per_token for layer in (*offload.layers, offload.first_card))
    share = int(sum(rooms[card] for card in sets[-1]) * _CACHE_SHARE) // max(per_token, 1)
    useful = max(share - share % CONTEXT_STEP, USEFUL_CONTEXT, round_up(2 * needs.prompt_tokens))
    contexts = max(min(useful, needs.max_context), least), least
    attempts = itertools.chain(
        itertools.product([_pack_on_cards], contexts, sets),
        itertools.product([_pack_with_offload], contexts, reversed(sets)),
    )
    for arrange, context, cards in attempts:
        packer = _Packer(needs, tuple(rooms[card] for card in cards), host_room)
        if (split := arrange(packer, context)) and packer.host(split, context) <= host_room:
            split, context = packer.grow_and_balance(split, context)
            sizes = packer.sizes(split, context)
            return Division(split, context, cards, sizes, packer.host(split, context))
    return None


def least_context(needs: Needs) -> int:
    for_prompt = round_up(needs.prompt_tokens + _REPLY_TOKENS) if needs.prompt_tokens else 0
    return min(max(needs.min_context, for_prompt), needs.max_context)


def _pack_on_cards(packer: "_Packer", context: int) -> Split | None:
    """Pack with nothing in system memory but what the user's options put there."""
    offload = packer.offload
    return packer.pack(packer.max_layers, offload.cpu_experts or 0, context)


def _pack_with_offload(packer: "_Packer", context: int) -> Split | None:
    """Pack with the fewest experts in system memory or, failing that, the fewest layers."""
    offload, layers = packer.offload, packer.max_layers
    experts = offload.cpu_experts
    if experts is None:
        choices = [at + 1 for at, layer in enumerate(offload.layers) if layer.experts]
        if split := first_fit(choices, lambda count: packer.pack(layers, count, context)):
            return split
        experts = max(choices, default=0)
    if offload.gpu_layers is not None:
        return None
    # The output layer alone would not be worth a card.
    fewer = range(layers - 1, len(packer.rooms), -1)
    return first_fit(fewer, lambda count: packer.pack(count, experts, context))


def first_fit(choices: Sequence[T], attempt: Callable[[T], U | None]) -> U | None:
    """Binary-search for the first choice that works. Each must be easier than the one before."""
    at = bisect.bisect_left(choices, True, key=lambda choice: attempt(choice) is not None)
    return attempt(choices[at]) if at < len(choices) else None


def round_up(tokens: int) -> int:
    return tokens + -tokens % CONTEXT_STEP


class _Packer:
    """Fits a model's layers onto one set of cards."""

    def __init__(self, needs: Needs, rooms: tuple[int, ...], host_room: int) -> None:
        self.offload, self.rooms = needs.offload, rooms
        self._needs, self._host_room = needs, host_room
        total, wanted = len(needs.offload.layers), needs.offload.gpu_layers
        self.max_layers = total if wanted is None else min(wanted, total)

    def pack(self, on_cards: int, experts: int, context: int, share: float = 1) -> Split | None:
        """Fit the last `on_cards` layers within a `share` of each card, last card first."""
        offload, in_ram = self.offload, len(self.offload.layers) - on_cards
        # A layer in system memory takes its experts along, so offloading only those is a no-op.
        experts *= any(layer.experts for layer in offload.layers[in_ram:experts])
        left = self._layer_sizes(experts, context)[in_ram:]
        counts = self._by_shares(on_cards)
        # Only the user may leave a card with no layer.
        chosen = not on_cards or (counts is not None and 0 in offload.shares)
        if counts is None:
            counts = []
            for card in range(len(self.rooms) - 1, 0, -1):
                room, count = self.rooms[card] * share - offload.per_card, 0
                while len(left) > card and left[-1] <= room:
                    room, count = room - left.pop(), count + 1
                counts.insert(0, count)
            counts.insert(0, len(left))
        split = Split(gpu_layers=tuple(counts), cpu_layers=in_ram, cpu_experts=experts)
        pairs = zip(self.sizes(split, context), self.rooms, strict=True)
        fits = all(size <= room * share for size, room in pairs)
        return split if fits and (chosen or all(counts)) else None

    def grow_and_balance(self, split: Split, context: int) -> tuple[Split, int]:
        """Give the spare room to the context, and then balance the layers across the cards."""
        on_cards, experts = sum(split.gpu_layers), split.cpu_experts

        def with_context(tokens: int) -> Split | None:
            found = self.pack(on_cards, experts, tokens)
            return found if found and self.host(found, tokens) <= self._host_room else None

        most = self._needs.max_context
        longer = [*range(context, most, CONTEXT_STEP), most]
        context = longer[bisect.bisect_left(longer, True, key=lambda n: not with_context(n)) - 1]
        steps = range(1, _BALANCE_STEPS + 1)
        even = first_fit(steps, lambda n: self.pack(on_cards, experts, context, n / _BALANCE_STEPS))
        assert even
        return even, context

    def sizes(self, split: Split, context: int) -> tuple[int, ...]:
        offload, costs = self.offload, self._layer_sizes(split.cpu_experts, context)
        ends = itertools.accumulate(split.gpu_layers, initial=split.cpu_layers)
        sizes = [offload.per_card + sum(costs[a:b]) for a, b in itertools.pairwise(ends)]
        sizes[0] += offload.first_card.size(self._needs.slots, context)
        sizes[0] += offload.staging * (split.partial or offload.manual)
        return tuple(sizes)

    def host(self, split: Split, context: int) -> int:
        layers = self.offload.layers
        whole = self.offload.host, *layers[: split.cpu_layers]
        experts = (layer.experts for layer in layers[: max(split.cpu_layers, split.cpu_experts)])
        return sum(layer.size(self._needs.slots, context) for layer in whole) + sum(experts)

    def _layer_sizes(self, experts: int, context: int) -> list[int]:
        return [
            layer.size(self._needs.slots, context) + layer.experts * (at >= experts)
            for at, layer in enumerate(self.offload.layers)
        ]

    def _by_shares(self, on_cards: int) -> list[int] | None:
        """The layers on each card by the user's shares. A layer goes to the share it starts in."""
        shares = self.offload.shares[: len(self.rooms)]
        if len(shares) < len(self.rooms) or not any(shares):
            return None
        ends = [end / sum(shares) for end in itertools.accumulate(shares)]
        cards = [bisect.bisect_right(ends, at / on_cards) for at in range(on_cards)]
        return [cards.count(card) for card in range(len(shares))]

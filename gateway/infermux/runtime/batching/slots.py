"""Prefix caching: the sequences in a decoder's KV cache, and snapshots of the evicted ones."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from infermux.core.prefixes import common_prefix
from infermux.runtime.batching.checkpoints import Checkpoints, longest_up_to
from infermux.runtime.batching.decoder import Decoder, Piece
from infermux.runtime.batching.drafting import Drafter
from infermux.runtime.snapshots.store import SHORTEST_SNAPSHOT, ModelSnapshots, Snapshot
from infermux.runtime.tokens.job import Job
from infermux.runtime.tokens.step import StepSampler

# A snapshot is restored if it holds this many more of a prompt's tokens than any slot does.
_MIN_TOKENS_SAVED_BY_RESTORING = 48
# A side request's slot gets this `last_used`, so that only an empty slot is taken before it.
_USED_BY_SIDE_REQUEST = 1


@dataclass(eq=False)
class BatchEntry:
    """The batcher's state for one job, whether waiting or running."""

    job: Job
    rank: int
    sampler: StepSampler
    drafter: Drafter | None
    # The prompt, `tagged` with its adapter and salt, then the reply so far.
    tokens: list[int]
    # The media that each negative token stands for.
    pieces: dict[int, Piece]
    branch_points: Sequence[int]
    planned_checkpoints: list[int] = field(default_factory=list)
    skipped_steps: int = 0
    is_overdue: bool = False
    # Set on admission. Like `num_pending` and `next_piece`, valid only while the job is running.
    slot: "Slot" = field(init=False)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.job.tokens)

    @property
    def max_draft_tokens(self) -> int:
        """A step yields one token more than it accepts, and must not pass `max_tokens`."""
        return self.job.max_tokens - self.num_generated - 1

    @property
    def num_pending(self) -> int:
        """The tokens that are not yet in the KV cache: 1 while decoding, and more in prefill."""
        return len(self.tokens) - len(self.slot.tokens)

    @property
    def next_piece(self) -> Piece | None:
        at = len(self.slot.tokens)
        return self.pieces.get(self.input_tokens(at, at + 1)[0])

    def input_tokens(self, start: int, end: int) -> list[int]:
        """Return a slice of `tokens` as the model takes it, without the tag."""
        return self.tokens[start:end] if start else [self.job.tokens[0], *self.tokens[1:end]]

    def kv_size(self, length: int | None = None) -> int:
        """Return the cells that the first `length` tokens take. Media may take several a token."""
        prompt = self.job.tokens[:length] if self.pieces else ()
        extra = (
            (piece.size - piece.positions) * prompt.count(token) // piece.positions
            for token, piece in self.pieces.items()
            if piece.size != piece.positions
        )
        return (len(self.tokens) if length is None else length) + sum(extra)


@dataclass(eq=False)
class Slot:
    sequence: int
    # What the KV cache holds for this sequence. These stay after the job ends, for the next turn.
    tokens: list[int] = field(default_factory=list)
    entry: BatchEntry | None = None
    last_used: int = 0
    holds_side_request: bool = False
    last_prompt_length: int = 0
    last_job: "weakref.ref[Job] | None" = None
    # Where the tokens begin that were prefilled after that job, if any were.
    prefilled_ahead_from: int | None = None


class SlotPool(list[Slot]):
    def __init__(
        self, decoder: Decoder, snapshots: ModelSnapshots, checkpoints: Checkpoints | None
    ) -> None:
        super().__init__(Slot(sequence) for sequence in range(decoder.slots))
        self._decoder = decoder
        self._snapshots = snapshots
        self._checkpoints = checkpoints
        self._clock = itertools.count(_USED_BY_SIDE_REQUEST + 1)

    def running(self) -> list[BatchEntry]:
        return [slot.entry for slot in self if slot.entry]

    def last_used_by(self, job: Job) -> Slot | None:
        return next((slot for slot in self if slot.last_job and slot.last_job() is job), None)

    def longest_prefix(self, tokens: list[int], among: Sequence[Slot] = ()) -> tuple[Slot, int]:
        """Return the slot from which the most of `tokens` can be reused, and how many."""

        def reusable(slot: Slot) -> int:
            keep = _shared_length(slot.tokens, tokens)
            return keep if self._can_truncate(slot, keep) else longest_up_to(checkpoints, keep)

        checkpoints = self._checkpoints.along(tokens) if self._checkpoints else {}
        found = [(slot, reusable(slot)) for slot in among or self]
        return max(found, key=lambda pair: (pair[1], -len(pair[0].tokens), not pair[0].entry))

    def assign(self, entry: BatchEntry) -> None:
        """Give a job a slot, with as much of its prompt as any slot or snapshot holds."""
        donor, keep = self.longest_prefix(entry.tokens)
        # The longest prefix that was prefilled before, whether or not it can be rewound to.
        seen = max(self._shared_lengths(entry))
        # A conversation's next turn takes over its slot. A prompt that only starts alike leaves
        # the donor's cache alone, and takes the least recently used slot.
        loses_prompt = donor.last_prompt_length - keep >= SHORTEST_SNAPSHOT
        slot = donor
        takes_oldest = bool(donor.entry) or loses_prompt or keep < 0.9 * len(donor.tokens)
        if takes_oldest:
            slot = min((s for s in self if not s.entry), key=lambda s: s.last_used)
            self._save_snapshot(slot, keep if slot is donor else 0)
        # A side request that goes on from a conversation's own slot must not devalue that slot.
        extends_conversation = keep and not (takes_oldest or slot.holds_side_request)
        slot.holds_side_request = entry.job.is_side_request and not extends_conversation
        if self._restore_snapshot(slot, entry, keep):
            donor, keep = self.longest_prefix(entry.tokens)
        keep = self._reuse_prefix(slot, donor, entry.tokens[:keep])
        ahead_from, slot.prefilled_ahead_from = donor.prefilled_ahead_from, None
        slot.entry, entry.slot, slot.last_job = entry, slot, weakref.ref(entry.job)
        slot.tokens = entry.tokens[:keep]
        slot.last_used, slot.last_prompt_length = next(self._clock), len(entry.job.tokens)
        if not entry.num_generated:
            entry.job.cached = entry.kv_size(keep)
            entry.job.prefilled_ahead = 0 if ahead_from is None else max(keep - ahead_from, 0)
        if self._checkpoints:
            # The next prompt may well diverge where this one did, and will then find a checkpoint.
            is_far = seen - keep >= max(SHORTEST_SNAPSHOT, keep // 8)
            branches = [*entry.branch_points, seen] if is_far else entry.branch_points
            entry.planned_checkpoints = self._checkpoints.plan(entry.tokens, keep, branches)
            if entry.planned_checkpoints:
                needed = [keep, *branches, *self._shared_lengths(entry, excluded=slot)]
                self._checkpoints.prune(entry.tokens, needed)
            self.checkpoint_if_due(entry)

    def rewind(self, slot: Slot, tokens: list[int]) -> None:
        """Cut an idle slot back to the longest prefix of `tokens` that it can go on from."""
        _, keep = self.longest_prefix(tokens, among=[slot])
        if slot.last_prompt_length - keep >= SHORTEST_SNAPSHOT:
            self._save_snapshot(slot, keep)
        del slot.tokens[self._reuse_prefix(slot, slot, tokens[:keep]) :]
        slot.last_prompt_length = min(slot.last_prompt_length, len(slot.tokens))

    def checkpoint_if_due(self, entry: BatchEntry) -> None:
        if self._checkpoints and entry.planned_checkpoints[:1] == [len(entry.slot.tokens)]:
            del entry.planned_checkpoints[0]
            self._checkpoints.save(entry.slot.sequence, entry.slot.tokens)

    def release(self, slot: Slot) -> None:
        slot.entry = None
        slot.last_used = _USED_BY_SIDE_REQUEST if slot.holds_side_request else next(self._clock)

    def evict_idle(self) -> bool:
        """Snapshot and erase the least recently used idle slot. False if none holds tokens."""
        if not (idle := [slot for slot in self if slot.tokens and not slot.entry]):
            return False
        oldest = min(idle, key=lambda slot: slot.last_used)
        self._save_snapshot(oldest)
        self.erase(oldest)
        return True

    def erase(self, slot: Slot) -> None:
        self._decoder.truncate(slot.sequence, 0)
        slot.tokens, slot.last_used, slot.last_prompt_length = [], 0, 0
        slot.last_job = slot.prefilled_ahead_from = None

    def save_all(self) -> None:
        """Snapshot every sequence, to disk as well, since the model is about to unload."""
        for slot in sorted(self, key=lambda slot: slot.last_used):
            self._save_snapshot(slot)
        self._snapshots.flush()
        if self._checkpoints:
            self._checkpoints.store.flush()

    def _can_truncate(self, slot: Slot, keep: int) -> bool:
        return not keep or self._decoder.can_resume(slot.sequence, len(slot.tokens), keep)

    def _shared_lengths(self, entry: BatchEntry, excluded: Slot | None = None) -> list[int]:
        held: list[Slot | Snapshot] = [*self, *self._snapshots.all()]
        return [_shared_length(one.tokens, entry.tokens) for one in held if one is not excluded]

    def _reuse_prefix(self, slot: Slot, donor: Slot, tokens: list[int]) -> int:
        """Make a slot hold `tokens`, which `donor` starts with. Returns how many it does hold."""
        keep = len(tokens)
        can_truncate = self._can_truncate(donor, keep)
        if slot is not donor and keep:
            self._decoder.share(donor.sequence, slot.sequence, keep)
        elif can_truncate and keep < len(slot.tokens):
            self._decoder.truncate(slot.sequence, keep)
        if can_truncate or (self._checkpoints and self._checkpoints.rewind(slot.sequence, tokens)):
            return keep
        return 0

    def _restore_snapshot(self, slot: Slot, entry: BatchEntry, num_cached: int) -> bool:
        """Restore the best snapshot, if it beats `num_cached`. Returns whether any slot changed."""

        def reusable(snapshot: Snapshot) -> int:
            keep = _shared_length(snapshot.tokens, entry.tokens)
            return keep if keep >= snapshot.least else longest_up_to(checkpoints, keep)

        checkpoints = self._checkpoints.along(entry.tokens) if self._checkpoints else {}
        free = self._decoder.capacity - sum(other.kv_size() for other in self.running())
        found = (
            (keep, snapshot)
            for snapshot in self._snapshots.all()
            if (keep := reusable(snapshot)) >= num_cached + _MIN_TOKENS_SAVED_BY_RESTORING
            and len(snapshot.tokens) <= free
        )
        for _, snapshot in sorted(found, key=lambda pair: (-pair[0], pair[1].size)):
            if read := self._snapshots.read(snapshot):
                break
        else:
            return False
        state, source = read
        slot.tokens, slot.prefilled_ahead_from = [], None
        while not self._decoder.restore(slot.sequence, state):
            if not self.evict_idle():
                if not self.running():
                    self._snapshots.discard(snapshot)
                return True
        slot.tokens, entry.job.restored = list(snapshot.tokens), source
        return True

    def _save_snapshot(self, slot: Slot, keep: int = 0) -> None:
        """Save a sequence that is about to lose all but its first `keep` tokens."""
        decoder, snapshots, tokens = self._decoder, self._snapshots, slot.tokens
        if len(tokens) - keep < SHORTEST_SNAPSHOT or not snapshots.enabled:
            return
        fill = functools.partial(decoder.copy_state, slot.sequence)
        min_prefix = decoder.least_prefix(len(tokens))
        snapshots.save(tokens, min_prefix, decoder.state_size(slot.sequence), fill)
        if min_prefix and self._checkpoints:
            # The snapshot is of little use without its checkpoints, so they must last as long.
            for checkpoint in self._checkpoints.along(tokens).values():
                self._checkpoints.store.touch(checkpoint)
            snapshots.drop_earlier_turns(tokens, SHORTEST_SNAPSHOT)


def _shared_length(cached: list[int], prompt: list[int]) -> int:
    """Return the reusable prefix's length. The last token is always recomputed, for its logits."""
    return min(common_prefix(cached, prompt), len(prompt) - 1)

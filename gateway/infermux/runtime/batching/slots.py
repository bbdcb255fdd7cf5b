"""The sequences in a decoder's KV cache, and the snapshots of those that have had to leave it."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from infermux.core.prefixes import common_prefix
from infermux.runtime.batching.checkpoints import Checkpoints, latest
from infermux.runtime.batching.decoder import Decoder, Piece
from infermux.runtime.batching.drafting import Drafter
from infermux.runtime.snapshots.store import SHORTEST_SNAPSHOT, ModelSnapshots, Snapshot
from infermux.runtime.tokens.job import Job
from infermux.runtime.tokens.step import StepSampler

# A snapshot is restored if it holds this many more of a prompt's tokens than any slot does.
_WORTH_RESTORING = 48


@dataclass(eq=False)
class Task:
    job: Job
    sampler: StepSampler
    # The prompt, `tagged` with its adapter and salt, then the reply so far.
    tokens: list[int]
    # What each negative token stands for.
    pieces: dict[int, Piece]
    drafter: Drafter | None
    # Where other prompts will part from this one, and where checkpoints are still to be made.
    branches: Sequence[int] = ()
    checkpoints: list[int] = field(default_factory=list)
    rank: int = 1
    # The steps since it was last served.
    waited: int = 0
    overdue: bool = False

    def size(self, length: int | None = None) -> int:
        """The room that its first tokens take."""
        tokens = self.tokens[:length] if self.pieces else ()
        extra = (
            (piece.size - piece.positions) * tokens.count(token) // piece.positions
            for token, piece in self.pieces.items()
            if piece.size != piece.positions
        )
        return (len(self.tokens) if length is None else length) + sum(extra)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.tokens)


@dataclass(eq=False)
class Slot:
    sequence: int
    # What the cache holds for this sequence. It stays after the task, for the next turn.
    tokens: list[int] = field(default_factory=list)
    task: Task | None = None
    used: int = 0
    # The length of its last task's prompt.
    prompt: int = 0

    @property
    def pending(self) -> int:
        return len(self.task.tokens) - len(self.tokens) if self.task else 0

    @property
    def ready(self) -> bool:
        """Whether it has text to evaluate next."""
        return self.task is not None and self.task.tokens[len(self.tokens)] >= 0


class Slots(list[Slot]):
    def __init__(
        self, decoder: Decoder, snapshots: ModelSnapshots, checkpoints: Checkpoints | None
    ) -> None:
        super().__init__(Slot(sequence) for sequence in range(decoder.slots))
        self._decoder = decoder
        self._snapshots = snapshots
        self._checkpoints = checkpoints
        self._clock = itertools.count(1)

    def busy(self) -> list[Slot]:
        return [slot for slot in self if slot.task]

    def best_prefix(self, tokens: list[int]) -> tuple[Slot, int]:
        def reusable(slot: Slot) -> int:
            keep = _shared(slot.tokens, tokens)
            return keep if self._rewinds(slot, keep) else latest(checkpoints, keep)

        checkpoints = self._checkpoints_along(tokens)
        found = [(slot, reusable(slot)) for slot in self]
        return max(found, key=lambda pair: (pair[1], -len(pair[0].tokens), not pair[0].task))

    def _rewinds(self, slot: Slot, keep: int) -> bool:
        return not keep or self._decoder.can_resume(slot.sequence, len(slot.tokens), keep)

    def _checkpoints_along(self, tokens: list[int]) -> list[int]:
        return list(self._checkpoints.along(tokens)) if self._checkpoints else []

    def begin(self, task: Task) -> None:
        """Give a task a slot, with as much of its prompt as any slot or snapshot holds."""
        donor, keep = self.best_prefix(task.tokens)
        # Where it parts from what has been prefilled before, whether or not that can be rewound.
        seen = max(self._partings(task))
        # A conversation that goes on takes its own slot. One that only starts alike leaves the
        # other's cache alone, and takes the slot that has been idle longest.
        slot = donor
        if donor.task or keep < 0.9 * len(donor.tokens) or donor.prompt - keep >= SHORTEST_SNAPSHOT:
            slot = min((s for s in self if not s.task), key=lambda s: s.used)
            self._retire(slot, keep if slot is donor else 0)
        if self._restore(slot, task, keep):
            donor, keep = self.best_prefix(task.tokens)
        keep = self._resume(slot, donor, task.tokens[:keep])
        slot.tokens, slot.task, slot.used = task.tokens[:keep], task, next(self._clock)
        slot.prompt = len(task.job.tokens)
        if not task.generated:
            task.job.cached = task.size(keep)
        if self._checkpoints:
            # The next prompt may well part where this one did, and will then find a checkpoint.
            far = seen - keep >= max(SHORTEST_SNAPSHOT, keep // 8)
            branches = [*task.branches, seen] if far else task.branches
            task.checkpoints = self._checkpoints.plan(task.tokens, keep, branches)
            if task.checkpoints:
                self._checkpoints.prune(task.tokens, [keep, *branches, *self._partings(task, slot)])
            self.checkpoint(slot)

    def _partings(self, task: Task, own: Slot | None = None) -> list[int]:
        held: list[Slot | Snapshot] = [*self, *self._snapshots.all()]
        return [_shared(other.tokens, task.tokens) for other in held if other is not own]

    def _resume(self, slot: Slot, donor: Slot, tokens: list[int]) -> int:
        """Make a slot hold `tokens`, which `donor` starts with. Returns how many it does hold."""
        keep = len(tokens)
        direct = self._rewinds(donor, keep)
        if slot is not donor and keep:
            self._decoder.share(donor.sequence, slot.sequence, keep)
        elif direct and keep < len(slot.tokens):
            self._decoder.truncate(slot.sequence, keep)
        if direct or (self._checkpoints and self._checkpoints.rewind(slot.sequence, tokens)):
            return keep
        return 0

    def checkpoint(self, slot: Slot) -> None:
        """Make one, if its task has planned one for where it now is."""
        if self._checkpoints and slot.task and slot.task.checkpoints[:1] == [len(slot.tokens)]:
            del slot.task.checkpoints[0]
            self._checkpoints.save(slot.sequence, slot.tokens)

    def _restore(self, slot: Slot, task: Task, held: int) -> bool:
        """Returns whether any slot has changed."""

        def reusable(snapshot: Snapshot) -> int:
            keep = _shared(snapshot.tokens, task.tokens)
            return keep if keep >= snapshot.least else latest(checkpoints, keep)

        checkpoints = self._checkpoints_along(task.tokens)
        room = self._decoder.capacity - sum(other.task.size() for other in self if other.task)
        found = (
            (keep, snapshot)
            for snapshot in self._snapshots.all()
            if (keep := reusable(snapshot)) >= held + _WORTH_RESTORING
            and len(snapshot.tokens) <= room
        )
        for _, snapshot in sorted(found, key=lambda pair: (-pair[0], pair[1].size)):
            if read := self._snapshots.read(snapshot):
                break
        else:
            return False
        slot.tokens = []
        while not self._decoder.restore(slot.sequence, read[0]):
            if not self.clear_idle():
                if not self.busy():
                    self._snapshots.discard(snapshot)
                return True
        slot.tokens, task.job.restored = list(snapshot.tokens), read[1]
        return True

    def release(self, slot: Slot) -> None:
        slot.task, slot.used = None, next(self._clock)

    def clear_idle(self) -> bool:
        """Empty the slot that has been idle longest, if any holds something."""
        if not (idle := [slot for slot in self if slot.tokens and not slot.task]):
            return False
        self._retire(slot := min(idle, key=lambda slot: slot.used))
        self.forget(slot)
        return True

    def forget(self, slot: Slot) -> None:
        self._decoder.truncate(slot.sequence, 0)
        slot.tokens, slot.used, slot.prompt = [], 0, 0

    def put_away(self) -> None:
        """Save every sequence, to disk as well, since the model is about to unload."""
        for slot in sorted(self, key=lambda slot: slot.used):
            self._retire(slot)
        self._snapshots.flush()
        if self._checkpoints:
            self._checkpoints.flush()

    def _retire(self, slot: Slot, keep: int = 0) -> None:
        """Save a sequence that is about to lose all but its first `keep` tokens."""
        decoder, snapshots, tokens = self._decoder, self._snapshots, slot.tokens
        if len(tokens) - keep < SHORTEST_SNAPSHOT or not snapshots.enabled:
            return
        fill = functools.partial(decoder.copy_state, slot.sequence)
        least = decoder.least_prefix(len(tokens))
        snapshots.save(tokens, least, decoder.state_size(slot.sequence), fill)
        if least and self._checkpoints:
            self._checkpoints.touch(tokens)
            snapshots.drop_earlier_turns(tokens, SHORTEST_SNAPSHOT)


def _shared(held: list[int], prompt: list[int]) -> int:
    """A prompt's last token is always evaluated again, for its logits."""
    return min(common_prefix(held, prompt), len(prompt) - 1)

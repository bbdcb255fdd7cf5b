"""The sequences in a context's KV cache, and the snapshots of those that have had to leave it."""

import functools
import itertools
from dataclasses import dataclass, field

from infermux.sdk import SHORTEST_SNAPSHOT, Job, ModelSnapshots, Sampler, Snapshot, common_prefix
from infermux_plugins.llamacpp.drafting import Drafter
from infermux_plugins.llamacpp.native import Llama
from infermux_plugins.llamacpp.projector import Piece

# A snapshot is restored if it holds this many more of a prompt's tokens than any slot does.
_WORTH_RESTORING = 48
# A template may write a prompt's last tokens differently once another turn follows them.
_UNSETTLED = 16


@dataclass(eq=False)
class Task:
    job: Job
    sampler: Sampler
    # The prompt, then the reply so far.
    tokens: list[int]
    # What each negative token stands for.
    pieces: dict[int, Piece]
    drafter: Drafter | None
    # A length at which to save its prompt's state, or 0.
    checkpoint: int = 0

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
    def __init__(self, llama: Llama, snapshots: ModelSnapshots) -> None:
        super().__init__(Slot(sequence) for sequence in range(llama.slots))
        self._llama = llama
        self._snapshots = snapshots
        self._clock = itertools.count(1)

    def busy(self) -> list[Slot]:
        return [slot for slot in self if slot.task]

    def best_prefix(self, tokens: list[int]) -> tuple[Slot, int]:
        def reusable(slot: Slot) -> int:
            keep = _shared(slot.tokens, tokens)
            usable = keep and self._llama.can_resume(slot.sequence, len(slot.tokens), keep)
            return keep if usable else 0

        found = [(slot, reusable(slot)) for slot in self]
        return max(found, key=lambda pair: (pair[1], -len(pair[0].tokens), not pair[0].task))

    def begin(self, task: Task) -> None:
        """Give a task a slot, with as much of its prompt as any slot or snapshot holds."""
        donor, keep = self.best_prefix(task.tokens)
        # Where it parts from what has been prefilled before, whether or not that can be rewound.
        seen = max(_shared(held.tokens, task.tokens) for held in self._everything())
        # A conversation that goes on takes its own slot. One that only starts alike leaves the
        # other's cache alone, and takes the slot that has been idle longest.
        slot = donor
        if donor.task or keep < 0.9 * len(donor.tokens) or donor.prompt - keep >= SHORTEST_SNAPSHOT:
            slot = min((s for s in self if not s.task), key=lambda s: s.used)
            self._retire(slot, keep if slot is donor else 0)
        if self._restore(slot, task, keep):
            donor, keep = self.best_prefix(task.tokens)
        if slot is not donor and keep:
            self._llama.share(donor.sequence, slot.sequence, keep)
        elif keep < len(slot.tokens):
            self._llama.truncate(slot.sequence, keep)
        slot.tokens, slot.task, slot.used = task.tokens[:keep], task, next(self._clock)
        slot.prompt = len(task.job.tokens)
        if not task.generated:
            task.job.cached = task.size(keep)
        # A sliding or recurrent state could not be rewound to there. The next prompt may well part
        # at the same place, such as the end of a system prompt, and will find it saved.
        if self._snapshots.enabled and seen - keep >= max(SHORTEST_SNAPSHOT, keep // 8):
            task.checkpoint = seen

    def _everything(self) -> list[Slot | Snapshot]:
        return [*self, *self._snapshots.all()]

    def _restore(self, slot: Slot, task: Task, held: int) -> bool:
        """Returns whether any slot has changed."""
        room = self._llama.capacity - sum(other.task.size() for other in self if other.task)
        found = (
            (keep, snapshot)
            for snapshot in self._snapshots.all()
            if (keep := _shared(snapshot.tokens, task.tokens)) >= snapshot.least
            and keep >= held + _WORTH_RESTORING
            and len(snapshot.tokens) <= room
        )
        for _, snapshot in sorted(found, key=lambda pair: (-pair[0], pair[1].size)):
            if read := self._snapshots.read(snapshot):
                break
        else:
            return False
        slot.tokens = []
        while not self._llama.restore(slot.sequence, read[0]):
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
        self._llama.truncate(slot.sequence, 0)
        slot.tokens, slot.used, slot.prompt = [], 0, 0

    def put_away(self) -> None:
        """Save every sequence, to disk as well, since the model is about to unload."""
        for slot in sorted(self, key=lambda slot: slot.used):
            self._retire(slot)
        self._snapshots.flush()

    def _retire(self, slot: Slot, keep: int = 0) -> None:
        """Save a sequence that is about to lose all but its first `keep` tokens."""
        llama, length = self._llama, len(slot.tokens)
        if length - keep < SHORTEST_SNAPSHOT or not self._snapshots.enabled:
            return
        # Once saved, a sliding window cannot be rewound, so that is done now.
        settled = max(slot.prompt - _UNSETTLED, keep, 1)
        rewinds = settled < length and llama.least_prefix(length) and slot.tokens[settled] >= 0
        if rewinds and llama.can_resume(slot.sequence, length, settled):
            llama.truncate(slot.sequence, settled)
            del slot.tokens[settled:]
        self.save(slot)

    def save(self, slot: Slot) -> None:
        llama, sequence = self._llama, slot.sequence
        least, fill = (
            llama.least_prefix(len(slot.tokens)),
            functools.partial(llama.copy_state, sequence),
        )
        self._snapshots.save(slot.tokens, least, llama.state_size(sequence), fill)


def _shared(held: list[int], prompt: list[int]) -> int:
    """A prompt's last token is always evaluated again, for its logits."""
    return min(common_prefix(held, prompt), len(prompt) - 1)

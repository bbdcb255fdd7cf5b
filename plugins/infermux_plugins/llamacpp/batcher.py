"""The batching loop: each step decodes one token for every reply, and a chunk of new prompts."""

import itertools
from dataclasses import dataclass, field

from infermux.sdk import (
    EngineFailed,
    InfermuxError,
    InvalidRequest,
    Job,
    JobQueue,
    Media,
    MediaTokens,
    Sampler,
)
from infermux_plugins.llamacpp.native import Llama, Span
from infermux_plugins.llamacpp.projector import Piece

# A prompt waits for one that is being read if that saves it this many tokens.
_WORTH_WAITING = 32


@dataclass(eq=False)
class _Task:
    job: Job
    sampler: Sampler
    # The prompt, then the reply so far.
    tokens: list[int]
    # What each negative token stands for.
    pieces: dict[int, Piece]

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
class _Slot:
    sequence: int
    # What the cache holds for this sequence. It stays after the task, for the next turn.
    tokens: list[int] = field(default_factory=list)
    task: _Task | None = None
    used: int = 0

    @property
    def unread(self) -> int:
        return len(self.task.tokens) - len(self.tokens) if self.task else 0

    @property
    def ready(self) -> bool:
        """Whether it has text to read next."""
        return self.task is not None and self.task.tokens[len(self.tokens)] >= 0


class Batcher:
    def __init__(self, llama: Llama) -> None:
        self._llama = llama
        self.tokenizer = llama.tokenizer
        self._queue: JobQueue[_Task] = JobQueue()
        self._slots = [_Slot(sequence) for sequence in range(llama.slots)]
        self._clock = itertools.count(1)
        # After the cache has overflowed, nothing new starts until a reply has ended.
        self._crowded = False

    def submit(self, job: Job) -> None:
        matcher = None if job.schema is None else self.tokenizer.matcher(job.schema)
        pieces: dict[int, Piece] = {}
        for media in job.media:
            assert self._llama.projector
            pieces |= self._llama.projector.pieces(media)
        if job.tokens[-1] < 0:
            raise InvalidRequest("The prompt ends with media.", "Add some text after it.")
        self._queue.put(_Task(job, Sampler(job, matcher), list(job.tokens), pieces))

    def media_tokens(self, media: Media) -> MediaTokens:
        assert self._llama.projector
        return self._llama.projector.tokens(media)

    def run(self) -> None:
        while not self._queue.closed and (self._busy() or self._queue.wait()):
            for slot in self._busy():
                if slot.task and slot.task.job.cancelled:
                    self._release(slot)
            self._admit()
            self._read_media()
            if any(slot.ready for slot in self._slots):
                self._step()

    def stop(self) -> None:
        self._queue.close()

    def close(self) -> None:
        self._slots.clear()
        self._queue.waiting.clear()
        self._llama.close()

    def _busy(self) -> list[_Slot]:
        return [slot for slot in self._slots if slot.task]

    def _release(self, slot: _Slot) -> None:
        slot.task, slot.used, self._crowded = None, next(self._clock), False

    def _admit(self) -> None:
        waiting = self._queue.waiting
        for task in list(waiting):
            running = [slot.task for slot in self._slots if slot.task]
            if task.job.cancelled:
                waiting.remove(task)
                continue
            needed = sum(other.size() for other in (task, *running))
            full = self._crowded or needed >= self._llama.capacity
            if len(running) == len(self._slots) or (running and full):
                return
            donor, keep = self._best_prefix(task.tokens)
            coming = max(
                (_common(other.tokens, task.tokens) for other in self._reading()), default=0
            )
            if coming < keep + _WORTH_WAITING:
                waiting.remove(task)
                self._begin(task, donor, keep)

    def _reading(self) -> list[_Task]:
        return [slot.task for slot in self._slots if slot.task and slot.unread > 1]

    def _best_prefix(self, tokens: list[int]) -> tuple[_Slot, int]:
        def reusable(slot: _Slot) -> int:
            # The last token is always read again, for its logits.
            keep = min(_common(slot.tokens, tokens), len(tokens) - 1)
            usable = keep and self._llama.can_resume(slot.sequence, len(slot.tokens), keep)
            return keep if usable else 0

        found = [(slot, reusable(slot)) for slot in self._slots]
        return max(found, key=lambda pair: (pair[1], -len(pair[0].tokens), not pair[0].task))

    def _begin(self, task: _Task, donor: _Slot, keep: int) -> None:
        # A conversation that goes on takes its own slot. One that only starts alike leaves the
        # other's cache alone, and takes the slot that has been idle longest.
        slot = donor
        if donor.task or keep < 0.9 * len(donor.tokens):
            slot = min((s for s in self._slots if not s.task), key=lambda s: s.used)
        if slot is not donor and keep:
            self._llama.share(donor.sequence, slot.sequence, keep)
        elif keep < len(slot.tokens):
            self._llama.truncate(slot.sequence, keep)
        slot.tokens, slot.task, slot.used = task.tokens[:keep], task, next(self._clock)
        if not task.generated:
            task.job.cached = task.size(keep)

    def _read_media(self) -> None:
        """Read one piece, if any prompt has come to one. It cannot share a batch with tokens."""
        slot = next((slot for slot in self._busy() if not slot.ready), None)
        if slot is None or (task := slot.task) is None:
            return
        at = len(slot.tokens)
        piece = task.pieces[task.tokens[at]]
        try:
            if self._llama.decode_piece(piece, slot.sequence, at):
                slot.tokens += task.tokens[at : at + piece.positions]
                return
        except InfermuxError as error:
            task.job.fail(error)
            self._release(slot)
            return
        if at and self._llama.can_resume(slot.sequence, at + piece.positions, at):
            self._llama.truncate(slot.sequence, at)
        else:
            self._forget(slot)
        self._make_room(1)

    def _step(self) -> None:
        slots = sorted((slot for slot in self._slots if slot.ready), key=lambda slot: slot.unread)
        room = self._llama.batch_size
        if slots[0].unread == 1:
            # Replies wait for the whole step, so prompts get less of it while any is being written.
            room = min(room, max(room // 8, 32) + len(slots))
        while True:
            spans = _fill(slots, room)
            if (results := self._llama.decode(spans)) is not None:
                break
            if (room := self._make_room(sum(len(span.tokens) for span in spans))) == 0:
                return
        for slot, span, logits in zip(slots, spans, results, strict=False):
            slot.tokens += span.tokens
            task = slot.task
            if task is None or logits is None:
                continue
            try:
                token = task.sampler.sample(logits)
            except InfermuxError as error:
                task.job.fail(error)
                self._release(slot)
                continue
            task.tokens.append(token.id)
            task.job.emit(token)
            ended = token.id in self.tokenizer.vocabulary.ends
            if ended or task.generated >= task.job.max_tokens:
                task.job.finish("stop" if ended else "length")
                self._release(slot)

    def _make_room(self, tried: int) -> int:
        """Free some of the cache. Returns the batch size to try next, or 0 to plan afresh."""
        if idle := [slot for slot in self._slots if slot.tokens and not slot.task]:
            self._forget(min(idle, key=lambda slot: slot.used))
            return tried
        busy = self._busy()
        if tried > len(busy):
            return max(tried // 2, len(busy))
        # The newest reply steps aside, and is read again from its own tokens when there is room.
        slot = max(busy, key=lambda slot: slot.used)
        assert slot.task
        if len(busy) > 1:
            self._queue.waiting.appendleft(slot.task)
        else:
            slot.task.job.fail(EngineFailed("llama.cpp's cache is full.", "Raise `context`."))
        self._release(slot)
        self._forget(slot)
        self._crowded = len(busy) > 1
        return 0

    def _forget(self, slot: _Slot) -> None:
        self._llama.truncate(slot.sequence, 0)
        slot.tokens, slot.used = [], 0


def _fill(slots: list[_Slot], room: int) -> list[Span]:
    spans = []
    for slot in slots:
        if slot.task and (count := min(slot.unread, room)):
            start = len(slot.tokens)
            tokens = slot.task.tokens[start : start + count]
            if slot.task.pieces:
                tokens = list(itertools.takewhile(lambda token: token >= 0, tokens))
            spans.append(Span(slot.sequence, start, tokens, len(tokens) == slot.unread))
            room -= len(tokens)
    return spans


def _common(a: list[int], b: list[int]) -> int:
    """The length of the prefix that two lists share."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low

"""The batching loop: each step decodes one token for every reply, and a chunk of new prompts."""

import itertools
from collections.abc import Sequence
from time import perf_counter

from infermux.core.errors import EngineFailed, InfermuxError, InvalidRequest
from infermux.core.prefixes import common_prefix, tagged
from infermux.core.request import RANKS, Media
from infermux.runtime.batching.checkpoints import Checkpoints
from infermux.runtime.batching.decoder import Decoder, Piece, Span
from infermux.runtime.batching.drafting import Cost, Drafter, Proposer
from infermux.runtime.batching.slots import Slot, Slots, Task
from infermux.runtime.batching.turns import Turns
from infermux.runtime.snapshots.store import ModelSnapshots
from infermux.runtime.tokens.job import Job, JobQueue
from infermux.runtime.tokens.model import MediaTokens
from infermux.runtime.tokens.sampler import Logits, Sampler
from infermux.runtime.tokens.step import StepSampler

# A prompt waits for one in prefill if that saves it this many tokens.
_WORTH_WAITING = 32


class Batcher:
    """A `TokenBackend` made from a `Decoder`. It closes the decoder and the draft model.

    `checkpoints` is for a `checkpointed` decoder, and must be other snapshots than `snapshots`.
    """

    def __init__(
        self,
        decoder: Decoder,
        snapshots: ModelSnapshots,
        *,
        checkpoints: ModelSnapshots | None = None,
        speculate: bool = True,
        draft: Proposer | None = None,
    ) -> None:
        self._decoder = decoder
        self.tokenizer = decoder.tokenizer
        self._queue: JobQueue[Task] = JobQueue()
        self._checkpoints = Checkpoints(decoder, checkpoints) if checkpoints else None
        self._slots = Slots(decoder, snapshots, self._checkpoints)
        self._speculates = speculate
        self._costs = Cost(), Cost()
        self._draft = draft
        self._threads = 2**31
        self._turns = Turns()
        # After the cache has overflowed, nothing new starts until a reply has ended.
        self._crowded = False

    def submit(self, job: Job) -> None:
        matcher = None if job.schema is None else self._decoder.matcher(job.schema)
        pieces: dict[int, Piece] = {}
        for media in job.media:
            pieces |= self._decoder.pieces(media)
        if job.tokens[-1] < 0:
            raise InvalidRequest("The prompt ends with media.", "Add some text after it.")
        stamp = job.adapter and self._decoder.adapter_stamp(job.adapter)
        tokens = tagged(job.tokens, stamp, job.cache_salt)
        if job.tokens[0] < 0 < tokens[0]:
            tokens[0] *= -1
            pieces[tokens[0]] = pieces[job.tokens[0]]
        drafter = None
        if self._speculates:
            model = None if pieces or job.adapter else self._draft
            drafter = Drafter(model, *self._costs, replays=self._decoder.recurrent)
        branches = job.branch_points() if self._checkpoints else ()
        sampler = StepSampler(job, Sampler(job, matcher), self.tokenizer)
        rank = RANKS[job.priority]
        self._queue.put(Task(job, sampler, tokens, pieces, drafter, branches, rank=rank))

    def media_tokens(self, media: Media) -> MediaTokens:
        return self._decoder.media_tokens(media)

    def use_threads(self, count: int) -> None:
        self._threads = count

    def run(self) -> None:
        while not self._queue.closed and (self._slots.busy() or self._queue.wait()):
            for slot in self._slots.busy():
                if slot.task and slot.task.job.cancelled:
                    self._release(slot)
            self._decoder.use_threads(self._threads)
            if self._draft:
                self._draft.use_threads(self._threads)
            self._admit()
            if busy := self._slots.busy():
                self._serve(busy)
        # Not after a failure, which may have left the cache in any state.
        self._slots.put_away()

    def stop(self) -> None:
        self._queue.close()

    def close(self) -> None:
        self._slots.clear()
        self._queue.waiting.clear()
        if self._checkpoints:
            self._checkpoints.close()
        if self._draft:
            self._draft.close()
        self._decoder.close()

    def _release(self, slot: Slot) -> None:
        self._slots.release(slot)
        self._crowded = False

    def _admit(self) -> None:
        waiting = self._queue.waiting
        for task in self._turns.in_order(list(waiting)):
            if task.job.cancelled:
                waiting.remove(task)
                continue
            while not self._fits(task):
                movable = (slot for slot in self._slots if slot.task and not slot.task.overdue)
                if not (lower := [s for s in movable if s.task and s.task.rank < task.rank]):
                    return
                self._set_aside(_least(lower))
            prefilling = (s.task for s in self._slots if s.task and s.pending > 1)
            coming = max(
                (common_prefix(o.tokens, task.tokens) for o in prefilling if o.rank >= task.rank),
                default=0,
            )
            if coming < self._slots.best_prefix(task.tokens)[1] + _WORTH_WAITING:
                waiting.remove(task)
                task.waited = 0
                self._slots.begin(task)

    def _fits(self, task: Task) -> bool:
        running = [slot.task for slot in self._slots if slot.task]
        needed = sum(other.size() for other in (task, *running))
        full = self._crowded or needed >= self._decoder.capacity
        return len(running) < len(self._slots) and not (running and full)

    def _set_aside(self, slot: Slot) -> None:
        """Its reply goes on, from the same tokens, when there is room."""
        assert slot.task
        self._queue.waiting.appendleft(slot.task)
        self._release(slot)

    def _serve(self, busy: list[Slot]) -> None:
        before, slots = self._turns.adapter, self._turns.next(busy)
        if self._turns.adapter != before:
            self._decoder.use_adapter(self._turns.adapter)
        for slot in slots:
            assert slot.task
            slot.task.job.steps += 1
        self._read_media(slots)
        if ready := [slot for slot in slots if slot.ready]:
            self._step(ready)

    def _read_media(self, slots: list[Slot]) -> None:
        """Prefill one piece, if any prompt has come to one. It cannot share a batch with tokens."""
        slot = next((slot for slot in slots if not slot.ready), None)
        if slot is None or (task := slot.task) is None:
            return
        at = len(slot.tokens)
        piece = task.pieces[task.tokens[at]]
        try:
            if self._decoder.decode_piece(piece, slot.sequence, at):
                slot.tokens += task.tokens[at : at + piece.positions]
                return
        except InfermuxError as error:
            task.job.fail(error)
            self._release(slot)
            return
        if at and self._decoder.can_resume(slot.sequence, at + piece.positions, at):
            self._decoder.truncate(slot.sequence, at)
        else:
            self._slots.forget(slot)
        self._make_room(1)

    def _step(self, ready: list[Slot]) -> None:
        slots = sorted(ready, key=lambda slot: slot.pending)
        room = self._turns.room(slots, self._decoder.batch_size)
        if slots[0].pending == 1:
            # Replies wait for the whole step, so prompts get less of it while any is being written.
            room = min(room, max(room // 8, 32) + len(slots))
        if len(slots) == 1 and self._speculate(slots[0]):
            return
        while True:
            spans, began = _fill(slots, room), perf_counter()
            if (results := self._decoder.decode(spans)) is not None:
                break
            if (room := self._make_room(sum(len(span.tokens) for span in spans))) == 0:
                return
        self._turns.timed(sum(len(span.tokens) for span in spans), perf_counter() - began)
        for slot, span, rows in zip(slots, spans, results, strict=False):
            assert slot.task
            slot.tokens += slot.task.tokens[span.position : span.position + len(span.tokens)]
            self._slots.checkpoint(slot)
            if rows:
                self._write(slot, rows[0])

    def _speculate(self, slot: Slot) -> bool:
        """A step for a lone reply, with its draft if it has one. Beside others, that only slows."""
        decoder, task, start = self._decoder, slot.task, len(slot.tokens)
        if not (task and task.drafter and task.generated and slot.pending == 1):
            return False
        room = min(task.job.max_tokens - task.generated, decoder.batch_size) - 1
        draft = task.drafter.draft(slot.sequence, task.tokens, room)
        tokens = [task.tokens[-1], *draft]
        began = perf_counter()
        if draft and decoder.recurrent:
            decoder.back_up(slot.sequence)
        while not (results := decoder.decode([Span(slot.sequence, start, tokens, len(tokens))])):
            if not self._slots.clear_idle():
                return False
        task.drafter.timed(len(draft), perf_counter() - began)
        task.job.drafted += len(draft)
        for read, logits, drafted in zip(tokens, results[0], [*draft, None], strict=True):
            slot.tokens.append(read)
            if not self._write(slot, logits) or task.tokens[-1] != drafted:
                break
            task.job.accepted += 1
        if len(slot.tokens) == start + len(tokens):
            return True
        if decoder.recurrent:
            # What was accepted is evaluated again by the next step, along with its own token.
            decoder.roll_back(slot.sequence, start)
            del slot.tokens[start:]
        else:
            decoder.truncate(slot.sequence, len(slot.tokens))
        return True

    def _write(self, slot: Slot, logits: Logits) -> bool:
        """Add a token to a slot's reply. Returns whether the reply goes on."""
        task = slot.task
        assert task
        if (token := task.sampler(logits)) is None:
            self._release(slot)
            return False
        task.tokens.append(token)
        return True

    def _make_room(self, tried: int) -> int:
        """Free some of the cache. Returns the batch size to try next, or 0 to plan afresh."""
        if self._slots.clear_idle():
            return tried
        busy = self._slots.busy()
        if tried > len(busy):
            return max(tried // 2, len(busy))
        # One reply steps aside, and its tokens are prefilled again when there is room.
        slot = _least(busy)
        assert slot.task
        if len(busy) > 1:
            self._set_aside(slot)
        else:
            slot.task.job.fail(EngineFailed("The KV cache is full.", "Raise `context`."))
            self._release(slot)
        self._slots.forget(slot)
        self._crowded = len(busy) > 1
        return 0


def _least(busy: Sequence[Slot]) -> Slot:
    """The newest reply of the lowest priority."""
    return max(busy, key=lambda slot: (-slot.task.rank if slot.task else 0, slot.used))


def _fill(slots: Sequence[Slot], room: int) -> list[Span]:
    spans = []
    for slot in slots:
        if slot.task and (count := min(slot.pending, room)):
            start = len(slot.tokens)
            tokens = slot.task.tokens[start : min(start + count, *slot.task.checkpoints, 2**31)]
            if not start:
                tokens[:1] = slot.task.job.tokens[:1]
            if slot.task.pieces:
                tokens = list(itertools.takewhile(lambda token: token >= 0, tokens))
            spans.append(Span(slot.sequence, start, tokens, int(len(tokens) == slot.pending)))
            room -= len(tokens)
    return spans

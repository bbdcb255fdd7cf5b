"""The continuous batching loop.

Each step drops cancelled jobs, admits waiting ones to slots, and runs one forward pass: a token
for every scheduled job that is decoding, and chunks of prefill for the rest. If the KV cache is
full, a job is preempted: it goes back to the queue with its tokens, and is prefilled again later.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from time import perf_counter

from infermux.core.errors import EngineFailed, InfermuxError, InvalidRequest
from infermux.core.prefixes import common_prefix, tagged
from infermux.core.request import RANKS, Media
from infermux.runtime.batching.checkpoints import Checkpoints
from infermux.runtime.batching.decoder import Decoder, Piece, Span
from infermux.runtime.batching.drafting import BatchDrafter, DraftCost, Drafter, Proposer
from infermux.runtime.batching.idle_prefill import IdlePrefill
from infermux.runtime.batching.lookup import EarlierReplies
from infermux.runtime.batching.slots import BatchEntry, SlotPool
from infermux.runtime.batching.step_scheduler import StepScheduler
from infermux.runtime.snapshots.store import ModelSnapshots
from infermux.runtime.tokens.job import Job, JobQueue
from infermux.runtime.tokens.model import MediaTokens
from infermux.runtime.tokens.sampler import Logits, Sampler
from infermux.runtime.tokens.step import StepSampler

# A job waits for another's prefill if it can then reuse this many more tokens.
_MIN_TOKENS_SAVED_BY_WAITING = 32
# Idle work begins after this long, so that a request that follows at once never waits for it.
_IDLE_AFTER_SECONDS = 0.05


class Batcher:
    """A `TokenBackend` made from a `Decoder`. `close` closes the decoder and the draft model.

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
        self._queue: JobQueue[BatchEntry] = JobQueue()
        self._checkpoints = Checkpoints(decoder, checkpoints) if checkpoints else None
        self._slots = SlotPool(decoder, snapshots, self._checkpoints)
        self._scheduler = StepScheduler()
        self._idle_prefill = IdlePrefill(decoder, self._slots)
        self._speculates = speculate
        self._proposer = draft
        self._draft_costs = DraftCost(), DraftCost()
        self._batch_drafters = [BatchDrafter(num_jobs) for num_jobs in range(decoder.slots + 1)]
        self._earlier_replies = EarlierReplies()
        self._max_threads = 2**31
        # After the KV cache has overflowed, no job is admitted until one has left its slot.
        self._has_overflowed = False

    def submit(self, job: Job) -> None:
        matcher = None if job.schema is None else self._decoder.matcher(job.schema)
        pieces: dict[int, Piece] = {}
        for media in job.media:
            pieces |= self._decoder.pieces(media)
        if job.tokens[-1] < 0:
            raise InvalidRequest("The prompt ends with media.", "Add some text after it.")
        stamp = job.adapter and self._decoder.adapter_stamp(job.adapter)
        tokens = tagged(job.tokens, stamp, job.cache_salt)
        branch_points = job.branch_points() if self._checkpoints else ()
        sampler = StepSampler(job, Sampler(job, matcher), self.tokenizer)
        drafter = self._new_drafter(job, sampler) if self._speculates else None
        rank = RANKS[job.priority]
        self._queue.put(BatchEntry(job, rank, sampler, drafter, tokens, pieces, branch_points))

    def _new_drafter(self, job: Job, sampler: StepSampler) -> Drafter:
        proposer = None if job.media or job.adapter else self._proposer
        # Drafts change a step's rounding, so a seeded reply must not depend on earlier replies.
        replies = self._earlier_replies if job.sampling.seed is None else EarlierReplies()
        return Drafter(
            proposer,
            *self._draft_costs,
            replays=self._decoder.recurrent,
            find_in_replies=functools.partial(replies.find, job.cache_salt),
            forced_tokens=sampler.forced_tokens,
            call_markup=job.call_markup(),
        )

    def media_tokens(self, media: Media) -> MediaTokens:
        return self._decoder.media_tokens(media)

    def use_threads(self, count: int) -> None:
        self._max_threads = count

    def expect(self, job: Job, predict: Callable[[], list[int]]) -> None:
        self._idle_prefill.expect(job, predict)
        self._queue.wake()

    def use_idle_time(self, allowed: bool) -> None:
        if allowed != self._idle_prefill.is_allowed:
            self._idle_prefill.is_allowed = allowed
            self._queue.wake()

    def run(self) -> None:
        while not self._queue.closed and (self._slots.running() or self._wait_for_job()):
            self._release_cancelled()
            self._decoder.use_threads(self._max_threads)
            if self._proposer:
                self._proposer.use_threads(self._max_threads)
            self._admit_waiting()
            if self._slots.running():
                self._step()
        # An exception skips this, since it may have left the KV cache in any state.
        self._slots.save_all()

    def _wait_for_job(self) -> bool:
        """Prefill ahead, or block, until a job is waiting. False once the queue is closed."""
        queue, idle = self._queue, self._idle_prefill
        while not queue.waiting:
            if not queue.wait(or_until=idle.has_work):
                return False
            queue.wait(seconds=_IDLE_AFTER_SECONDS)
            while idle.has_work() and not (queue.waiting or queue.closed):
                budget = self._scheduler.idle_budget(self._decoder.batch_size)
                idle.step(budget, self._scheduler.adapter)
        return not queue.closed

    def stop(self) -> None:
        self._queue.close()

    def close(self) -> None:
        # A slot and its entry refer to each other, which would delay freeing the tokenizer.
        for slot in self._slots:
            self._slots.release(slot)
        self._slots.clear()
        self._queue.waiting.clear()
        self._idle_prefill.clear()
        if self._checkpoints:
            self._checkpoints.store.release()
        if self._proposer:
            self._proposer.close()
        self._decoder.close()

    def _release_cancelled(self) -> None:
        for entry in self._slots.running():
            if entry.job.cancelled:
                self._retire(entry)

    def _admit_waiting(self) -> None:
        waiting = self._queue.waiting
        for entry in self._scheduler.admission_order(list(waiting)):
            if entry.job.cancelled:
                waiting.remove(entry)
                continue
            while not self._fits(entry):
                lower = [other for other in self._slots.running() if other.rank < entry.rank]
                victims = [other for other in lower if not other.is_overdue]
                if not victims:
                    return
                self._preempt(_choose_victim(victims))
            if not self._should_wait_for_prefix(entry):
                waiting.remove(entry)
                entry.skipped_steps = 0
                self._slots.assign(entry)
                self._idle_prefill.forget_stale()

    def _fits(self, entry: BatchEntry) -> bool:
        running = self._slots.running()
        needed = sum(other.kv_size() for other in (entry, *running))
        is_full = self._has_overflowed or needed >= self._decoder.capacity
        return len(running) < len(self._slots) and not (running and is_full)

    def _should_wait_for_prefix(self, entry: BatchEntry) -> bool:
        others = (other for other in self._slots.running() if other.rank >= entry.rank)
        prefilling = (other.tokens for other in others if other.num_pending > 1)
        coming = max((common_prefix(tokens, entry.tokens) for tokens in prefilling), default=0)
        _, cached = self._slots.longest_prefix(entry.tokens)
        return coming >= cached + _MIN_TOKENS_SAVED_BY_WAITING

    def _step(self) -> None:
        previous_adapter = self._scheduler.adapter
        scheduled = self._scheduler.schedule(self._slots.running())
        if self._scheduler.adapter != previous_adapter:
            self._decoder.use_adapter(self._scheduler.adapter)
        for entry in scheduled:
            entry.job.steps += 1
        # Media cannot share a batch with tokens, so a step prefills one piece of it separately.
        if at_media := next((entry for entry in scheduled if entry.next_piece), None):
            self._prefill_media(at_media)
        batch = [entry for entry in scheduled if entry.slot.entry and not entry.next_piece]
        if len(batch) == 1 and self._decode_speculatively(batch[0]):
            return
        if batch:
            self._decode(sorted(batch, key=lambda entry: entry.num_pending))

    def _prefill_media(self, entry: BatchEntry) -> None:
        slot, piece, start = entry.slot, entry.next_piece, len(entry.slot.tokens)
        assert piece
        try:
            if self._decoder.decode_piece(piece, slot.sequence, start):
                slot.tokens += entry.tokens[start : start + piece.positions]
                return
        except InfermuxError as error:
            entry.job.fail(error)
            self._release(entry)
            return
        # The KV cache is full, and may hold part of the piece.
        if start and self._decoder.can_resume(slot.sequence, start + piece.positions, start):
            self._decoder.truncate(slot.sequence, start)
        else:
            self._slots.erase(slot)
        self._make_room(1)

    def _decode(self, batch: list[BatchEntry]) -> None:
        """Run one forward pass. The jobs take from its token budget in the order given."""
        budget = self._scheduler.token_budget(batch, self._decoder.batch_size)
        drafts = self._share_drafts(batch)
        num_drafted = sum(map(len, drafts.values()))
        if drafts:
            # Drafts come out of the budget, but must leave each job at least one token.
            budget = max(budget, len(batch) + num_drafted)
        while True:
            spans, began = _build_spans(batch, drafts, budget), perf_counter()
            num_tokens = sum(len(span.tokens) for span in spans)
            if (results := self._decoder.decode(spans)) is not None:
                break
            if drafts and self._slots.evict_idle():
                continue
            if drafts:
                drafts, num_drafted = {}, 0
            elif (budget := self._make_room(num_tokens)) == 0:
                return
        seconds = perf_counter() - began
        self._scheduler.record_step(num_tokens, seconds)
        if num_tokens == len(batch) + num_drafted:
            self._batch_drafters[len(batch)].record_step(num_drafted, seconds)
        for entry, span, logits in zip(batch, spans, results, strict=False):
            if entry in drafts:
                self._verify_draft(entry, span, logits)
                continue
            entry.slot.tokens += entry.tokens[span.position : span.position + len(span.tokens)]
            self._slots.checkpoint_if_due(entry)
            if logits:
                self._sample(entry, logits[0])

    def _share_drafts(self, batch: list[BatchEntry]) -> dict[BatchEntry, Sequence[int]]:
        """Choose drafts for the jobs that are decoding. A draft model serves only a lone job."""
        decoding = [entry for entry in batch if entry.num_generated and entry.num_pending == 1]
        # A decoder keeps the backup of only one recurrent state.
        if not (decoding and self._speculates) or self._decoder.recurrent:
            return {}
        guesses = []
        for entry in decoding:
            assert entry.drafter
            guesses.append(entry.drafter.look_up(entry.tokens, entry.max_draft_tokens))
        budget = self._decoder.batch_size - len(batch)
        lengths = self._batch_drafters[len(decoding)].draft_lengths(guesses, max(budget, 0))
        chosen = zip(decoding, guesses, lengths, strict=True)
        return {entry: guess.tokens[:length] for entry, guess, length in chosen if length}

    def _decode_speculatively(self, entry: BatchEntry) -> bool:
        """Decode a job's last token with a draft, which may be empty. False if no pass was run."""
        if not (entry.drafter and entry.num_generated and entry.num_pending == 1):
            return False
        decoder, sequence = self._decoder, entry.slot.sequence
        max_draft_tokens = min(entry.max_draft_tokens, decoder.batch_size - 1)
        draft = entry.drafter.draft(sequence, entry.tokens, max_draft_tokens)
        span = Span(sequence, len(entry.slot.tokens), [entry.tokens[-1], *draft], 1 + len(draft))
        began = perf_counter()
        if draft and decoder.recurrent:
            decoder.back_up(sequence)
        while not (results := decoder.decode([span])):
            if not self._slots.evict_idle():
                return False
        entry.drafter.record_step(len(draft), perf_counter() - began)
        self._verify_draft(entry, span, results[0])
        return True

    def _verify_draft(self, entry: BatchEntry, span: Span, rows: list[Logits]) -> None:
        """Sample until a token differs from the draft, and drop the rest from the KV cache."""
        slot, draft = entry.slot, span.tokens[1:]
        entry.job.drafted += len(draft)
        for computed, logits, drafted in zip(span.tokens, rows, [*draft, None], strict=True):
            slot.tokens.append(computed)
            if not self._sample(entry, logits) or entry.tokens[-1] != drafted:
                break
            entry.job.accepted += 1
        if len(slot.tokens) == span.position + len(span.tokens):
            return
        if self._decoder.recurrent:
            # The next step computes the accepted tokens again, along with its own.
            self._decoder.roll_back(slot.sequence, span.position)
            del slot.tokens[span.position :]
        else:
            self._decoder.truncate(slot.sequence, len(slot.tokens))

    def _sample(self, entry: BatchEntry, logits: Logits) -> bool:
        """Add a token to a job's reply. Returns whether the reply goes on."""
        if (token := entry.sampler(logits)) is None:
            self._retire(entry)
            return False
        entry.tokens.append(token)
        return True

    def _make_room(self, failed_tokens: int) -> int:
        """Handle a batch that did not fit. Returns the budget to retry on, or 0 to end the step."""
        if self._slots.evict_idle():
            return failed_tokens
        running = self._slots.running()
        if failed_tokens > len(running):
            return max(failed_tokens // 2, len(running))
        victim = _choose_victim(running)
        if len(running) > 1:
            self._preempt(victim)
        else:
            victim.job.fail(EngineFailed("The KV cache is full.", "Raise `context`."))
            self._release(victim)
        self._slots.erase(victim.slot)
        self._has_overflowed = len(running) > 1
        return 0

    def _preempt(self, entry: BatchEntry) -> None:
        self._queue.waiting.appendleft(entry)
        self._release(entry)

    def _retire(self, entry: BatchEntry) -> None:
        """Release a job that has ended. One that a stop string or a tool call ends is cancelled."""
        if self._speculates and entry.num_generated:
            self._earlier_replies.add(entry.job.cache_salt, entry.tokens[-entry.num_generated :])
        self._release(entry)

    def _release(self, entry: BatchEntry) -> None:
        self._slots.release(entry.slot)
        self._has_overflowed = False


def _choose_victim(entries: Sequence[BatchEntry]) -> BatchEntry:
    """Return the job of the lowest priority that was admitted last."""
    return max(entries, key=lambda entry: (-entry.rank, entry.slot.last_used))


def _build_spans(
    batch: Sequence[BatchEntry], drafts: dict[BatchEntry, Sequence[int]], budget: int
) -> list[Span]:
    """Take each job's pending tokens, up to its next checkpoint or media, within the budget."""
    spans = []
    for entry in batch:
        if budget <= 0:
            break
        start = len(entry.slot.tokens)
        tokens = entry.input_tokens(start, min([start + budget, *entry.planned_checkpoints]))
        if entry.pieces:
            tokens = list(itertools.takewhile(lambda token: token >= 0, tokens))
        num_logits = int(len(tokens) == entry.num_pending)
        draft = drafts.get(entry, ())
        spans.append(Span(entry.slot.sequence, start, [*tokens, *draft], num_logits + len(draft)))
        budget -= len(tokens) + len(draft)
    return spans

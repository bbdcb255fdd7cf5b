"""A batcher around a fake model, whose next token is a hash of what its KV cache really holds."""

import asyncio
import zlib
from array import array
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from infermux.sdk import (
    Batcher,
    Decoder,
    Job,
    Media,
    Piece,
    Sampling,
    SnapshotBudget,
    Snapshots,
    Token,
    Vocabulary,
)

SIZE = 1000
# The model answers ASK_END with END, and a sequence that holds POISON with NaN.
END, ASK_END, POISON, FIRST_WORD = 0, 1, 2, 3
IMAGE_TOKEN = -7
IMAGE = Media("image", b"pixels")
MAX_PASSES = 2000


def next_token(tokens):
    if tokens[-1] == ASK_END:
        return END
    return FIRST_WORD + zlib.crc32(array("q", tokens)) % (SIZE - FIRST_WORD)


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def prompt_of(seed, length=20):
    return continuation([SIZE - seed], length)


class FakeTokenizer:
    vocabulary = Vocabulary(
        size=SIZE,
        control=frozenset(),
        added=frozenset(),
        bos=None,
        eos=END,
        add_bos=False,
        ends=frozenset({END}),
    )


class FakeDecoder(Decoder):
    """With `recurrent`, the logits follow from `states`, which `truncate` does not rewind."""

    tokenizer = FakeTokenizer()

    def __init__(self, slots=2, capacity=4096, batch_size=64, recurrent=False):
        self.slots, self.capacity, self.batch_size = slots, capacity, batch_size
        self.recurrent = self.checkpointed = recurrent
        self.cells, self.states = defaultdict(list), defaultdict(list)
        self.passes = []
        self.after_pass = {}

    def _has_room(self, count):
        return sum(map(len, self.cells.values())) + count <= self.capacity

    def _append(self, sequence, token):
        self.cells[sequence].append(token)
        self.states[sequence].append(token)
        seen = (self.states if self.recurrent else self.cells)[sequence]
        logits = np.full(SIZE, np.nan if POISON in seen else 0, np.float32)
        logits[next_token(seen)] += 10
        return logits

    def decode(self, spans):
        count = sum(len(span.tokens) for span in spans)
        assert 0 < count <= self.batch_size
        assert len(self.passes) < MAX_PASSES
        if not self._has_room(count):
            return None
        results = []
        for span in spans:
            assert all(0 <= token < SIZE for token in span.tokens)
            assert span.position == len(self.cells[span.sequence])
            rows = [self._append(span.sequence, token) for token in span.tokens]
            results.append(rows[len(rows) - span.logits :])
        self.passes.append(spans)
        self.after_pass.pop(len(self.passes), lambda: None)()
        return results

    def can_resume(self, sequence, length, keep):
        return not self.recurrent or keep == length

    def least_prefix(self, length):
        return length if self.recurrent else 0

    def truncate(self, sequence, keep):
        del self.cells[sequence][keep:]
        if not keep:
            self.states[sequence] = []

    def share(self, source, target, keep):
        self.cells[target] = self.cells[source][:keep]
        self.states[target] = list(self.states[source])

    def back_up(self, sequence):
        self._backup = list(self.states[sequence])

    def roll_back(self, sequence, keep):
        self.states[sequence] = self._backup
        del self.cells[sequence][keep:]

    def state_size(self, sequence, *, checkpoint=False):
        return 8 * len(self.cells[sequence])

    def copy_state(self, sequence, target, *, checkpoint=False):
        target[:] = array("q", (self.states if checkpoint else self.cells)[sequence]).tobytes()

    def restore(self, sequence, state, *, checkpoint=False):
        tokens = array("q", bytes(state)).tolist()
        if not checkpoint:
            self.truncate(sequence, 0)
            if not self._has_room(len(tokens)):
                return False
            self.cells[sequence] = list(tokens)
        self.states[sequence] = tokens
        return True

    def pieces(self, media):
        return {IMAGE_TOKEN: Piece(media, 0, positions=4, size=4)}

    def decode_piece(self, piece, sequence, position):
        assert position == len(self.cells[sequence])
        for _ in range(piece.positions):
            self._append(sequence, IMAGE_TOKEN)
        return True

    def close(self):
        pass

    @property
    def num_computed_tokens(self):
        return sum(len(span.tokens) for spans in self.passes for span in spans)


class FlawedProposer:
    """Drafts the model's own tokens, except at every fifth position."""

    def propose(self, sequence, tokens, most):
        right = enumerate(continuation(tokens, most), len(tokens))
        return [token if at % 5 else FIRST_WORD for at, token in right]

    def use_threads(self, count):
        pass


@dataclass
class Reply:
    job: Job
    tokens: list[int] = field(default_factory=list)
    # The number of forward passes that had run when each token came.
    passes: list[int] = field(default_factory=list)
    endings: list[object] = field(default_factory=list)

    def is_right(self):
        expected = continuation(self.job.tokens, self.job.max_tokens)
        return (self.tokens, self.endings) == (expected, ["length"])


class Harness:
    """Runs a batcher on the test's own thread, so every step is repeatable."""

    def __init__(
        self, weights, budget=(0, 0), draft=None, speculate=False, kind=FakeDecoder, **settings
    ):
        self.decoder = kind(**settings)
        store, budget = Snapshots(), SnapshotBudget(*budget)
        checkpoints = None
        if self.decoder.checkpointed:
            checkpoints = store.for_model(weights, "checkpoints", budget, 2**20)
        self.batcher = Batcher(
            self.decoder,
            store.for_model(weights, "", budget),
            checkpoints=checkpoints,
            speculate=speculate or bool(draft),
            draft=draft,
        )
        # Where the loop would block for more work, it returns.
        queue = self.batcher._queue
        queue.wait = lambda or_until=bool, seconds=None: bool(queue.waiting) or or_until()

    def submit(self, prompt, max_tokens=10, *, after_pass=0, temperature=0, seed=None, **fields):
        async def create():
            sampling = Sampling(temperature=temperature, seed=seed)
            return Job(tokens=prompt, max_tokens=max_tokens, sampling=sampling, **fields)

        def receive(item):
            if isinstance(item, Token):
                reply.tokens.append(item.id)
                reply.passes.append(len(self.decoder.passes))
            else:
                reply.endings.append(item)

        reply = Reply(job := asyncio.run(create()))
        job.emit = job.finish = job.fail = receive
        if after_pass:
            self.decoder.after_pass[after_pass] = lambda: self.batcher.submit(job)
        else:
            self.batcher.submit(job)
        return reply

    def run(self):
        self.batcher.run()

    def ask(self, *arguments, **fields):
        reply = self.submit(*arguments, **fields)
        self.run()
        assert reply.is_right()
        return reply

"""A token-level engine that writes what a test says, in bytes, under any chat template.

Its text goes through the real prompt, parser and forcing code, as a model's does.
"""

import contextlib
import re

from infermux import sdk
from tests.support import EVERYTHING, write_gguf

END = 256
MARKERS = ("<bos>", "<|turn>", "<turn|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|image|>")


class Bytes:
    vocabulary = sdk.Vocabulary(
        size=END + 1 + len(MARKERS),
        control=frozenset(MARKERS),
        added=frozenset(),
        bos=END + 1,
        eos=END,
        add_bos=False,
        ends=frozenset({END}),
    )

    def encode(self, text):
        tokens = []
        for part in re.split(f"({'|'.join(map(re.escape, MARKERS))})", text):
            tokens += [END + 1 + MARKERS.index(part)] if part in MARKERS else part.encode()
        return tokens

    def piece(self, token):
        return bytes([token]) if token < END else ("", *MARKERS)[token - END].encode()


class Backend:
    def __init__(self, engine):
        self.tokenizer = engine.tokenizer
        self.engine, self.queue, self.last = engine, sdk.JobQueue(), []

    def submit(self, job):
        self.engine.jobs.append(job)
        self.queue.put(job)

    def media_tokens(self, media):
        return sdk.MediaTokens([sdk.content_token(media)] * 4, 4)

    def run(self):
        while self.queue.wait():
            job = self.queue.waiting.popleft()
            same = [a == b for a, b in zip(self.last, job.tokens, strict=False)]
            job.cached, self.last = [*same, False].index(False), job.tokens
            tokens = [*self.tokenizer.encode(self.engine.write(job)), self.tokenizer.vocabulary.eos]
            for token in tokens[: job.max_tokens]:
                job.emit(sdk.Token(token))
            job.finish("length" if len(tokens) > job.max_tokens else "stop")

    def stop(self):
        self.queue.close()

    def close(self):
        pass


class RawEngine(sdk.Engine):
    """`write` takes a job, and gives the model's text."""

    name, formats, backend = "raw", ("gguf",), Backend

    def __init__(self, write, tokenizer=None):
        self.write, self.jobs, self.tokenizer = write, [], tokenizer or Bytes()

    @sdk.hookimpl
    def infermux_engines(self):
        return [self]

    async def inspect(self, variant):
        return sdk.Capabilities(modalities=EVERYTHING.modalities, features=EVERYTHING.features)

    @contextlib.asynccontextmanager
    async def open(self, variant, placement):
        opening = sdk.open_token_model(lambda: self.backend(self), variant, placement.context)
        async with opening as model:
            yield model


def raw_variant(folder, template, context=200_000):
    source = write_gguf(folder / "raw.gguf", context=context)
    return {"engine": "raw", "source": str(source), "chat_template": template, "context": context}

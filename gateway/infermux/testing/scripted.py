"""An engine that does what a test tells it to."""

import asyncio
import contextlib
import io
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from infermux.sdk import (
    Capabilities,
    ContextLengthExceeded,
    Device,
    DeviceProbe,
    Embed,
    Embeddings,
    Engine,
    Event,
    Finish,
    FinishReason,
    GenerateImage,
    Images,
    Model,
    Placement,
    Request,
    Rerank,
    Scores,
    Segment,
    Speak,
    Speech,
    Started,
    StopScanner,
    Task,
    Text,
    TextDelta,
    ToolCall,
    Transcribe,
    Transcript,
    Translate,
    Usage,
    Variant,
    hookimpl,
)

Step = str | Event | Exception | float | threading.Event
Script = Iterable[Step] | Callable[[Request], Iterable[Step]]

_WORDS = tuple(f"word{number} " for number in range(64))
_POLL_SECONDS = 0.002


class ScriptedEngine(Engine):
    """Both an engine and its plugin. It plays `script` for each request, one step at a time:

    - a string is one token, subject to `stop` and `max_tokens`;
    - an event is yielded, and an exception is raised;
    - a float is a pause in seconds, and a `threading.Event` is waited for.

    `Started` and `Finish` are added where the script has none. Each word of the prompt counts as a
    token. Each load plays the pauses and exceptions of `loading`.

    Other operations work if `capabilities` lists them. They play the script's pauses and
    exceptions, unless it is a function, and then answer:

    - embed: the counts of the letters a to h;
    - rerank: the share of the query's words that a document has;
    - transcribe, speak: one second of transcript, or one piece of audio, for each of its strings;
    - generate_image: a plain image whose grey level is the seed.
    """

    def __init__(
        self,
        script: Script = _WORDS,
        *,
        name: str = "scripted",
        capabilities: Capabilities | None = None,
        loading: Iterable[Step] | Callable[[Placement], Iterable[Step]] = (),
        device_kinds: tuple[str, ...] = ("cpu",),
    ) -> None:
        self.name = name
        self.device_kinds = device_kinds
        self.script = script
        self.loading = loading
        self.capabilities = capabilities or Capabilities(context=4096)
        self.requests: list[Request] = []
        self.tasks: list[Any] = []
        self.loads: list[tuple[Variant, Placement]] = []
        self.loaded: list[ScriptedModel] = []
        # Generations and tasks in progress.
        self.active = 0

    @hookimpl
    def infermux_engines(self) -> list[Engine]:
        return [self]

    async def inspect(self, variant: Variant) -> Capabilities:
        return self.capabilities

    @contextlib.asynccontextmanager
    async def open(self, variant: Variant, placement: Placement) -> AsyncIterator[Model]:
        self.loads.append((variant, placement))
        for step in self.loading(placement) if callable(self.loading) else self.loading:
            await _wait_or_raise(step)
        model = ScriptedModel(self, variant, placement)
        self.loaded.append(model)
        try:
            yield model
        finally:
            self.loaded.remove(model)


class ScriptedProbe:
    """Both a probe and its plugin. It reports `devices`, which a test may change."""

    name = "scripted"

    def __init__(self, *devices: Device) -> None:
        self.devices = list(devices)

    @hookimpl
    def infermux_devices(self) -> list[DeviceProbe]:
        return [self]

    def probe(self) -> list[Device]:
        return list(self.devices)


class ScriptedModel(Model):
    def __init__(self, engine: ScriptedEngine, variant: Variant, placement: Placement) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._killed = asyncio.Event()
        self.variant = variant
        self.placement = placement

    def kill(self) -> None:
        """Have the model report its death. Safe from any thread."""
        self._loop.call_soon_threadsafe(self._killed.set)

    async def died(self) -> str:
        await self._killed.wait()
        return "it was killed"

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        engine = self._engine
        engine.requests.append(request)
        with self._active():
            prompt, context = _prompt_tokens(request), self.placement.context
            if context and prompt >= context:
                raise ContextLengthExceeded.of(prompt, context)
            stops, count, started = StopScanner(request.stop), 0, False
            reason: FinishReason = "stop"
            for step in engine.script(request) if callable(engine.script) else engine.script:
                if not isinstance(step, str | Event):
                    await _wait_or_raise(step)
                    continue
                if not started and not isinstance(step, Started):
                    yield Started()
                started = True
                if not isinstance(step, str):
                    reason = "tool_calls" if isinstance(step, ToolCall) else reason
                    yield step
                    if isinstance(step, Finish):
                        return
                    continue
                count += 1
                if text := stops.feed(step):
                    yield TextDelta(text)
                if stops.found or count == request.max_tokens:
                    reason = "stop" if stops.found else "length"
                    break
            if not started:
                yield Started()
            if text := stops.finish():
                yield TextDelta(text)
            yield Finish(reason, Usage(prompt, count), stops.found)

    async def embed(self, task: Embed) -> Embeddings:
        await self._play(task)
        texts = [item if isinstance(item, str) else "a " * len(item) for item in task.inputs]
        vectors = [[float(text.count(letter)) for letter in "abcdefgh"] for text in texts]
        return Embeddings(vectors, sum(len(text.split()) for text in texts))

    async def rerank(self, task: Rerank) -> Scores:
        await self._play(task)
        wanted, documents = set(task.query.split()), [text.split() for text in task.documents]
        scores = [len(wanted.intersection(words)) / (len(wanted) or 1) for words in documents]
        return Scores(scores, sum(map(len, documents)))

    async def transcribe(self, task: Transcribe) -> Transcript:
        said = await self._play(task)
        segments = [Segment(second, second + 1, text) for second, text in enumerate(said)]
        timed = segments if task.timestamps else [], segments if task.words else []
        return Transcript("".join(said), task.language or "en", *timed)

    async def translate(self, task: Translate) -> Transcript:
        return await self.transcribe(task)

    async def speak_stream(self, task: Speak) -> AsyncGenerator[Speech, None]:
        script = self._engine.script
        self._engine.tasks.append(task)
        with self._active():
            for step in [task.text] if callable(script) else script:
                await _wait_or_raise(step)
                if isinstance(step, str):
                    yield Speech(step.encode())

    async def generate_image(self, task: GenerateImage) -> Images:
        from PIL import Image

        await self._play(task)
        files = [io.BytesIO() for _ in range(task.count)]
        for seed, file in enumerate(files, task.seed or 0):
            Image.new("L", task.size or (8, 8), seed % 256).save(file, "PNG")
        return Images([file.getvalue() for file in files])

    async def _play(self, task: Task) -> list[str]:
        """Play the script's pauses and exceptions, and return its strings."""
        steps = [] if callable(self._engine.script) else list(self._engine.script)
        self._engine.tasks.append(task)
        with self._active():
            for step in steps:
                await _wait_or_raise(step)
        return [step for step in steps if isinstance(step, str)]

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        self._engine.active += 1
        try:
            yield
        finally:
            self._engine.active -= 1


async def _wait_or_raise(step: Step) -> None:
    if isinstance(step, Exception):
        raise step
    if isinstance(step, float):
        await asyncio.sleep(step)
    while isinstance(step, threading.Event) and not step.is_set():  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)


def _prompt_tokens(request: Request) -> int:
    if request.prompt is not None:
        return len(request.prompt.split() if isinstance(request.prompt, str) else request.prompt)
    parts = (part for message in request.messages for part in message.parts)
    return sum(len(part.text.split()) for part in parts if isinstance(part, Text))

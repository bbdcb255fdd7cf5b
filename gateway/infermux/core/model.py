"""The contract between the gateway and a loaded model."""

import asyncio
from collections.abc import AsyncGenerator, Collection
from pathlib import Path

from msgspec import Struct

from infermux.core.errors import InvalidModel, InvalidRequest
from infermux.core.events import Event
from infermux.core.operations import (
    Detokenize,
    Embed,
    Embeddings,
    GenerateImage,
    Images,
    Rerank,
    Scores,
    Speak,
    Speech,
    Tokenize,
    Tokenized,
    Transcribe,
    Transcript,
    Translate,
)
from infermux.core.request import Request
from infermux.core.variant import Variant


class ServerAddress(Struct, frozen=True):
    """Where a model's HTTP server is, and the headers that let the gateway in."""

    origin: str
    socket: Path | None = None
    headers: dict[str, str] = {}


class Model:
    """A loaded variant, as `Engine.open` yields it. Override only what the model can do.

    The gateway calls every method on its event loop, so no method may block. Calls for different
    requests overlap, up to `Placement.slots` at once. The gateway calls an operation's method only
    if `Capabilities.operations` lists the operation. For an operation that a plugin adds, define an
    async method of that name, and `NAME_stream` too if its answer comes in pieces.
    """

    # True if the generated text may still hold tool calls and reasoning for the gateway to parse.
    leaves_markup: bool = False
    # The chat template that the model's server renders, if it is known. The gateway reads it for
    # each request with tools, to find the tool syntax and what the server would leave out.
    chat_template: str | None = None
    # The latest lines that the model's process printed, for /admin/logs. Read once, after loading.
    process_log: Collection[str] | None = None
    # The model's HTTP server, to which /upstream relays requests.
    address: ServerAddress | None = None
    # True if `limit_snapshots` applies: the model's saved KV caches are in another process.
    has_own_snapshot_memory: bool = False
    # A count that rises while the model works, if it keeps one. An isolated model's process reads
    # it four times a second during a reply, to tell a long prefill or tool call from a hang.
    tokens_written: int | None = None

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        """Yield `Started`, then the reply's content, then `Finish`. Called once for each choice.

        Raise before `Started` if the request is wrong. The gateway closes the generator when the
        client leaves, and that must stop the work.
        """
        raise missing_method(self, "generate")

    async def embed(self, task: Embed) -> Embeddings:
        """Return a vector for each input. Called for a request to embed."""
        raise missing_method(self, "embed")

    async def rerank(self, task: Rerank) -> Scores:
        """Return a score for each document. Called for a request to rerank."""
        raise missing_method(self, "rerank")

    async def transcribe(self, task: Transcribe) -> Transcript:
        """Return the audio's whole text. Called for a transcription that is not streamed."""
        raise missing_method(self, "transcribe")

    async def transcribe_stream(self, task: Transcribe) -> AsyncGenerator[Transcript, None]:
        """Yield the audio's text in pieces. Called for a streamed transcription."""
        yield await self.transcribe(task)

    async def translate(self, task: Translate) -> Transcript:
        """Return the audio's text in English. Called for a translation that is not streamed."""
        raise missing_method(self, "translate")

    async def translate_stream(self, task: Translate) -> AsyncGenerator[Transcript, None]:
        """Yield the audio's text in English, in pieces. Called for a streamed translation."""
        yield await self.translate(task)

    async def speak(self, task: Speak) -> Speech:
        """Return the text as a whole audio file. Called by the default `speak_stream`."""
        raise missing_method(self, "speak")

    async def speak_stream(self, task: Speak) -> AsyncGenerator[Speech, None]:
        """Yield the audio file's bytes as they are made. Called for a request for speech."""
        yield await self.speak(task)

    async def voices(self) -> object | None:
        """Return the JSON for GET /v1/audio/voices, or None to list `Capabilities.voices`."""
        return None

    async def generate_image(self, task: GenerateImage) -> Images:
        """Return the images for a prompt. Called for a request for images."""
        raise missing_method(self, "generate_image")

    async def texts_to_tokens(self, task: Tokenize) -> Tokenized:
        """Tokenize texts. Called on any model, for /tokenize and for filling in the middle."""
        raise _no_tokenizer()

    async def tokens_to_text(self, task: Detokenize) -> str:
        """Turn token ids into text. Called on any model, for /detokenize."""
        raise _no_tokenizer()

    async def count_prompt_tokens(self, variant: Variant, request: Request) -> int | None:
        """Return what `Engine.count_tokens` would, or None.

        Called only if the engine's `hosting` is "child", so that counting starts no second process.
        """
        return None

    async def sleep(self) -> None:
        """Give up most of the devices' memory, in a way that is quicker to undo than a load.

        The scheduler calls this on an idle model in place of unloading it, if `Capabilities.sleep`
        is set. If it raises, the model is unloaded.
        """
        raise NotImplementedError

    async def wake(self) -> None:
        """Undo `sleep`. The scheduler calls this before it gives the model another request."""
        raise NotImplementedError

    async def died(self) -> str:
        """Wait until the model can no longer serve, and return the reason.

        The gateway awaits this for as long as the model is loaded, and unloads it on a return.
        """
        return await asyncio.Future[str]()

    def use_threads(self, count: int) -> None:
        """Take a hint to use at most `count` CPU threads from now on.

        Called whenever a model on the CPU starts or stops work, to share out the cores.
        """

    def use_idle_time(self, allowed: bool) -> None:
        """Take a hint on whether to work ahead while idle. It is allowed until this says otherwise.

        Called whenever any model starts or stops work. False while another one shares its device.
        """

    async def limit_snapshots(self, size_bytes: int) -> None:
        """Drop saved KV caches from memory until they fit in `size_bytes`.

        Called before each load and after each probe of the devices, if `has_own_snapshot_memory`.
        """


def missing_method(model: Model, operation: str) -> InvalidModel:
    cause = f"The engine declares `{operation}`, but its {type(model).__name__} has no such method."
    return InvalidModel(cause, "Define it, or leave it out of `Capabilities.operations`.")


def _no_tokenizer() -> InvalidRequest:
    cause = "This model's engine does not share its tokenizer."
    return InvalidRequest(cause, "Choose another model.", param="model")

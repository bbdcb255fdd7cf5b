"""The contract between the gateway and an engine plugin."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NewType

from msgspec import Struct

from infermux.core.devices import CPU, Device
from infermux.core.errors import EngineFailed, InvalidRequest
from infermux.core.events import Event
from infermux.core.offload import Offload, Split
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
from infermux.core.request import Feature, Modality, Request
from infermux.core.snapshot_room import SnapshotRoom

if TYPE_CHECKING:
    from infermux.core.builds import Build, BuildMaker, BuildReport

# Where a model runs: on a thread of the gateway, in an isolated child, in a server that the gateway
# starts, or in one that runs elsewhere.
Hosting = Literal["thread", "child", "server", "remote"]
# Joins the catalog's entry for a variant to the scheduler's view of it. It is never used again, so
# a variant that has left the config keeps its own while it serves its last requests.
VariantId = NewType("VariantId", int)


class Weights(Struct, frozen=True, kw_only=True):
    """Model files on this machine, checked to be whole."""

    format: str
    # The file (the first one of a split GGUF) or the folder to hand to the engine.
    path: Path
    files: tuple[Path, ...]
    # True in the hub cache and our own, where no file is ever rewritten in place. Mapping any
    # other file into memory lets a `cp` over it kill the process.
    immutable: bool = False
    # The GGUF that gives a GGUF model vision or audio input, if one was found beside it.
    projector: Path | None = None
    # The `WeightsFormat` that found them. Without it, the installed one of that name reads them.
    reader: Any = None


class MemoryEstimate(Struct, frozen=True, kw_only=True):
    """The bytes that an instance will take."""

    # On its devices: the weights and working buffers, each slot, and each token of context.
    fixed: int = 0
    per_slot: int = 0
    per_token: int = 0
    # On each device other than the CPU, however many it is spread over.
    per_device: int = 0
    # In system memory, wherever it runs.
    host: int = 0
    # True if the gateway can see the real figure, by watching memory while the model loads.
    measurable: bool = False
    # True if, on a CPU, the context takes up memory only as it fills.
    lazy_context: bool = False
    # What else it gains on a CPU after its first reply. This is added to the figure that is seen.
    # The other fields must allow for it already.
    cpu_growth: int = 0
    # Mapped bytes that it is done with once it has repacked them. They are taken from that figure.
    cpu_reclaimable: int = 0


class Sleep(Struct, frozen=True, kw_only=True):
    """What a model that is a `Sleeper` holds while it sleeps, in bytes."""

    # The kinds of device on which it can.
    kinds: tuple[str, ...]
    # What stays on each device, and what moves to system memory.
    per_device: int
    host: int


class Capabilities(Struct, frozen=True, kw_only=True):
    """What an engine can really do with a variant's weights."""

    operations: frozenset[str] = frozenset({"generate"})
    modalities: frozenset[Modality] = frozenset({"text"})
    features: frozenset[Feature] = frozenset()
    # The model's own window in tokens, if it is known.
    context: int | None = None
    memory: MemoryEstimate = MemoryEstimate()
    # Whether it can be spread over cards of one kind: in any shares, or only in equal ones.
    spread: Literal["none", "any", "even"] = "none"
    # The numbers of cards that it can be spread over, if not every number will do.
    card_counts: tuple[int, ...] = ()
    # Kinds of device that this variant cannot use although its engine lists them, with the reason.
    refusals: dict[str, str] = {}
    sleep: Sleep | None = None
    # True if it keeps its KV cache in `Snapshots`, so that it survives unloading.
    saves_state: bool = False
    # True if it can use a variant's `draft`.
    drafts: bool = False
    # Request fields unknown to the API that this engine wants in `Request.extra`.
    forward: frozenset[str] = frozenset()
    # True if it should get a process of its own, unless the config says `isolation = "none"`.
    isolate: bool = False
    # Its layers, if some of them can stay in system memory when the cards are too small.
    offload: Offload | None = None
    # Each of the variant's `adapters`, with None if it can be applied, or else why it cannot.
    adapters: dict[str, str | None] = {}
    # How many replies it writes at once, if further requests wait inside it.
    parallel: int | None = None
    # True if it would leave tools out of a prompt, so that the gateway must put them into words.
    needs_tool_prompt: bool = False
    # True if it heeds `truncate` and `max_tokens` itself, when it embeds or reranks.
    truncates: bool = False
    # What an embedder expects before a text, by name. The one named "" is the default.
    prompts: dict[str, str] = {}
    # True if it is given `prompt_name` and `input_type`, and puts the prompt there itself.
    adds_prompts: bool = False
    # True if it heeds `Request.cache_salt`. Otherwise, among several keys, none is told its count
    # of cached tokens.
    salts_cache: bool = False
    # True if its build lacks this CPU's vector instructions. Unless it has a card to run on, a
    # later engine that can do as much with the variant is then chosen in its place.
    slow_on_cpu: bool = False
    # What a request for speech may give as its `voice`.
    voices: tuple[str, ...] = ()


class Variant(Struct, frozen=True, kw_only=True):
    """One engine with one set of weights: what the user asked for, and what was found."""

    model: str
    name: str
    source: str = ""
    weights: Weights | None = None
    # A small model with the same vocabulary, for speculative decoding.
    draft: Weights | None = None
    # The paths of the LoRA adapters that requests may name. `open` gets only the usable ones.
    adapters: tuple[str, ...] = ()
    chat_template: str | None = None
    # The name of its tool syntax, if the config overrides the template's.
    parser: str | None = None
    # The `ToolSyntax` classes to choose from. With none, the installed ones are used.
    tool_syntaxes: tuple[Any, ...] = ()
    # What the config says that the model takes, for an engine that cannot find out.
    modalities: frozenset[Modality] | None = None
    # What the config says that the model is for, where its files would not show it.
    task: str | None = None
    # For a process that runs it: more variables, and the Python of another environment.
    env: dict[str, str] = {}
    python: Path | None = None
    # Seconds without any output, with requests waiting, before such a process counts as hung.
    hang_timeout: float = 900
    # An instance of the engine's own `options` type.
    options: Any = None
    # The engine that accepted it, and what `inspect` said. Both are set once that has returned.
    engine: str = ""
    capabilities: Capabilities = Capabilities()

    def check_adapter(self, request: Request) -> None:
        """An adapter's file may have come or gone since this variant was loaded."""
        if request.adapter and request.adapter not in self.adapters:
            cause = f"The adapter {request.adapter} could not be used when the model was loaded."
            raise InvalidRequest(cause, "Check the file, and unload the model.", param="model")


class SealingKey(Struct, frozen=True):
    """Encrypts the snapshots of requests that have `store: false`. It is never written down."""

    secret: bytes
    # Where those snapshots go. It is deleted when the gateway stops.
    folder: str

    def __repr__(self) -> str:
        return "SealingKey()"


class SnapshotBudget(Struct, frozen=True):
    """The bytes that saved state may take."""

    memory: int = 0
    disk: int = 0
    # Lowers `memory` to what the models leave of the CPU's budget.
    room: SnapshotRoom | None = None
    sealing_key: SealingKey | None = None


class Placement(Struct, frozen=True, kw_only=True):
    """Where a variant is to be loaded, and how large."""

    devices: tuple[Device, ...]
    # The bytes reserved on each of them.
    memory: tuple[int, ...] = ()
    # Tokens in the pool that all slots share. None when neither config nor engine gave a window.
    context: int | None
    slots: int
    # The CPU threads that it may use.
    threads: int = 1
    snapshots: SnapshotBudget = SnapshotBudget()
    # For a variant with an `Offload`, unless all of it is on one device.
    split: Split | None = None


class ServerAddress(Struct, frozen=True):
    """Where a model's HTTP server is, and the headers that let the gateway in."""

    origin: str
    socket: Path | None = None
    headers: dict[str, str] = {}


class PlannedGguf(Struct, frozen=True, kw_only=True):
    """A GGUF that safetensors could be converted to, described before any weights are fetched."""

    # Its quantization, such as "Q4_K_M".
    precision: str
    # The `model_type` in the model's config.json.
    model_type: str
    # Its `general.architecture`, once the converter has named that.
    architecture: str | None = None
    has_projector: bool = False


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

    @property
    def tokens_written(self) -> int | None:
        """A count that rises while the model works, or None if the model keeps none.

        An isolated model's process reads it four times a second during a reply, to tell a long
        prefill or tool call from a hang.
        """
        return None

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        """Yield `Started`, then the reply's content, then `Finish`. Called once for each choice.

        Raise before `Started` if the request is wrong. The gateway closes the generator when the
        client leaves, and that must stop the work.
        """
        raise InvalidRequest("This model does not generate text.", "Choose a chat model.")

    async def embed(self, task: Embed) -> Embeddings:
        """Return a vector for each input. Called for a request to embed."""
        raise unsupported_operation("embed")

    async def rerank(self, task: Rerank) -> Scores:
        """Return a score for each document. Called for a request to rerank."""
        raise unsupported_operation("rerank")

    async def transcribe(self, task: Transcribe) -> Transcript:
        """Return the audio's whole text. Called for a transcription that is not streamed."""
        raise unsupported_operation("transcribe")

    async def transcribe_stream(self, task: Transcribe) -> AsyncGenerator[Transcript, None]:
        """Yield the audio's text in pieces. Called for a streamed transcription."""
        yield await self.transcribe(task)

    async def translate(self, task: Translate) -> Transcript:
        """Return the audio's text in English. Called for a translation that is not streamed."""
        raise unsupported_operation("translate")

    async def translate_stream(self, task: Translate) -> AsyncGenerator[Transcript, None]:
        """Yield the audio's text in English, in pieces. Called for a streamed translation."""
        yield await self.translate(task)

    async def speak(self, task: Speak) -> Speech:
        """Return the text as a whole audio file. Called by the default `speak_stream`."""
        raise unsupported_operation("speak")

    async def speak_stream(self, task: Speak) -> AsyncGenerator[Speech, None]:
        """Yield the audio file's bytes as they are made. Called for a request for speech."""
        yield await self.speak(task)

    async def voices(self) -> object | None:
        """Return the JSON for GET /v1/audio/voices, or None to list `Capabilities.voices`."""
        return None

    async def generate_image(self, task: GenerateImage) -> Images:
        """Return the images for a prompt. Called for a request for images."""
        raise unsupported_operation("generate_image")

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

    async def limit_snapshots(self, size_bytes: int) -> None:
        """Drop saved KV caches from memory until they fit in `size_bytes`.

        Called before each load and after each probe of the devices, if `has_own_snapshot_memory`.
        """


def unsupported_operation(name: str) -> EngineFailed:
    return EngineFailed(f"This model's engine cannot {name}.", "Correct its `task`.")


def _no_tokenizer() -> InvalidRequest:
    cause = "This model's engine does not share its tokenizer."
    return InvalidRequest(cause, "Choose another model.", param="model")


class Engine:
    """A way to run models. A subclass must set `name`, and define `inspect` and `open`.

    A plugin makes one instance, which serves all variants. The gateway calls every method on its
    event loop, so no method may block, unless its docstring says otherwise.
    """

    # What a variant's `engine` is set to in a config. Stored measurements are keyed by it.
    name: str = ""
    # What the engine reads, best first: names of weights formats, such as "gguf", or "url". With
    # none, the engine gets `source` as it was written, and is used only where the config names it.
    formats: tuple[str, ...] = ()
    # True if the engine is to get only what no other can read, unless the config names it.
    last_resort: bool = False
    # Why the engine does not exist on an operating system, by "linux", "darwin" or "windows".
    not_on: Mapping[str, str] = MappingProxyType({})
    # The schema of a variant's `options` table. `Variant.options` is an instance of it.
    options: type[Struct] = Struct
    # The kinds of device that the engine runs on, best first. A remote server has none.
    device_kinds: tuple[str, ...] = (CPU,)
    # Where the engine's models run. The registry makes this "remote" if `device_kinds` is empty.
    hosting: Hosting = "thread"
    # The modules that the engine imports on use, each with its package. `doctor` tries them.
    libraries: Mapping[str, str] = MappingProxyType({})

    async def inspect(self, variant: Variant) -> Capabilities:
        """Say what the engine can do with a variant, and how much memory that takes.

        Called once the weights are on disk, for listings and before each load. It must not load
        the model. Raise `InvalidModel` to pass the variant on to the next engine.
        """
        raise NotImplementedError

    def open(self, variant: Variant, placement: Placement) -> AbstractAsyncContextManager[Model]:
        """Load the variant on entering the context, and unload it on leaving.

        Called once the scheduler has reserved `placement.memory`, which it gives to others as soon
        as the context has ended. Raise `OutOfMemory` to be called again with more room.
        """
        raise NotImplementedError

    def unavailable(self) -> str | None:
        """Return why the engine cannot run here, with the command that fixes it, or None.

        Called often, and by an idle gateway, so it must be quick and import no large library.
        """
        return None

    async def refuses(self, device: Device) -> str | None:
        """Return why the engine cannot use a device, with the command that fixes it, or None.

        Called for each device of the engine's kinds, when the device appears and after an install.
        """
        return None

    async def refuses_gguf(self, variant: Variant, planned: PlannedGguf) -> str | None:
        """Return why the engine could not run a GGUF that is yet to be made, or None.

        Called for an engine that reads GGUF, before safetensors are fetched to be converted.
        `variant` has no weights yet.
        """
        return None

    async def count_tokens(self, variant: Variant, request: Request) -> int | None:
        """Return the prompt's exact length without loading the model, or None if that is unknown.

        Called by the routes that count tokens, and before a load for a prompt that may not fit.
        """
        return None

    async def discover(self, variant: Variant) -> list[str]:
        """List the models of the server at `variant.source`, as values for `options.model`.

        Called for each of the config's `[remotes]`, at start-up and every `probe_interval`.
        """
        raise NotImplementedError

    def builds(self, devices: Sequence[Device]) -> Sequence["Build"]:
        """List the builds that suit these devices, best first. If none does, raise with a remedy.

        Called by `infermux engines install`, and by the gateway to suggest that command.
        """
        raise NotImplementedError

    @property
    def build_maker(self) -> "BuildMaker | None":
        """What installs the engine, if `builds` is not enough. Its type is in `sdk.unstable`."""
        return None

    async def describe_build(self) -> "BuildReport | None":
        """Describe the build that the engine would run, or return None to report its packages.

        Called for `infermux engines` and `infermux doctor`, only while the engine is available.
        """
        return None

    @property
    def can_count_tokens(self) -> bool:
        return type(self).count_tokens is not Engine.count_tokens

    @property
    def can_discover(self) -> bool:
        return type(self).discover is not Engine.discover

    @property
    def is_installable(self) -> bool:
        return type(self).builds is not Engine.builds

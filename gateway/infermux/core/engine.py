"""The contract between the gateway and an engine plugin."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import AbstractAsyncContextManager, aclosing
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NewType, Protocol, runtime_checkable

from msgspec import Struct

from infermux.core.devices import CPU, Device
from infermux.core.errors import EngineFailed, InvalidRequest
from infermux.core.events import Event
from infermux.core.offload import Offload, Split
from infermux.core.operations import DETOKENIZE, TOKENIZE, Task
from infermux.core.request import Feature, Modality, Request
from infermux.core.snapshot_room import SnapshotRoom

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


class Model(Protocol):
    """A loaded variant. Subclass it to inherit the defaults."""

    # True if its text may still hold tool calls and thoughts, which the gateway is to find.
    leaves_markup: bool = False
    # For such a model: the chat template that its server renders, if that is known. It gives the
    # tool syntax, unless the config names a `parser`, and shows what the server would leave out.
    chat_template: str | None = None
    # The latest output of its process, if it has one, for /admin/logs.
    process_log: Collection[str] | None = None
    # Its server, if it has one, for /upstream.
    address: ServerAddress | None = None

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        """Yield `Started`, content and `Finish`. Closing the generator must stop the work."""
        raise InvalidRequest("This model does not generate text.", "Choose a chat model.")

    async def run_operation(self, name: str, task: Task) -> Any:
        """Do an operation other than generating, through the method that has its name."""
        if not (method := getattr(self, name, None)):
            if name in (TOKENIZE, DETOKENIZE):
                cause = "This model's engine does not share its tokenizer."
                raise InvalidRequest(cause, "Choose another model.", param="model")
            raise EngineFailed(f"This model's engine cannot {name}.", "Correct its `task`.")
        return await method(task)

    async def stream_operation(self, name: str, task: Task) -> AsyncGenerator[Any, None]:
        """Its answer in pieces, from the generator `NAME_stream`. Without one, it comes whole."""
        if method := getattr(self, f"{name}_stream", None):
            async with aclosing(method(task)) as pieces:
                async for piece in pieces:
                    yield piece
        else:
            yield await run_operation(self, name, task)

    async def died(self) -> str:
        """Return, with the reason, once the model can no longer serve."""
        never: asyncio.Future[str] = asyncio.Future()
        return await never

    def use_threads(self, count: int) -> None:
        """A hint to use no more CPU threads than this for now, since other models are at work."""
        return


class Engine(Protocol):
    """A way to run models. Subclass it to inherit the defaults."""

    name: str
    # What it reads, best first: names of weights formats, such as "gguf", or "url". An engine that
    # lists none gets `source` as written, and is used only where the config names it.
    formats: tuple[str, ...] = ()
    # True if, unless the config names it, it gets only what no other engine can read or convert.
    last_resort: bool = False
    # Why it does not exist on an operating system, by "linux", "darwin" or "windows".
    not_on: Mapping[str, str] = MappingProxyType({})
    # The schema of a variant's `options` table.
    options: type[Struct] = Struct
    # The kinds of device that it runs on, best first. None, for a server that runs elsewhere.
    device_kinds: tuple[str, ...] = (CPU,)
    # Where its models run. One with no kind of device is "remote", whatever this says.
    hosting: Hosting = "thread"

    # The modules that it imports on use, each with the package to install. `doctor` tries them.
    libraries: Mapping[str, str] = MappingProxyType({})

    def unavailable(self) -> str | None:
        """Why the engine cannot run here, with the command that fixes it. Imports nothing big."""
        return None

    async def refuses(self, device: Device) -> str | None:
        """Why it cannot use a device of one of its kinds, with the command that fixes it."""
        return None

    async def inspect(self, variant: Variant) -> Capabilities:
        """Describe a variant without loading it, or raise `InvalidModel`."""

    def open(self, variant: Variant, placement: Placement) -> AbstractAsyncContextManager[Model]:
        """Load the variant. Leaving the context unloads it and returns its memory."""


# The first release's engines and models need subclass nothing, so they may lack a later member.


def hosting_of(engine: Engine) -> Hosting:
    return getattr(engine, "hosting", Engine.hosting) if engine.device_kinds else "remote"


def not_on(engine: Engine) -> Mapping[str, str]:
    return getattr(engine, "not_on", Engine.not_on)


async def run_operation(model: Model, name: str, task: Task) -> Any:
    return await getattr(type(model), "run_operation", Model.run_operation)(model, name, task)


def stream_operation(model: Model, name: str, task: Task) -> AsyncGenerator[Any, None]:
    return getattr(type(model), "stream_operation", Model.stream_operation)(model, name, task)


@runtime_checkable
class TokenCounter(Protocol):
    """An engine that can measure a prompt without loading the model."""

    async def count_tokens(self, variant: Variant, request: Request) -> int: ...


class PlannedGguf(Struct, frozen=True, kw_only=True):
    """A GGUF that safetensors could be converted to, before any weights have been fetched."""

    # Its quantization, such as "Q4_K_M".
    precision: str
    # The `model_type` in the model's config.json.
    model_type: str
    # Its `general.architecture`, once the converter has named that.
    architecture: str | None = None
    has_projector: bool = False


@runtime_checkable
class GgufJudge(Protocol):
    """An engine that reads GGUF, and can tell before a conversion whether it would run the result.

    Any other engine that reads GGUF is assumed to run it.
    """

    async def refuses_gguf(self, variant: Variant, planned: PlannedGguf) -> str | None:
        """Why it could not run the model, as a sentence. `variant` has no weights yet."""


@runtime_checkable
class Sleeper(Protocol):
    """A model that can give up most of its devices' memory, and resume sooner than it loads."""

    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...


@runtime_checkable
class Discoverer(Protocol):
    """An engine that can list the models of a server."""

    async def discover(self, variant: Variant) -> list[str]:
        """The names that `options.model` may take."""

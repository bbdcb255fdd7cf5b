"""What an engine is told about a variant, and what it answers."""

from pathlib import Path
from typing import Any, Literal, NewType

from msgspec import Struct

from infermux.core.errors import InvalidRequest
from infermux.core.offload import Offload
from infermux.core.request import Feature, Modality, Request

# Joins the catalog's entry for a variant to the scheduler's view of it. An id is never reused, so
# a variant that has left the config can still serve its last requests.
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
    # The `WeightsFormat` that found the files. If None, the installed format of that name is used.
    reader: Any = None
    # A multi-token prediction head that was published beside a GGUF model, if it is here.
    mtp_head: Path | None = None


class MemoryEstimate(Struct, frozen=True, kw_only=True):
    """The bytes that an instance will take."""

    # On the devices: for the weights and working buffers, for each slot, and for each token.
    fixed: int = 0
    per_slot: int = 0
    per_token: int = 0
    # The overhead on each device other than the CPU.
    per_device: int = 0
    # In system memory, whichever devices the model runs on.
    host: int = 0
    # True if the gateway can see the real figure, by watching memory while the model loads.
    measurable: bool = False
    # True if, on a CPU, the context takes up memory only as it fills.
    lazy_context: bool = False
    # How much the model grows on a CPU after its first reply. The gateway adds this to the size
    # that it measures. The estimates above must include it already.
    cpu_growth: int = 0
    # Mapped weights that are not read again once repacked. The gateway subtracts these from it.
    cpu_reclaimable: int = 0


class Sleep(Struct, frozen=True, kw_only=True):
    """The bytes that a model holds between `Model.sleep` and `Model.wake`."""

    # The kinds of device on which the model can sleep.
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
    # Whether the model can be spread over cards of one kind: in any shares, or only in equal ones.
    spread: Literal["none", "any", "even"] = "none"
    # The numbers of cards that it can be spread over, if not every number will do.
    card_counts: tuple[int, ...] = ()
    # Kinds of device that this variant cannot use although its engine lists them, with the reason.
    refusals: dict[str, str] = {}
    sleep: Sleep | None = None
    # True if the engine keeps the KV cache in `Snapshots`, so that the cache survives unloading.
    saves_state: bool = False
    # True if the engine can use a variant's `draft`.
    drafts: bool = False
    # Request fields unknown to the API that this engine wants in `Request.extra`.
    forward: frozenset[str] = frozenset()
    # True if the model should run in a child process, unless the config has `isolation = "none"`.
    isolate: bool = False
    # The model's layers, if some of them can stay in system memory when the cards are too small.
    offload: Offload | None = None
    # Each of the variant's `adapters`, with None if it can be applied, or else why it cannot.
    adapters: dict[str, str | None] = {}
    # How many replies the engine generates at once, if it queues further requests itself.
    parallel: int | None = None
    # True if the engine would leave tools out of a prompt, so the gateway must describe them.
    needs_tool_prompt: bool = False
    # True if the engine applies `truncate` and `max_tokens` itself, when it embeds or reranks.
    truncates: bool = False
    # What an embedder expects before a text, by name. The one named "" is the default.
    prompts: dict[str, str] = {}
    # True if the engine takes `prompt_name` and `input_type`, and adds the prompt itself.
    adds_prompts: bool = False
    # True if the engine keeps caches apart by `Request.cache_salt`. If it does not, and there are
    # several tenants, the gateway hides the count of cached tokens.
    salts_cache: bool = False
    # True if the engine's build lacks this CPU's vector instructions. Unless it has a card to run
    # on, the gateway then prefers any other engine that can do as much with the variant.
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
    # The name of the tool syntax, if the config overrides the template's.
    parser: str | None = None
    # The `ToolSyntax` classes to choose from. With none, the installed ones are used.
    tool_syntaxes: tuple[Any, ...] = ()
    # What the config says that the model takes, for an engine that cannot find out.
    modalities: frozenset[Modality] | None = None
    # What the config says that the model is for, where its files would not show it.
    task: str | None = None
    # For the model's process: more environment variables, and the Python of another environment.
    env: dict[str, str] = {}
    python: Path | None = None
    # Seconds without any output, with requests waiting, before such a process counts as hung.
    hang_timeout: float = 900
    # An instance of the engine's own `options` type.
    options: Any = None
    # The engine that accepted the variant, and its `inspect`'s answer. Both are set for `open`.
    engine: str = ""
    capabilities: Capabilities = Capabilities()

    def check_adapter(self, request: Request) -> None:
        """Refuse an adapter that was not usable at load time, even if its file is there by now."""
        if request.adapter and request.adapter not in self.adapters:
            cause = f"The adapter {request.adapter} could not be used when the model was loaded."
            raise InvalidRequest(cause, "Check the file, and unload the model.", param="model")


class PlannedGguf(Struct, frozen=True, kw_only=True):
    """A GGUF that safetensors could be converted to, described before any weights are fetched."""

    # Its quantization, such as "Q4_K_M".
    precision: str
    # The `model_type` in the model's config.json.
    model_type: str
    # Its `general.architecture`, once the converter has named that.
    architecture: str | None = None
    has_projector: bool = False

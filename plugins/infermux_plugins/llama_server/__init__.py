"""The `llama-server` engine: llama.cpp's own server."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, get_args

import msgspec

from infermux.sdk import (
    UNIX_SOCKETS,
    Capabilities,
    Device,
    Engine,
    Feature,
    InfermuxError,
    InvalidModel,
    Launch,
    Metadata,
    ModelSnapshots,
    Placement,
    Sampling,
    ServerEngine,
    SnapshotBudget,
    Snapshots,
    Variant,
    Workspace,
    as_arguments,
    device_masks,
    hookimpl,
    quote,
    read_header,
    read_metadata,
)
from infermux.sdk.unstable import BuildReport, PlannedGguf
from infermux_plugins.llama_builds.cards import device_names, needs_addresses
from infermux_plugins.llama_builds.maker import LlamaBuildMaker
from infermux_plugins.llama_builds.pins import INSTALL, NUMBER, UPDATE
from infermux_plugins.llama_builds.program import ProgramInspector
from infermux_plugins.llama_builds.rpc import CLIENT_ENVIRONMENT, LlamaRpc
from infermux_plugins.llama_server.arguments import (
    CHECKPOINTS,
    offload_flags,
    settings_of,
    with_rpc_flags,
)
from infermux_plugins.llama_server.devices import CARD_KINDS, refusal
from infermux_plugins.llama_server.model import LlamaServerModel
from infermux_plugins.llama_server.options import Options
from infermux_plugins.llama_server.slots import ServerSlots
from infermux_plugins.llama_server.speculation import (
    MTP_DRAFT_TOKENS,
    draft_kind_of,
    speculates,
    speculation_flags,
)
from infermux_plugins.llamacpp.adapters import adapter_verdicts
from infermux_plugins.llamacpp.loadable import check_loadable
from infermux_plugins.llamacpp.memory import Sizes, checkpoint_size, estimate, estimate_for_task
from infermux_plugins.llamacpp.options import uses_long_rope

# llama-server's own sampling defaults differ from every other engine's.
_NEUTRAL_SAMPLING = Sampling(temperature=1, top_p=1, top_k=0, min_p=0, repetition_penalty=1)
_FORWARDED_FIELDS = (
    *("ignore_eos", "grammar", "typical_p", "top_n_sigma", "n_indent", "t_max_predict_ms"),
    *("mirostat", "mirostat_tau", "mirostat_eta", "dynatemp_range", "dynatemp_exponent"),
    *("xtc_probability", "xtc_threshold", "dry_multiplier", "dry_base", "dry_allowed_length"),
    *("dry_penalty_last_n", "dry_sequence_breakers"),
)
_SAMPLING_FLAGS = {"temperature": "--temp", "repetition_penalty": "--repeat-penalty"}


class LlamaServerEngine(LlamaBuildMaker, LlamaRpc, ServerEngine):
    name = "llama-server"
    formats = ("gguf",)
    options = Options
    model_class: type[LlamaServerModel] = LlamaServerModel
    device_kinds = (*CARD_KINDS, "cpu")
    programs = (("llama-server",), ("llama", "serve"))
    install = f"Run {INSTALL}"

    def __init__(self) -> None:
        self._programs = ProgramInspector()
        self._snapshots = Snapshots()

    async def describe_build(self) -> BuildReport:
        program = self.program(Variant(model="", name="", options=Options()))
        report, on_path = await self._programs.report(program, {}), self._find(None)
        if program != self._managed():
            return msgspec.structs.replace(report, source=program[0])
        unused = (
            f"The llama-server on PATH ({on_path[0]}) is not used. To use it, install with"
            " `--from` its folder, or name it in a variant's `options.command`."
            if on_path and on_path != program
            else ""
        )
        return msgspec.structs.replace(report, notes=(unused,) if unused else ())

    async def refuses_gguf(self, variant: Variant, planned: PlannedGguf) -> str | None:
        if not planned.architecture:
            return None
        return await self._refuses_architecture(variant, planned.architecture)

    async def _refuses_architecture(self, variant: Variant, architecture: str) -> str | None:
        """Return why the variant's program cannot run this architecture, or None if it can."""
        program = self.program(variant)
        if _takes_placeholders(program) or await self._programs.knows(
            program, variant.env, architecture
        ):
            return None
        remedy = f"Run {UPDATE} for the latest llama.cpp."
        if program != self._managed():
            remedy = f"Update it, or let {INSTALL} and {UPDATE} supply one."
        return f"This llama-server does not know the architecture {quote(architecture)}. {remedy}"

    async def refuses(self, device: Device) -> str | None:
        if device.kind == "cpu":
            return None
        program = self.program(Variant(model="", name="", options=Options()))
        listed = await self._programs.devices(program, {})
        return refusal(device.kind, listed, managed=program == self._managed())

    async def inspect(self, variant: Variant) -> Capabilities:
        assert variant.weights
        options: Options = variant.options
        program = self.program(variant)
        metadata = await asyncio.to_thread(read_metadata, variant.weights)
        operations = {variant.task or metadata.operation}
        memory, offload = await asyncio.to_thread(_sizes, variant, metadata)
        if "audio" in metadata.modalities:
            operations |= {"generate", "transcribe"}
        elif "transcribe" in operations:
            raise InvalidModel("The model has no audio projector.", "Remove `task`.")
        template = variant.chat_template or metadata.chat_template or ""
        if unknown := await self._refuses_architecture(variant, metadata.architecture):
            raise InvalidModel(unknown)
        refusals, build = {}, BuildReport()
        if not _takes_placeholders(program):
            listed = await self._programs.devices(program, variant.env)
            managed = program == self._managed()
            refusals = {kind: refusal(kind, listed, managed=managed) for kind in CARD_KINDS}
            build = await self._programs.report(program, variant.env)
        # Older builds, such as b9222, abort on many splits of a model with per-layer embeddings.
        header = await asyncio.to_thread(read_header, variant.weights.path)
        per_layer = header.get("{arch}.embedding_length_per_layer_input")
        if cannot_split := per_layer and build.number < NUMBER:
            offload = offload if offload and offload.manual else None
        return Capabilities(
            operations=frozenset(operations),
            modalities=metadata.modalities,
            features=frozenset(get_args(Feature)),
            needs_tool_prompt="tools" not in template,
            context=metadata.context,
            memory=memory,
            offload=offload,
            spread="none" if cannot_split else "any",
            drafts=True,
            salts_cache=True,
            slow_on_cpu=bool(build.missing_instructions),
            prompts=metadata.prompts,
            adapters=await asyncio.to_thread(_adapter_verdicts, variant),
            parallel=options.parallel if "generate" in operations else 1,
            saves_state=_saves_state(program, variant, "generate" in operations),
            refusals={k: why for k, why in refusals.items() if why and not options.device_names},
            forward=frozenset((*_FORWARDED_FIELDS, *options.forward)),
        )

    @contextlib.asynccontextmanager
    async def open(self, variant: Variant, placement: Placement) -> AsyncIterator[LlamaServerModel]:
        async with self._run_server(self.model_class, variant, placement) as model:
            # A variant's `args` may name another chat template.
            await model.ask_for_template()
            if variant.adapters:
                # A request through /upstream would otherwise have every adapter applied.
                await model.call("POST", f"{model.origin}/lora-adapters", [])
            saves = (await self.inspect(variant)).saves_state and bool(placement.snapshots.disk)
            model.slots = await self._build_slots(model, variant, placement, saves=saves)
            model.chooses_slots = saves
            try:
                yield model
            finally:
                await model.slots.save_all()

    async def _build_slots(
        self, model: LlamaServerModel, variant: Variant, placement: Placement, *, saves: bool
    ) -> ServerSlots:
        assert variant.weights
        snapshots = ModelSnapshots(Snapshots(), "", enabled=False)
        if saves:
            snapshots = await asyncio.to_thread(self._snapshots_of, variant, placement)
        metadata = await asyncio.to_thread(read_metadata, variant.weights)
        count = min(variant.options.parallel, placement.slots)
        # A variant's `args` may have changed the number of slots.
        with contextlib.suppress(InfermuxError, ValueError, LookupError):
            props = await model.call("GET", f"{model.origin}/props")
            count = msgspec.json.decode(props)["total_slots"]
        rewinds = not (metadata.state or metadata.window)
        return ServerSlots(model, model.prompt_tokens, snapshots, count, rewinds=rewinds)

    def _snapshots_of(self, variant: Variant, placement: Placement) -> ModelSnapshots:
        assert variant.weights
        program = self.program(variant)
        build = program, Path(program[0]).stat().st_mtime_ns
        layout = (
            variant.options,
            "borrowed" if placement.peer_addresses else placement.devices[0].kind,
            uses_long_rope(variant.weights, placement),
        )
        settings = self.name, build, variant.model, layout
        # The server saves and restores only through files, so snapshots in memory are no faster.
        budget = SnapshotBudget(
            disk=placement.snapshots.disk, sealing_key=placement.snapshots.sealing_key
        )
        return self._snapshots.for_model(variant.weights, settings, budget)

    async def launch(self, variant: Variant, placement: Placement, workspace: Workspace) -> Launch:
        assert variant.weights
        options: Options = variant.options
        metadata = await asyncio.to_thread(read_metadata, variant.weights)
        masks = device_masks(placement.local.devices)
        on_socket = UNIX_SOCKETS and options.listen != "port"
        flags: dict[str, Any] = {
            "--model": variant.weights.path,
            "--mmproj": variant.weights.projector,
            "--lora": ",".join(variant.adapters) or None,
            "--alias": "model",
            "--host": workspace.socket if on_socket else "127.0.0.1",
            "--port": workspace.port,
            "--ctx-size": placement.context,
            "--parallel": min(options.parallel, placement.slots),
            "--threads": placement.threads,
            # The server notices a disconnect only between batches, so use one micro-batch for each.
            # With several cards, keep the larger default, whose micro-batches are pipelined.
            "--batch-size": settings_of(variant).batch if len(placement.devices) == 1 else None,
            "--cache-type-k": options.kv_type,
            "--cache-type-v": options.kv_type,
            # By default the server keeps 8 GiB of old prompts, and grows to fill the cards.
            "--cache-ram": 0,
            "--fit": "off",
            "--ctx-checkpoints": CHECKPOINTS,
        }
        switches = ["--kv-unified", "--jinja", "--offline"]
        if not _takes_placeholders(self.program(variant)):
            flags["--slot-save-path"] = workspace.folder
        # A head would have to be beside the last layer, where no memory is reserved for it.
        has_head = placement.peer_addresses and draft_kind_of(variant) not in (None, "model")
        if speculates(variant) and not has_head:
            flags |= await self._speculation_flags(variant)
        for name, value in msgspec.to_builtins(metadata.sampling.over(_NEUTRAL_SAMPLING)).items():
            flags[_SAMPLING_FLAGS.get(name, f"--{name.replace('_', '-')}")] = value
        if variant.chat_template:
            flags["--chat-template-file"] = workspace.write("template.jinja", variant.chat_template)
        if (task := variant.task or metadata.operation) in ("embed", "rerank"):
            # An input must fit in one batch.
            flags |= dict.fromkeys(("--batch-size", "--ubatch-size"), placement.context)
            flags |= {"--parallel": 1, "--pooling": metadata.pooling if task == "embed" else "rank"}
            switches.append("--embeddings" if task == "embed" else "--reranking")
        names = []
        if placement.local.devices[0].kind == "cpu":
            flags |= {"--device": "none", "--gpu-layers": 0}
            switches.append("--no-mmproj-offload")
            # The server can stop between two batches of an image's tiles, and a CPU takes seconds
            # for each tile. As a variable, this does no harm to a build that lacks the flag.
            masks["LLAMA_ARG_MTMD_BATCH_MAX_TOKENS"] = "1"
        else:
            names = await self._device_names(variant, placement.local, masks | variant.env)
            flags |= {"--device": ",".join(names) or None}
            flags |= offload_flags(settings_of(variant), placement)
            if names:
                # Pin the projector and draft model to the first card, which is charged for them.
                masks["MTMD_BACKEND_DEVICE"] = names[0]
                flags["--device-draft"] = names[0] if flags.get("--model-draft") else None
        if placement.peer_addresses:
            flags = with_rpc_flags(flags, names, placement)
            flags |= offload_flags(settings_of(variant), placement)
            masks |= CLIENT_ENVIRONMENT
        return Launch(
            args=[*as_arguments(flags), *switches],
            env=masks | {"LLAMA_API_KEY": workspace.key},
            on_socket=on_socket,
        )

    async def _speculation_flags(self, variant: Variant) -> dict[str, Any]:
        program, usage = self.program(variant), None
        if not _takes_placeholders(program):
            usage = await self._programs.usage(program, variant.env)
        return await asyncio.to_thread(speculation_flags, variant, usage)

    async def _device_names(
        self, variant: Variant, placement: Placement, env: dict[str, str]
    ) -> list[str]:
        program, listed, addresses = self.program(variant), None, {}
        if not _takes_placeholders(program):
            listed = await self._programs.devices(program, env)
            if needs_addresses(placement.devices, listed):
                addresses = await self._programs.addresses(program, env)
        return device_names(placement.devices, listed, variant.options.device_names, addresses)


def _sizes(variant: Variant, metadata: Metadata) -> Sizes:
    assert variant.weights
    check_loadable(variant.weights)
    if (variant.task or metadata.operation) in ("embed", "rerank"):
        return estimate_for_task(variant.weights, metadata, settings_of(variant))
    settings = settings_of(variant)
    size = checkpoint_size(variant.weights, metadata, settings.kv_type)
    kind = draft_kind_of(variant)
    settings = msgspec.structs.replace(
        settings,
        draft=kind,
        slot_rollbacks=MTP_DRAFT_TOKENS * (kind in ("own-head", "head")),
        # Speculative decoding needs one more checkpoint, to roll a draft back to.
        cache_bytes=(CHECKPOINTS + speculates(variant)) * variant.options.parallel * size,
    )
    return estimate(variant.weights, metadata, settings, variant.draft)


def _adapter_verdicts(variant: Variant) -> dict[str, str | None]:
    comma = "llama-server takes no comma in an adapter's path. Rename it."
    return {p: comma if "," in p else why for p, why in adapter_verdicts(variant).items()}


def _saves_state(program: list[str], variant: Variant, generates: bool) -> bool:
    """A container may not see our folder, and some releases cannot save with a projector loaded."""
    assert variant.weights
    return generates and not variant.weights.projector and not _takes_placeholders(program)


def _takes_placeholders(program: list[str]) -> bool:
    """A command with placeholders starts a container, so it cannot be run just to query it."""
    return any("{" in word for word in program)


@hookimpl
def infermux_engines() -> list[Engine]:
    return [LlamaServerEngine()]

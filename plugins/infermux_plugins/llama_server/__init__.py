"""The `llama-server` engine: llama.cpp's own server, whose GPU builds need no compiling."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, structs

from infermux.sdk import (
    Capabilities,
    Device,
    Engine,
    Feature,
    InvalidModel,
    Launch,
    Model,
    ModelSnapshots,
    Placement,
    Sampling,
    ServerEngine,
    ServerModel,
    ServerOptions,
    SnapshotBudget,
    Snapshots,
    Variant,
    Workspace,
    as_arguments,
    device_masks,
    hookimpl,
    read_metadata,
)
from infermux_plugins.llama_server.devices import CARD_KINDS, DeviceList, names_for, refusal
from infermux_plugins.llama_server.states import carried_over
from infermux_plugins.llamacpp.memory import estimate, with_draft
from infermux_plugins.llamacpp.options import KvType, long_rope
from infermux_plugins.llamacpp.options import Options as LibraryOptions

# Copies of a sliding window that a slot keeps, to rewind to.
_CHECKPOINTS = 4
# Its own defaults differ from every other engine's.
_NEUTRAL = Sampling(temperature=1, top_p=1, top_k=0, min_p=0, repetition_penalty=1)
_SAMPLING_FLAGS = {"temperature": "--temp", "repetition_penalty": "--repeat-penalty"}


class Options(ServerOptions, frozen=True, kw_only=True):
    gpu_layers: Annotated[int, Meta(ge=-1, le=10_000)] = -1
    kv_type: KvType = "f16"
    parallel: Annotated[int, Meta(ge=1, le=256)] = 4
    device_names: dict[str, str] = msgspec.field(default_factory=dict)


class LlamaServerModel(ServerModel):
    scores_are_logits = True


class LlamaServerEngine(ServerEngine):
    name = "llama-server"
    formats = ("gguf",)
    options = Options
    model_class = LlamaServerModel
    device_kinds = (*CARD_KINDS, "cpu")
    programs = (("llama-server",), ("llama", "serve"))
    install = "Install llama.cpp (`brew install llama.cpp`, conda-forge, or a release of its own)"

    def __init__(self) -> None:
        self._devices = DeviceList()
        self._snapshots = Snapshots()

    async def refuses(self, device: Device) -> str | None:
        if device.kind == "cpu":
            return None
        listed = await self._devices.of(
            self.program(Variant(model="", name="", options=Options())), {}
        )
        return refusal(device.kind, listed)

    async def inspect(self, variant: Variant) -> Capabilities:
        assert variant.weights
        options: Options = variant.options
        program = self.program(variant)
        metadata = await asyncio.to_thread(read_metadata, variant.weights)
        library = LibraryOptions(gpu_layers=options.gpu_layers, kv_type=options.kv_type)
        operations = {variant.task or metadata.operation}
        memory = estimate(variant.weights, metadata, library, generates="generate" in operations)
        memory = await asyncio.to_thread(with_draft, memory, variant.draft, library)
        if "audio" in metadata.modalities:
            operations |= {"generate", "transcribe"}
        elif "transcribe" in operations:
            raise InvalidModel("The model has no audio projector.", "Remove `task`.")
        features: set[Feature] = set(get_args(Feature))
        if "tool" not in (variant.chat_template or metadata.chat_template or ""):
            features.remove("tools")
        listed = (
            None if _takes_placeholders(program) else await self._devices.of(program, variant.env)
        )
        refusals = {k: refusal(k, listed) for k in CARD_KINDS if listed is not None}
        windows = memory.per_slot * options.parallel
        return Capabilities(
            operations=frozenset(operations),
            modalities=metadata.modalities,
            features=frozenset(features),
            context=metadata.context,
            memory=structs.replace(
                memory,
                fixed=memory.fixed + windows,
                per_slot=0,
                host=memory.host + windows * _CHECKPOINTS + 60 * 2**20,
            ),
            spread="any",
            drafts=True,
            saves_state=_saves_state(program, variant, "generate" in operations),
            refusals={k: why for k, why in refusals.items() if why and not options.device_names},
            forward=frozenset(options.forward),
        )

    @contextlib.asynccontextmanager
    async def open(self, variant: Variant, placement: Placement) -> AsyncIterator[Model]:
        async with contextlib.AsyncExitStack() as stack:
            model = await stack.enter_async_context(super().open(variant, placement))
            if (await self.inspect(variant)).saves_state and placement.snapshots.disk:
                assert isinstance(model, ServerModel)
                snapshots = await asyncio.to_thread(self._snapshots_of, variant, placement)
                slots = min(variant.options.parallel, placement.slots)
                await stack.enter_async_context(carried_over(model, snapshots, slots))
            yield model

    def _snapshots_of(self, variant: Variant, placement: Placement) -> ModelSnapshots:
        assert variant.weights
        program = self.program(variant)
        build = program, Path(program[0]).stat().st_mtime_ns
        layout = variant.options, placement.devices[0].kind, long_rope(variant.weights, placement)
        settings = self.name, build, variant.model, layout
        # It reads and writes only files, so memory would be no quicker.
        budget = SnapshotBudget(disk=placement.snapshots.disk)
        return self._snapshots.for_model(variant.weights, settings, budget)

    async def launch(self, variant: Variant, placement: Placement, workspace: Workspace) -> Launch:
        assert variant.weights
        options: Options = variant.options
        metadata = await asyncio.to_thread(read_metadata, variant.weights)
        masks, on_socket = device_masks(placement.devices), options.listen != "port"
        flags: dict[str, Any] = {
            "--model": variant.weights.path,
            "--mmproj": variant.weights.projector,
            "--alias": "model",
            "--host": workspace.socket if on_socket else "127.0.0.1",
            "--port": workspace.port,
            "--ctx-size": placement.context,
            "--parallel": min(options.parallel, placement.slots),
            "--threads": placement.threads,
            "--cache-type-k": options.kv_type,
            "--cache-type-v": options.kv_type,
            # It would otherwise keep 8 GiB of old prompts, and resize itself to fill the cards.
            "--cache-ram": 0,
            "--fit": "off",
            "--ctx-checkpoints": _CHECKPOINTS,
        }
        switches = ["--kv-unified", "--jinja", "--offline"]
        if not _takes_placeholders(self.program(variant)):
            flags["--slot-save-path"] = workspace.folder
        if variant.draft:
            flags |= {"--model-draft": variant.draft.path, "--spec-type": "draft-simple"}
        for name, value in msgspec.to_builtins(metadata.sampling.over(_NEUTRAL)).items():
            flags[_SAMPLING_FLAGS.get(name, f"--{name.replace('_', '-')}")] = value
        if variant.chat_template:
            flags["--chat-template-file"] = workspace.write("template.jinja", variant.chat_template)
        if (task := variant.task or metadata.operation) in ("embed", "rerank"):
            # An input must fit in one batch.
            flags |= dict.fromkeys(("--batch-size", "--ubatch-size"), placement.context)
            flags |= {"--parallel": 1, "--pooling": metadata.pooling if task == "embed" else "rank"}
            switches.append("--embeddings" if task == "embed" else "--reranking")
        if placement.devices[0].kind == "cpu":
            flags |= {"--device": "none", "--gpu-layers": 0}
            switches.append("--no-mmproj-offload")
        else:
            program = self.program(variant)
            listed = None
            if not _takes_placeholders(program):
                listed = await self._devices.of(program, masks | variant.env)
            names = names_for(placement.devices, listed, options.device_names)
            flags["--device"] = ",".join(names) or None
            flags["--gpu-layers"] = "all" if options.gpu_layers < 0 else options.gpu_layers
            if len(placement.devices) > 1:
                flags["--tensor-split"] = ",".join(str(size >> 20) for size in placement.memory)
        return Launch(
            args=[*as_arguments(flags), *switches],
            env=masks | {"LLAMA_API_KEY": workspace.key},
            on_socket=on_socket,
        )


def _saves_state(program: list[str], variant: Variant, generates: bool) -> bool:
    """A container may not see our folder, and some releases save nothing that has a projector."""
    assert variant.weights
    return generates and not variant.weights.projector and not _takes_placeholders(program)


def _takes_placeholders(program: list[str]) -> bool:
    """Such a command starts a container, and cannot be run only to ask it something."""
    return any("{" in word for word in program)


@hookimpl
def infermux_engines() -> list[Engine]:
    return [LlamaServerEngine()]

"""The `llamacpp` engine: GGUF models, through llama-cpp-python's low-level API."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from types import MappingProxyType
from typing import get_args

from msgspec import structs

from infermux.sdk import (
    Capabilities,
    Device,
    Engine,
    Feature,
    InvalidModel,
    Metadata,
    Model,
    Placement,
    PromptCounter,
    Request,
    Snapshots,
    TaskBackend,
    TokenBackend,
    Tokenizer,
    Variant,
    Weights,
    call_in_child,
    hookimpl,
    installation,
    open_task_model,
    open_token_model,
    quote,
    read_metadata,
)
from infermux.sdk.unstable import BINDING_VERSION, DRAFT_INDEX_BYTES, BuildReport, PlannedGguf
from infermux_plugins.llama_builds.binding import chosen_binding, needs_child, was_rebuilt
from infermux_plugins.llama_builds.instructions import from_system_info
from infermux_plugins.llama_builds.maker import LlamaBuildMaker
from infermux_plugins.llama_builds.pins import INSTALL, SERVER_ENGINE, UPDATE
from infermux_plugins.llama_builds.rpc import LlamaRpc
from infermux_plugins.llamacpp.adapters import adapter_verdicts
from infermux_plugins.llamacpp.backends import BUILD_FLAGS, Gpu, find_gpu, list_gpus, system_info
from infermux_plugins.llamacpp.drafts import draft_kind, with_published_head
from infermux_plugins.llamacpp.loadable import check_loadable, knows_architecture
from infermux_plugins.llamacpp.memory import (
    Settings,
    Sizes,
    checkpoint_bytes,
    estimate,
    estimate_for_task,
)
from infermux_plugins.llamacpp.options import Options

PACKAGE = f"llama-cpp-python=={BINDING_VERSION}"

# By default an OpenMP thread spins for milliseconds while it waits for another. If another program
# holds that thread's core, replies come tens of times slower. OpenMP reads this when it loads.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


class LlamaCppEngine(LlamaBuildMaker, LlamaRpc, Engine):
    name = "llamacpp"
    formats = ("gguf",)
    options = Options
    libraries = MappingProxyType({"llama_cpp": PACKAGE})
    device_kinds = ("cuda", "rocm", "metal", "intel-gpu", "vulkan", "cpu")

    def __init__(self) -> None:
        self._counter = PromptCounter(_load_tokenizer)
        self._snapshots = Snapshots()

    def unavailable(self) -> str | None:
        if chosen_binding():
            return None
        if (own := installation(self.name)) and was_rebuilt(own):
            return f"{own.build.label} has changed since it was tested. Run {UPDATE}."
        if (server := installation(SERVER_ENGINE)) and server.report and server.report.notes:
            return f"it cannot use {server.build.label}. {server.report.notes[0]} Run {INSTALL}."
        return f"run {INSTALL}."

    async def refuses(self, device: Device) -> str | None:
        if device.kind == "cpu":
            return None
        gpus = [Gpu(*fields) for fields in await asyncio.to_thread(call_in_child, list_gpus)]
        if find_gpu(device, gpus):
            return None
        if own := installation(self.name):
            remedy = f"Run {INSTALL} again, or install the card's Vulkan driver."
            return f"{own.build.label} does not see it. {remedy}"
        return (
            f"llama-cpp-python was built without support for it. Run {INSTALL}, or rebuild it with "
            f"`CMAKE_ARGS=-DGGML_{BUILD_FLAGS[device.kind]}=on pip install --force-reinstall "
            f"--no-cache-dir --no-deps {PACKAGE}`."
        )

    def sharing_build(self) -> str | None:
        binding, own = chosen_binding(), installation(self.name)
        is_installed = binding and own and binding.package.is_relative_to(own.folder)
        return super().sharing_build() if is_installed else None

    async def describe_build(self) -> BuildReport:
        binding, own = chosen_binding(), installation(self.name)
        if binding and own and own.report and binding.package.is_relative_to(own.folder):
            return own.report
        report = from_system_info(await asyncio.to_thread(call_in_child, system_info))
        return structs.replace(report, source=str(binding.libraries) if binding else "")

    async def refuses_gguf(self, variant: Variant, planned: PlannedGguf) -> str | None:
        name = planned.architecture
        return await asyncio.to_thread(_unknown_architecture, name) if name else None

    async def count_tokens(self, variant: Variant, request: Request) -> int:
        return await self._counter.count(variant, request)

    async def inspect(self, variant: Variant) -> Capabilities:
        assert variant.weights
        metadata = await asyncio.to_thread(read_metadata, variant.weights)
        task = variant.task or metadata.operation
        if task not in ("generate", "embed", metadata.operation):
            cause = f"The llamacpp engine cannot {task} with this model."
            raise InvalidModel(cause, "Use llama-server, or an OpenVINO export.")
        generates = task == "generate"
        memory, offload = await asyncio.to_thread(_sizes, variant, metadata, generates)
        binding = chosen_binding()
        own = installation(self.name)
        return Capabilities(
            isolate=bool(binding and needs_child(binding)),
            slow_on_cpu=bool(own and own.report and own.report.missing_instructions),
            operations=frozenset({task}),
            modalities=metadata.modalities if generates else frozenset({"text"}),
            features=frozenset(get_args(Feature) if generates else ()),
            context=metadata.context,
            memory=memory,
            offload=offload,
            spread="any",
            saves_state=generates,
            drafts=generates,
            salts_cache=True,
            truncates=True,
            prompts=metadata.prompts,
            forward=frozenset({"ignore_eos"}),
            adapters=await asyncio.to_thread(adapter_verdicts, variant) if generates else {},
        )

    @contextlib.asynccontextmanager
    async def open(self, variant: Variant, placement: Placement) -> AsyncIterator[Model]:
        def load_encoder() -> TaskBackend:
            from infermux_plugins.llamacpp.encoder import Encoder

            assert variant.weights
            return Encoder(task, variant.weights, variant.options, placement)

        def load() -> TokenBackend:
            from infermux_plugins.llamacpp.loading import load_batcher

            return load_batcher(variant, placement, self._snapshots)

        assert placement.context
        self._counter.forget()
        (task,) = (await self.inspect(variant)).operations
        if task != "generate":
            opening = open_task_model(load_encoder)
        else:
            opening = open_token_model(load, variant, placement.context)
        async with opening as model:
            yield model


def _sizes(variant: Variant, metadata: Metadata, generates: bool) -> Sizes:
    assert variant.weights
    options: Options = variant.options
    check_loadable(variant.weights)
    if unknown := _unknown_architecture(metadata.architecture):
        raise InvalidModel(unknown)
    kind = None
    if options.speculate and generates:
        variant = with_published_head(variant)
        kind = draft_kind(variant, unasked=True)
    assert variant.weights
    if kind not in (None, "model", "head", "own-head"):
        cause = f"The llamacpp engine has no {kind} drafts."
        raise InvalidModel(cause, "Use llama-server, or name an MTP head or a smaller model.")
    settings = Settings(
        kv_type=options.kv_type,
        batch=options.batch,
        swa_full=options.swa_full,
        gpu_layers=10_000 if options.gpu_layers == -1 else options.gpu_layers,
        shares=options.tensor_split,
        draft=kind,
        rollbacks=int(options.speculate),
        cache_bytes=checkpoint_bytes(variant.weights, metadata, options.kv_type),
        growth_bytes=DRAFT_INDEX_BYTES * options.speculate,
        flash_attention=options.flash_attention is not False,
    )
    if generates:
        return estimate(variant.weights, metadata, settings, variant.draft)
    return estimate_for_task(variant.weights, metadata, settings)


def _unknown_architecture(architecture: str) -> str | None:
    """Return an error message if the library lacks an architecture."""
    if knows_architecture(architecture):
        return None
    return (
        f"llamacpp's build of llama.cpp does not know the architecture {quote(architecture)}. Run"
        f" {UPDATE} for the latest llama.cpp, and leave `engine` out or make it llama-server."
    )


def _load_tokenizer(weights: Weights) -> Tokenizer:
    from infermux_plugins.llamacpp.library import load_tokenizer

    return load_tokenizer(weights)


@hookimpl
def infermux_engines() -> list[Engine]:
    return [LlamaCppEngine()]

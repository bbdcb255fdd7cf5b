"""The `llamacpp` engine: GGUF models, through llama-cpp-python's low-level API."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from importlib.util import find_spec
from types import MappingProxyType
from typing import get_args

from infermux.sdk import (
    Build,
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
    open_task_model,
    open_token_model,
    quote,
    read_metadata,
)
from infermux_plugins.llamacpp.adapters import adapter_verdicts
from infermux_plugins.llamacpp.backends import BUILD_FLAGS, Gpu, find_gpu, list_gpus
from infermux_plugins.llamacpp.builds import INSTALL, server_builds
from infermux_plugins.llamacpp.drafts import draft_kind
from infermux_plugins.llamacpp.loadable import check_loadable, knows
from infermux_plugins.llamacpp.memory import (
    Settings,
    Sizes,
    checkpoint_bytes,
    estimate,
    estimate_for_task,
)
from infermux_plugins.llamacpp.options import Options

PACKAGE = "llama-cpp-python==0.3.38"

# By default a thread spins for milliseconds while it waits for another. If some other program has
# that one's core, replies then come tens of times slower. OpenMP reads this as it loads.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


class LlamaCppEngine(Engine):
    name = "llamacpp"
    formats = ("gguf",)
    options = Options
    libraries = MappingProxyType({"llama_cpp": PACKAGE})
    device_kinds = ("cuda", "rocm", "metal", "intel-gpu", "vulkan", "cpu")

    def __init__(self) -> None:
        self._counter = PromptCounter(_load_tokenizer)
        self._snapshots = Snapshots()

    def unavailable(self) -> str | None:
        if find_spec("llama_cpp") is None:
            return f"it needs `pip install {PACKAGE}`, which compiles. {INSTALL} does not."
        return None

    def builds(self, devices: Sequence[Device]) -> list[Build]:
        """The binding needs the library of one exact commit, which nobody publishes with a hash."""
        return server_builds(devices)

    async def refuses(self, device: Device) -> str | None:
        if device.kind == "cpu":
            return None
        gpus = [Gpu(*fields) for fields in await asyncio.to_thread(call_in_child, list_gpus)]
        if find_gpu(device, gpus):
            return None
        return (
            f"llama-cpp-python was built without support for it. Run {INSTALL}, or rebuild it with "
            f"`CMAKE_ARGS=-DGGML_{BUILD_FLAGS[device.kind]}=on pip install --force-reinstall "
            f"--no-cache-dir --no-deps {PACKAGE}`."
        )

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
        return Capabilities(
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
    if not knows(metadata.architecture):
        cause = f"{PACKAGE} does not know the architecture {quote(metadata.architecture)}."
        raise InvalidModel(cause, "Use a later llama-server.")
    kind = draft_kind(variant, unasked=True) if options.speculate and generates else None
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
    )
    if generates:
        return estimate(variant.weights, metadata, settings, variant.draft)
    return estimate_for_task(variant.weights, metadata, settings)


def _load_tokenizer(weights: Weights) -> Tokenizer:
    from infermux_plugins.llamacpp.library import load_tokenizer

    return load_tokenizer(weights)


@hookimpl
def infermux_engines() -> list[Engine]:
    return [LlamaCppEngine()]

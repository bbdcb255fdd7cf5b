"""The `llamacpp` engine: GGUF models, through llama-cpp-python's low-level API."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from importlib.util import find_spec
from types import MappingProxyType
from typing import get_args

from infermux.sdk import (
    Capabilities,
    Device,
    Engine,
    Feature,
    InvalidModel,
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
    read_metadata,
)
from infermux_plugins.llamacpp.backends import BUILD_FLAGS, Gpu, find_gpu, list_gpus
from infermux_plugins.llamacpp.memory import estimate, with_draft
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
    device_kinds = ("cuda", "rocm", "metal", "intel-gpu", "cpu")

    def __init__(self) -> None:
        self._counter = PromptCounter(_load_tokenizer)
        self._snapshots = Snapshots()

    def unavailable(self) -> str | None:
        if find_spec("llama_cpp") is None:
            return f"it needs `pip install {PACKAGE}`, with CMAKE_ARGS=-DGGML_CUDA=on for NVIDIA."
        return None

    async def refuses(self, device: Device) -> str | None:
        if device.kind == "cpu":
            return None
        gpus = [Gpu(*fields) for fields in await asyncio.to_thread(call_in_child, list_gpus)]
        if find_gpu(device, gpus):
            return None
        return (
            "llama-cpp-python was built without support for it. Rebuild it with "
            f"`CMAKE_ARGS=-DGGML_{BUILD_FLAGS[device.kind]}=on pip install --force-reinstall "
            f"--no-cache-dir --no-deps {PACKAGE}`."
        )

    async def count_tokens(self, variant: Variant, request: Request) -> int:
        return await self._counter.count(variant, request)

    async def inspect(self, variant: Variant) -> Capabilities:
        assert variant.weights
        metadata = await asyncio.to_thread(read_metadata, variant.weights)
        task = variant.task or metadata.operation
        if task not in ("generate", "embed"):
            cause = f"The llamacpp engine cannot {task}."
            raise InvalidModel(cause, "Use llama-server, or an OpenVINO export.")
        generates = task == "generate"
        memory = estimate(variant.weights, metadata, variant.options, generates=generates)
        return Capabilities(
            operations=frozenset({task}),
            modalities=metadata.modalities if generates else frozenset({"text"}),
            features=frozenset(get_args(Feature) if generates else ()),
            context=metadata.context,
            memory=await asyncio.to_thread(with_draft, memory, variant.draft, variant.options),
            spread="any",
            saves_state=generates,
            drafts=generates,
        )

    @contextlib.asynccontextmanager
    async def open(self, variant: Variant, placement: Placement) -> AsyncIterator[Model]:
        def load_embedder() -> TaskBackend:
            from infermux_plugins.llamacpp.embedder import Embedder

            assert variant.weights
            return Embedder(variant.weights, variant.options, placement)

        def load() -> TokenBackend:
            from infermux_plugins.llamacpp.loading import load_batcher

            return load_batcher(variant, placement, self._snapshots)

        assert placement.context
        self._counter.forget()
        if "embed" in (await self.inspect(variant)).operations:
            opening = open_task_model(load_embedder)
        else:
            opening = open_token_model(load, variant, placement.context)
        async with opening as model:
            yield model


def _load_tokenizer(weights: Weights) -> Tokenizer:
    from infermux_plugins.llamacpp.library import load_tokenizer

    return load_tokenizer(weights)


@hookimpl
def infermux_engines() -> list[Engine]:
    return [LlamaCppEngine()]

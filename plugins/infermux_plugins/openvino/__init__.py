"""The `openvino` engine: OpenVINO IR folders, some GGUFs, and encoders in ONNX."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from importlib.util import find_spec
from types import MappingProxyType

from infermux.sdk import (
    MAPPED_FILES_CAN_CHANGE,
    Capabilities,
    Engine,
    Feature,
    InvalidModel,
    JsonTokenizer,
    Metadata,
    Model,
    Placement,
    PromptCounter,
    Request,
    Snapshots,
    TaskBackend,
    TokenBackend,
    Variant,
    Weights,
    hookimpl,
    open_task_model,
    open_token_model,
    read_json,
    read_metadata,
    read_modules,
)
from infermux.sdk.unstable import PlannedGguf
from infermux_plugins.openvino.converter import IrConverter
from infermux_plugins.openvino.memory import estimate, estimate_for_task, is_mapped
from infermux_plugins.openvino.options import Options
from infermux_plugins.openvino.support import check_readable, planned_problem
from infermux_plugins.openvino.vision import image_counter

# Without this, importing openvino sends an analytics event.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


class OpenVinoEngine(Engine):
    name = "openvino"
    formats = ("openvino", "diffusion", "gguf", "onnx")
    options = Options
    libraries = MappingProxyType({"openvino_genai": "openvino-genai"})
    # In order of preference. An NPU is slower and more limited than the CPU that it comes with.
    device_kinds = ("intel-gpu", "cpu", "npu")

    def __init__(self) -> None:
        self._counter = PromptCounter(JsonTokenizer)
        self._snapshots = Snapshots()

    def unavailable(self) -> str | None:
        if find_spec("openvino_genai") is None:
            return "it needs `pip install openvino-genai`."
        return None

    async def count_tokens(self, variant: Variant, request: Request) -> int:
        return await self._counter.count(variant, request)

    async def refuses_gguf(self, variant: Variant, planned: PlannedGguf) -> str | None:
        problem = planned_problem(planned)
        return problem and f"OpenVINO cannot: {problem}."

    async def inspect(self, variant: Variant) -> Capabilities:
        assert variant.weights
        metadata = await asyncio.to_thread(read_metadata, variant.weights)
        task = _task(variant, metadata)
        await asyncio.to_thread(check_readable, variant.weights, task)
        if task != "generate" or variant.weights.format not in ("openvino", "gguf"):
            return await asyncio.to_thread(_task_capabilities, task, variant, metadata)
        takes_images = await asyncio.to_thread(image_counter, variant.weights.path)
        features: set[Feature] = {"completion", "response_format", "tools"}
        if variant.options.pipeline != "plain":
            features.add("logprobs")
        return Capabilities(
            # OpenVINO would take audio for Gemma 4, and ignore it.
            modalities=frozenset({"text", "image"} if takes_images else {"text"}),
            features=frozenset(features),
            context=metadata.context,
            memory=estimate(variant.weights, metadata, variant.options),
            forward=frozenset({"ignore_eos"}),
            salts_cache=True,
            isolate=_needs_isolation(variant.weights, variant.options),
        )

    @contextlib.asynccontextmanager
    async def open(self, variant: Variant, placement: Placement) -> AsyncIterator[Model]:
        weights, options = variant.weights, variant.options
        assert weights
        assert placement.context

        def load_for_task() -> TaskBackend:
            from infermux_plugins.openvino.loading import BackendLoader

            task = _task(variant, read_metadata(weights))
            return BackendLoader(weights, options, placement).task_backend(task)

        def load() -> TokenBackend:
            from infermux_plugins.openvino.loading import BackendLoader

            return BackendLoader(weights, options, placement).token_backend(self._snapshots)

        self._counter.forget()
        if "generate" in (await self.inspect(variant)).operations:
            opening = open_token_model(load, variant, placement.context)
        else:
            opening = open_task_model(load_for_task)
        async with opening as model:
            yield model


def _needs_isolation(weights: Weights, options: Options) -> bool:
    """Whether the weights are memory-mapped and could be overwritten, which kills the process."""
    return MAPPED_FILES_CAN_CHANGE and is_mapped(weights, options) and not weights.immutable


def _task(variant: Variant, metadata: Metadata) -> str:
    task = variant.task or metadata.operation
    return "transcribe" if task == "translate" else task


def _task_capabilities(task: str, variant: Variant, metadata: Metadata) -> Capabilities:
    assert variant.weights
    weights, is_encoder_task = variant.weights, task in ("embed", "rerank")
    is_text_model = metadata.operation in ("generate", "embed", "rerank")
    is_suited = is_text_model if is_encoder_task else task == metadata.operation
    if weights.format == "gguf" or not is_suited:
        cause = f"OpenVINO cannot {task} with {weights.path.name}."
        raise InvalidModel(cause, "Export the model for that with `optimum-cli export openvino`.")
    operations = {task}
    if is_encoder_task:
        read_modules(weights.path)
    elif read_json(weights.path / "generation_config.json").get("is_multilingual"):
        operations.add("translate")
    return Capabilities(
        operations=frozenset(operations),
        modalities=metadata.modalities if task == "transcribe" else frozenset({"text"}),
        context=metadata.context,
        memory=estimate_for_task(weights, metadata, variant.options),
        isolate=_needs_isolation(weights, variant.options),
        refusals={} if task == "transcribe" else {"npu": "an NPU takes inputs of only one shape."},
        truncates=True,
        prompts=metadata.prompts,
    )


@hookimpl
def infermux_engines() -> list[Engine]:
    return [OpenVinoEngine()]


@hookimpl
def infermux_converters() -> list[IrConverter]:
    return [IrConverter()]

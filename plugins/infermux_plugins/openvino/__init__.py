"""The `openvino` engine: OpenVINO IR folders and some GGUFs, through OpenVINO GenAI."""

import asyncio
import os
from contextlib import AbstractAsyncContextManager
from importlib.util import find_spec

from infermux.sdk import (
    Capabilities,
    Engine,
    Feature,
    JsonTokenizer,
    Model,
    Placement,
    PromptCounter,
    Request,
    TokenBackend,
    Variant,
    hookimpl,
    open_token_model,
    read_metadata,
)
from infermux_plugins.openvino.memory import estimate
from infermux_plugins.openvino.options import Options
from infermux_plugins.openvino.support import check_readable

# Without this, importing openvino sends an analytics event.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


class OpenVinoEngine(Engine):
    name = "openvino"
    formats = ("openvino", "gguf")
    options = Options
    # An NPU is slow and limited beside the CPU that it comes with.
    device_kinds = ("intel-gpu", "cpu", "npu")

    def __init__(self) -> None:
        self._counter = PromptCounter(JsonTokenizer)

    def unavailable(self) -> str | None:
        if find_spec("openvino_genai") is None:
            return "it needs `pip install openvino-genai`."
        return None

    async def count_tokens(self, variant: Variant, request: Request) -> int:
        return await self._counter.count(variant, request)

    async def inspect(self, variant: Variant) -> Capabilities:
        assert variant.weights
        await asyncio.to_thread(check_readable, variant.weights)
        metadata = await asyncio.to_thread(read_metadata, variant.weights)
        features: set[Feature] = {"completion", "response_format"}
        if variant.options.pipeline != "plain":
            features.add("logprobs")
        return Capabilities(
            features=frozenset(features),
            context=metadata.context,
            memory=estimate(variant.weights, metadata, variant.options),
        )

    def open(self, variant: Variant, placement: Placement) -> AbstractAsyncContextManager[Model]:
        def load() -> TokenBackend:
            from infermux_plugins.openvino.loading import load_backend

            assert variant.weights
            return load_backend(variant.weights, variant.options, placement)

        assert placement.context
        self._counter.forget()
        return open_token_model(load, variant, placement.context)


@hookimpl
def infermux_engines() -> list[Engine]:
    return [OpenVinoEngine()]

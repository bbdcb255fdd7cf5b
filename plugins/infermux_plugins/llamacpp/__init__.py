"""The `llamacpp` engine: GGUF models, through llama-cpp-python's low-level API."""

import asyncio
from contextlib import AbstractAsyncContextManager
from importlib.util import find_spec

from infermux.sdk import (
    Capabilities,
    Engine,
    Model,
    Placement,
    TokenBackend,
    Variant,
    hookimpl,
    open_token_model,
    read_metadata,
)
from infermux_plugins.llamacpp.options import Options


class LlamaCppEngine(Engine):
    name = "llamacpp"
    formats = ("gguf",)
    options = Options

    def unavailable(self) -> str | None:
        if find_spec("llama_cpp") is None:
            return "it needs `pip install llama-cpp-python==0.3.38` (the `llamacpp` extra)."
        return None

    async def inspect(self, variant: Variant) -> Capabilities:
        assert variant.weights
        metadata = await asyncio.to_thread(read_metadata, variant.weights)
        return Capabilities(
            features=frozenset(
                {"completion", "response_format", "logprobs", "top_logprobs", "logit_bias"}
            ),
            context=metadata.context,
        )

    def open(self, variant: Variant, placement: Placement) -> AbstractAsyncContextManager[Model]:
        def load() -> TokenBackend:
            from infermux_plugins.llamacpp.batcher import Batcher
            from infermux_plugins.llamacpp.native import Llama

            assert variant.weights
            return Batcher(Llama(variant.weights, variant.options, placement))

        assert placement.context
        return open_token_model(load, variant, placement.context)


@hookimpl
def infermux_engines() -> list[Engine]:
    return [LlamaCppEngine()]

"""The `litert` engine: .litertlm bundles, through LiteRT-LM."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from importlib.util import find_spec
from types import MappingProxyType

from infermux.sdk import (
    Build,
    Capabilities,
    Device,
    Engine,
    InvalidModel,
    MemoryEstimate,
    Modality,
    Model,
    Placement,
    TokenBackend,
    Variant,
    WeightsFormat,
    hookimpl,
    open_token_model,
)
from infermux_plugins.litert.format import BundleFormat
from infermux_plugins.litert.info import BundleInfo, read_info
from infermux_plugins.litert.options import Options

_GPU_KINDS = ("cuda", "rocm", "metal", "intel-gpu")
# LiteRT-LM's name for each kind of device, best first.
_BACKENDS = dict.fromkeys(_GPU_KINDS, "gpu") | {"cpu": "cpu", "npu": "npu"}
_MODALITIES: tuple[Modality, ...] = ("text", "image", "audio")
# The runtime's own default, for a bundle that gives no context length.
_DEFAULT_CONTEXT = 4096
# A bundle doesn't give the size of its cache. SmolLM2's takes 45 KiB a token.
_KV_BYTES_PER_TOKEN = 64 * 2**10
_RUNTIME_BYTES = 200 * 2**20


class LiteRtEngine(Engine):
    name = "litert"
    formats = ("litertlm",)
    options = Options
    libraries = MappingProxyType({"litert_lm": "litert-lm-api"})
    device_kinds = tuple(_BACKENDS)

    def unavailable(self) -> str | None:
        return None if find_spec("litert_lm") else "run `infermux engines install litert`."

    def builds(self, devices: Sequence[Device]) -> list[Build]:
        return [
            Build(
                engine=self.name,
                label="LiteRT-LM 0.18.1",
                kinds=self.device_kinds,
                pip=("litert-lm-api==0.18.1",),
                size=2**28,
                check=("python", "-c", "import litert_lm"),
            )
        ]

    async def inspect(self, variant: Variant) -> Capabilities:
        assert variant.weights
        path = variant.weights.path
        info = await asyncio.to_thread(read_info, path)
        if variant.options.speculative and not info.speculates:
            cause = f"{path.name} has no drafter for speculative decoding."
            raise InvalidModel(cause, "Remove `options.speculative`.")
        context = _max_context(info)
        return Capabilities(
            salts_cache=True,
            # A bundle without the encoder would take an image or a sound, and ignore it.
            modalities=frozenset(modality for modality in _MODALITIES if modality in info.backends),
            features=frozenset({"completion", "response_format", "tools"}),
            context=context,
            memory=MemoryEstimate(
                fixed=path.stat().st_size + (0 if info.dynamic else context * _KV_BYTES_PER_TOKEN),
                per_token=_KV_BYTES_PER_TOKEN if info.dynamic else 0,
                host=_RUNTIME_BYTES,
            ),
            refusals=_refusals(info, variant.options),
            # The runtime maps the file, and dies if it is overwritten.
            isolate=not variant.weights.immutable,
            parallel=1,
        )

    @contextlib.asynccontextmanager
    async def open(self, variant: Variant, placement: Placement) -> AsyncIterator[Model]:
        assert variant.weights and placement.context
        info = await asyncio.to_thread(read_info, variant.weights.path)
        context = min(placement.context, _max_context(info))

        def load() -> TokenBackend:
            from infermux_plugins.litert.backend import LiteRtBackend
            from infermux_plugins.litert.loading import load_engine

            assert variant.weights
            backend = _BACKENDS[placement.devices[0].kind]
            engine = load_engine(variant, info, backend, context, placement.threads)
            return LiteRtBackend(engine, variant.weights, info, context)

        async with open_token_model(load, variant, context) as model:
            yield model


def _max_context(info: BundleInfo) -> int:
    return info.context if info.context > 0 else _DEFAULT_CONTEXT


def _refusals(info: BundleInfo, options: Options) -> dict[str, str]:
    built_for = info.backends["text"] or ["cpu", "gpu"]
    why = f"the bundle is built for the {' or '.join(name.upper() for name in built_for)}."
    refusals = {kind: why for kind, backend in _BACKENDS.items() if backend not in built_for}
    if not options.dispatch_libraries:
        needs = "an NPU needs `options.dispatch_libraries`, the folder of its LiteRT libraries."
        refusals.setdefault("npu", needs)
    return refusals


@hookimpl
def infermux_engines() -> list[Engine]:
    return [LiteRtEngine()]


@hookimpl
def infermux_formats() -> list[WeightsFormat]:
    return [BundleFormat()]

"""The `transformers` engine: any safetensors model, through torch or Optimum Intel."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Sequence
from importlib.util import find_spec
from types import MappingProxyType
from typing import Any, get_args

from infermux.sdk import (
    UNIX_SOCKETS,
    Build,
    Capabilities,
    Device,
    Engine,
    Feature,
    InvalidModel,
    Model,
    Placement,
    TokenBackend,
    Variant,
    hookimpl,
    open_token_model,
    quote,
    read_json,
    read_metadata,
)
from infermux_plugins.transformers.installation import can_generate, has_optimum, torch_gpu_kind
from infermux_plugins.transformers.memory import estimate
from infermux_plugins.transformers.options import Options, uses_optimum

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_OWN_ENVIRONMENT = "best in an environment of its own that `python` names"


class TransformersEngine(Engine):
    name = "transformers"
    formats = ("safetensors", "openvino")
    last_resort = True
    options = Options
    libraries = MappingProxyType({"torch": "torch", "transformers": "transformers"})
    device_kinds = ("cuda", "rocm", "metal", "intel-gpu", "cpu")

    def unavailable(self) -> str | None:
        if find_spec("transformers") and find_spec("torch"):
            return None
        return "run `infermux engines install transformers`."

    def builds(self, devices: Sequence[Device]) -> list[Build]:
        """pip's own settings choose among torch's builds. The usual one has CUDA, or Metal."""
        return [
            Build(
                engine=self.name,
                label="Transformers 5.19.0 with torch 2.13.0",
                kinds=("cuda", "metal", "cpu"),
                pip=(
                    "accelerate==1.16.0",
                    "torch==2.13.0",
                    "torchvision==0.28.0",
                    "transformers==5.19.0",
                ),
                size=6 * 2**30,
                check=("python", "-c", "import torchvision, transformers"),
            )
        ]

    async def refuses(self, device: Device) -> str | None:
        return None if device.kind == "intel-gpu" and has_optimum() else _torch_refusal(device.kind)

    async def inspect(self, variant: Variant) -> Capabilities:
        return await asyncio.to_thread(self._inspect, variant)

    def _inspect(self, variant: Variant) -> Capabilities:
        assert variant.weights
        options: Options = variant.options
        metadata = read_metadata(variant.weights)
        if (task := variant.task or metadata.operation) != "generate":
            cause = f"The transformers engine cannot {task}."
            raise InvalidModel(cause, "Use vLLM, or an OpenVINO export.")
        config = read_json(variant.weights.path / "config.json")
        _check_architecture(config, options)
        counts = _rank_counts(config)
        if uses_optimum(variant):
            _check_optimum(options)
            why = "OpenVINO runs on CPUs and Intel GPUs."
            refusals = dict.fromkeys(("cuda", "rocm", "metal"), why)
        else:
            reasons = {kind: _torch_refusal(kind) for kind in self.device_kinds}
            refusals = {kind: reason for kind, reason in reasons.items() if reason}
        if options.tensor_parallel > 1:
            _check_ranks(options.tensor_parallel, counts)
            why = "`options.tensor_parallel` is for the CPU. Use `device_count` for cards."
            refusals = {kind: why for kind in self.device_kinds if kind != "cpu"}
        return Capabilities(
            salts_cache=True,
            # An OpenVINO export has no audio encoder.
            modalities=metadata.modalities - ({"audio"} if uses_optimum(variant) else set()),
            features=frozenset(get_args(Feature)),
            context=metadata.context,
            memory=estimate(variant, metadata),
            spread="none" if uses_optimum(variant) else "even",
            card_counts=counts,
            refusals=refusals,
            # torch never gives back all of its memory, on the CPU or on a card.
            isolate=True,
            parallel=1,
            forward=frozenset({"ignore_eos"}),
        )

    @contextlib.asynccontextmanager
    async def open(self, variant: Variant, placement: Placement) -> AsyncIterator[Model]:
        def load() -> TokenBackend:
            from infermux_plugins.transformers.backend import TransformersBackend

            return TransformersBackend(variant, placement)

        assert placement.context
        async with open_token_model(load, variant, placement.context) as model:
            yield model


def _torch_refusal(kind: str) -> str | None:
    if kind in ("cpu", torch_gpu_kind()) or (kind == "metal" and sys.platform == "darwin"):
        return None
    return f"this torch was not built for {kind}. Install that build, {_OWN_ENVIRONMENT}."


def _check_architecture(config: dict[str, Any], options: Options) -> None:
    kind = str(config.get("model_type"))
    if config.get("is_encoder_decoder"):
        cause = f"{quote(kind)} is an encoder-decoder model."
        raise InvalidModel(cause, "The transformers engine runs only decoders.")
    if can_generate(kind) or (config.get("auto_map") and options.trust_remote_code):
        return
    cause = f"This release of Transformers cannot generate text with {quote(kind)}."
    if config.get("auto_map"):
        raise InvalidModel(
            f"{cause} The model brings its own code, which would run with your rights.",
            "If you have read it and trust it, set `options.trust_remote_code = true`.",
        )
    raise InvalidModel(cause, "Try `pip install --upgrade transformers`.")


def _check_optimum(options: Options) -> None:
    if options.backend == "torch":
        raise InvalidModel("torch cannot read OpenVINO IR.", "Remove `options.backend`.")
    if options.tensor_parallel > 1 or options.dtype != "auto":
        cause = "OpenVINO chooses its own data types, and runs in one process."
        raise InvalidModel(cause, "Remove `options.dtype` and `options.tensor_parallel`.")
    if not has_optimum():
        cause = "The transformers engine reaches OpenVINO through Optimum Intel."
        raise InvalidModel(cause, f"Run `pip install optimum-intel`, {_OWN_ENVIRONMENT}.")


def _rank_counts(config: dict[str, Any]) -> tuple[int, ...]:
    """Return the tensor-parallel sizes that divide the attention heads evenly."""
    text = config.get("text_config") or config.get("llm_config") or config
    keys = ("num_attention_heads", "num_key_value_heads", "num_global_key_value_heads")
    heads = [text[key] for key in keys if isinstance(text.get(key), int)] or [1]
    return tuple(n for n in range(1, 65) if all(count % n == 0 for count in heads))


def _check_ranks(ranks: int, counts: tuple[int, ...]) -> None:
    if not UNIX_SOCKETS:
        raise InvalidModel("`tensor_parallel` does not work on Windows.", "Remove it.")
    if ranks not in counts:
        raise InvalidModel(
            f"The model's attention heads cannot be divided among {ranks} processes.",
            f"Set `options.tensor_parallel` to {' or '.join(map(str, counts))}.",
        )
    if torch_gpu_kind():
        cause = "Transformers divides a model over cards whenever torch was built for them."
        raise InvalidModel(cause, f"Install torch's CPU build, {_OWN_ENVIRONMENT}.")


@hookimpl
def infermux_engines() -> list[Engine]:
    return [TransformersEngine()]

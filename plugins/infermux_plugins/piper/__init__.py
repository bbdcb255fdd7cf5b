"""The `piper` engine: Piper's voices, on OpenVINO's runtime."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from types import MappingProxyType

from infermux.sdk import (
    Capabilities,
    Engine,
    InvalidModel,
    MemoryEstimate,
    Model,
    Placement,
    TaskBackend,
    Variant,
    WeightsFormat,
    hookimpl,
    open_task_model,
)
from infermux_plugins.piper.format import PiperVoice, read_voice
from infermux_plugins.piper.options import Options

# Without this, importing openvino sends an analytics event.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

# Memory taken after the load: the longest utterance's buffers, and compiled kernels.
_GROWTH_BYTES = 700 * 2**20


class PiperEngine(Engine):
    name = "piper"
    formats = ("piper",)
    options = Options
    libraries = MappingProxyType({"openvino": "openvino"})

    async def inspect(self, variant: Variant) -> Capabilities:
        assert variant.weights
        if variant.task not in (None, "speak"):
            raise InvalidModel(f"A voice cannot {variant.task}.", "Remove `task`.")
        voice = await asyncio.to_thread(read_voice, variant.weights.path)
        if (named := variant.options.speaker) and voice.speaker(named) is None:
            raise InvalidModel(f"`options.speaker` is unknown. {voice.choices(named)}")
        size = variant.weights.path.stat().st_size
        host = 100 * 2**20 + _GROWTH_BYTES
        memory = MemoryEstimate(
            fixed=2 * size, host=host, measurable=True, cpu_growth=_GROWTH_BYTES
        )
        numbers = map(str, range(voice.num_speakers)) if voice.num_speakers > 1 else ["default"]
        voices = tuple(voice.speaker_id_map or numbers)
        return Capabilities(operations=frozenset({"speak"}), memory=memory, voices=voices)

    @contextlib.asynccontextmanager
    async def open(self, variant: Variant, placement: Placement) -> AsyncIterator[Model]:
        def load() -> TaskBackend:
            from infermux_plugins.piper.speaker import Speaker

            assert variant.weights
            return Speaker(variant.weights.path, variant.model, variant.options, placement)

        async with open_task_model(load) as model:
            yield model


@hookimpl
def infermux_engines() -> list[Engine]:
    return [PiperEngine()]


@hookimpl
def infermux_formats() -> list[WeightsFormat]:
    return [PiperVoice()]

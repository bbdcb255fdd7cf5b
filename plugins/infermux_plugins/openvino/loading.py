"""Opening the right pipeline for a model and a device."""

import contextlib
import math
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openvino_genai as genai

from infermux.sdk import (
    InvalidModel,
    JsonTokenizer,
    OutOfMemory,
    Placement,
    TokenBackend,
    Weights,
    cache_dir,
)
from infermux_plugins.openvino.backend import Inputs
from infermux_plugins.openvino.batching import SPARE_BLOCKS, BatchingBackend
from infermux_plugins.openvino.options import Options
from infermux_plugins.openvino.plain import PlainBackend
from infermux_plugins.openvino.prefixes import PrefixTracker
from infermux_plugins.openvino.support import device_name, native_message, takes_only_text

_NPU_REPLY_TOKENS = 128


def load_backend(weights: Weights, options: Options, placement: Placement) -> TokenBackend:
    assert placement.context
    device = placement.devices[0]
    name = device_name(device)
    tokenizer = JsonTokenizer(weights)
    only_text = takes_only_text(weights)
    plain = options.pipeline == "plain" or (options.pipeline == "auto" and device.kind == "npu")
    properties: dict[str, Any] = {"ENABLE_MMAP": weights.immutable}
    if options.compile_cache:
        properties["CACHE_DIR"] = str(cache_dir("openvino"))
    if plain:
        properties |= plain_properties(device.kind, placement.context)
    properties |= options.properties
    try:
        with _safe_path(weights) as path:
            if plain:
                pipeline = (genai.VLMPipeline if only_text else genai.LLMPipeline)(
                    path, name, **properties
                )
                return PlainBackend(pipeline, Inputs(pipeline, tokenizer, only_text))
            block = 16 if device.kind == "intel-gpu" else 32
            blocks = math.ceil(placement.context / block) + placement.slots + SPARE_BLOCKS
            scheduler = genai.SchedulerConfig()
            scheduler.num_kv_blocks = blocks
            scheduler.max_num_batched_tokens = options.batch
            scheduler.enable_prefix_caching = True
            pipeline = genai.ContinuousBatchingPipeline(path, scheduler, name, properties)
            inputs = Inputs(pipeline, tokenizer, only_text)
            return BatchingBackend(pipeline, inputs, placement, PrefixTracker(block, blocks))
    except (RuntimeError, LookupError, ValueError) as error:
        cause = f"OpenVINO could not load {weights.path} on {name}: {native_message(error)}."
        if re.search(r"(?i)out.of.(\w+.)?(memory|resources)|(fail\w+|unable) to alloc", cause):
            raise OutOfMemory(cause, "Lower `context`, or use smaller weights.") from None
        raise InvalidModel(
            cause,
            'Check `devices` and `options.properties`, or try `options.pipeline = "plain"`.',
        ) from None


def plain_properties(kind: str, context: int) -> dict[str, Any]:
    if kind == "npu":
        # An NPU compiles fixed shapes, and its default prompt is only 1,024 tokens.
        return {"MAX_PROMPT_LEN": int(context), "MIN_RESPONSE_LEN": _NPU_REPLY_TOKENS}
    # Otherwise the plain pipeline is the batching one in disguise.
    return {"ATTENTION_BACKEND": "SDPA"}


@contextlib.contextmanager
def _safe_path(weights: Weights) -> Iterator[Path]:
    """The model under a path that OpenVINO can take.

    It knows a GGUF only by its suffix, which Ollama's files lack. And it maps a folder's tokenizer
    into memory whatever it is told, so one that could be overwritten is copied.
    """
    is_gguf = weights.format == "gguf"
    if weights.path.suffix == ".gguf" if is_gguf else weights.immutable:
        yield weights.path
        return
    with tempfile.TemporaryDirectory() as name:
        if is_gguf:
            Path(name, "model.gguf").symlink_to(weights.path)
            yield Path(name, "model.gguf")
            return
        for file in weights.path.iterdir():
            if file.name.endswith("tokenizer.bin"):
                shutil.copy(file, name)
            else:
                Path(name, file.name).symlink_to(file)
        yield Path(name)

"""Opening the right pipeline for a model and a device."""

import contextlib
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openvino
import openvino_genai as genai
import openvino_tokenizers
import structlog

from infermux.sdk import (
    MAPPED_FILES_CAN_CHANGE,
    QUICK_GRAPH,
    Batcher,
    InvalidModel,
    JsonTokenizer,
    OutOfMemory,
    Placement,
    Snapshots,
    TaskBackend,
    TokenBackend,
    Weights,
    cache_dir,
    link,
    read_json,
    read_metadata,
)
from infermux_plugins.openvino.backend import Inputs
from infermux_plugins.openvino.batching import SPARE_BLOCKS, BatchingBackend
from infermux_plugins.openvino.diffusion import Diffusion
from infermux_plugins.openvino.encoder import Encoder
from infermux_plugins.openvino.graph import paged_graph
from infermux_plugins.openvino.memory import is_mapped
from infermux_plugins.openvino.options import Options
from infermux_plugins.openvino.paged import PagedDecoder
from infermux_plugins.openvino.plain import PlainBackend
from infermux_plugins.openvino.prefixes import PrefixTracker
from infermux_plugins.openvino.support import device_name, native_message, takes_only_text
from infermux_plugins.openvino.voice_activity import load_detector
from infermux_plugins.openvino.whisper import Whisper

_NPU_REPLY_TOKENS = 128
# On a CPU, each new length of input makes kernels. A model would keep 5,000 of them, which is
# hundreds of MiB, and oneDNN would keep 1,024 after the model has gone.
_MODEL_KERNELS, _PROCESS_KERNELS = 64, 16
# Two batches at once keep the cores busier than one does. With more, a lone query would be slow.
_EMBEDDING_STREAMS = 2

log = structlog.get_logger()

# Unless this is set, GenAI sets it during each load and unsets it afterwards, so a load that ends
# takes it from under any other.
os.environ.setdefault("OPENVINO_TOKENIZERS_PATH_GENAI", str(openvino_tokenizers._ext_path))


def load_backend(
    weights: Weights, options: Options, placement: Placement, snapshots: Snapshots
) -> TokenBackend:
    assert placement.context
    ours = options.pipeline == "auto" and placement.devices[0].kind == "cpu"
    if ours and not takes_only_text(weights):
        try:
            if backend := _paged(weights, options, placement, snapshots):
                return backend
        except (InvalidModel, OSError) as error:
            # GenAI may manage, and otherwise says what is wrong.
            log.warning("OpenVINO will save no conversation of this model", reason=str(error))
    tokenizer = JsonTokenizer(weights)
    auto = options.pipeline == "auto"
    if options.pipeline == "plain" or (auto and placement.devices[0].kind == "npu"):
        return _plain(weights, options, placement, tokenizer)
    try:
        return _batching(weights, options, placement, tokenizer)
    except InvalidModel as error:
        if not auto:
            raise
        # It can batch only a model whose attention it recognises.
        with contextlib.suppress(InvalidModel):
            backend = _plain(weights, options, placement, tokenizer)
            log.warning("OpenVINO serves it one request at a time", reason=error.cause)
            return backend
        raise


def _paged(
    weights: Weights, options: Options, placement: Placement, snapshots: Snapshots
) -> TokenBackend | None:
    core = openvino.Core()
    with (
        ThreadPoolExecutor(1) as helper,
        _explained(weights, "CPU"),
    ):
        properties = _for_cpu(placement) | options.properties
        properties.pop("ENABLE_MMAP", None)
        converted = weights.format == "gguf" and options.compile_cache
        core.set_property({"ENABLE_MMAP": converted or is_mapped(weights, options)})
        tokenizer = helper.submit(JsonTokenizer, weights)
        if (graph := paged_graph(core, weights, keep=options.compile_cache)) is None:
            return None
        model = core.compile_model(graph, "CPU", properties)
    if model.output().partial_shape[-1].get_min_length() < tokenizer.result().vocabulary.size:
        return None
    decoder = PagedDecoder(model, tokenizer.result(), placement, options.batch)
    settings = "openvino", openvino.__version__, decoder.layout, sorted(options.properties.items())
    return Batcher(decoder, snapshots.for_model(weights, settings, placement.snapshots))


def _plain(
    weights: Weights, options: Options, placement: Placement, tokenizer: JsonTokenizer
) -> TokenBackend:
    assert placement.context
    device = placement.devices[0]
    own = plain_properties(device.kind, placement.context) | _for_cpu(placement)
    with _loading(weights, options, name := device_name(device), own) as (path, properties):
        kind = genai.VLMPipeline if takes_only_text(weights) else genai.LLMPipeline
        pipeline = kind(path, name, **properties)
        return PlainBackend(pipeline, Inputs(pipeline, tokenizer, weights))


def _batching(
    weights: Weights, options: Options, placement: Placement, tokenizer: JsonTokenizer
) -> TokenBackend:
    assert placement.context
    device = placement.devices[0]
    name, block = device_name(device), 16 if device.kind == "intel-gpu" else 32
    blocks = math.ceil(placement.context / block) + placement.slots + SPARE_BLOCKS
    with _loading(weights, options, name, _for_cpu(placement)) as (path, properties):
        if name == "CPU":
            # The CPU plugin cannot read paged attention back, and would only write it each time.
            properties.pop("CACHE_DIR", None)
        scheduler = genai.SchedulerConfig()
        scheduler.num_kv_blocks = blocks
        scheduler.max_num_batched_tokens = options.batch
        scheduler.enable_prefix_caching = True
        pipeline = genai.ContinuousBatchingPipeline(path, scheduler, name, properties)
        inputs = Inputs(pipeline, tokenizer, weights)
        return BatchingBackend(pipeline, inputs, placement, PrefixTracker(block, blocks))


def load_task_backend(
    task: str, weights: Weights, options: Options, placement: Placement
) -> TaskBackend:
    assert placement.context
    name = device_name(placement.devices[0])
    with _loading(weights, options, name, _for_cpu(placement)) as (path, properties):
        if task == "generate_image":
            return Diffusion(genai.Text2ImagePipeline(path, name, **properties), path)
        if task == "transcribe":
            return _whisper(weights, path, name, properties)
        graph = next(file for file in weights.files if file.name.endswith(("_model.xml", ".onnx")))
        streams, has_quick_graph = 1, (weights.path / QUICK_GRAPH).is_file()
        if not has_quick_graph:
            # Otherwise a card, or a CPU that has bfloat16, would compute in 16 bits.
            properties.setdefault("EXECUTION_MODE_HINT", "ACCURACY")
        if name == "CPU":
            # It would only be a second copy of the weights, and is no quicker to load.
            properties.pop("CACHE_DIR", None)
            exact = str(properties.get("EXECUTION_MODE_HINT")).upper() == "ACCURACY"
            if has_quick_graph and not exact:
                graph = weights.path / QUICK_GRAPH
            if task == "embed" and placement.threads > 1:
                streams = properties.setdefault("NUM_STREAMS", _EMBEDDING_STREAMS)
        core = openvino.Core()
        core.set_property({"ENABLE_MMAP": properties.pop("ENABLE_MMAP")})
        with _beside_its_data(graph, weights.files) as readable:
            model = core.compile_model(readable, name, properties)
        return Encoder(
            model,
            JsonTokenizer(weights),
            weights.path,
            read_metadata(weights),
            placement.context,
            streams=streams if isinstance(streams, int) else 1,
            on_cpu=name == "CPU",
        )


def _whisper(weights: Weights, path: Path, device: str, properties: dict[str, Any]) -> Whisper:
    parts = JsonTokenizer(weights), load_detector()
    if read_json(weights.path / "generation_config.json").get("alignment_heads"):
        # It rewrites the decoder for this, which an old export or a device may not allow.
        with contextlib.suppress(RuntimeError):
            pipeline = genai.WhisperPipeline(path, device, word_timestamps=True, **properties)
            return Whisper(pipeline, *parts, times_words=True)
    return Whisper(genai.WhisperPipeline(path, device, **properties), *parts, times_words=False)


@contextlib.contextmanager
def _beside_its_data(graph: Path, files: Sequence[Path]) -> Iterator[Path]:
    """An ONNX file's tensors may not lie outside its folder, as the hub cache's links make them."""
    if graph.suffix != ".onnx" or len(files) == 1 or not graph.is_symlink():
        yield graph
        return
    with tempfile.TemporaryDirectory(dir=graph.resolve().parent.parent) as folder:
        for file in files:
            Path(folder, file.name).hardlink_to(file.resolve())
        yield Path(folder, graph.name)


@contextlib.contextmanager
def _loading(
    weights: Weights, options: Options, device: str, own: dict[str, Any]
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Gives the path and the properties to load with."""
    properties: dict[str, Any] = {"ENABLE_MMAP": weights.immutable or is_mapped(weights, options)}
    if options.compile_cache:
        properties["CACHE_DIR"] = str(cache_dir("openvino"))
    with _explained(weights, device), _safe_path(weights) as path:
        yield path, properties | own | options.properties


@contextlib.contextmanager
def _explained(weights: Weights, device: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, LookupError, ValueError) as error:
        cause = f"OpenVINO could not load {weights.path} on {device}: {native_message(error)}."
        if re.search(r"(?i)out.of.(\w+.)?(memory|resources)|(fail\w+|unable) to alloc", cause):
            raise OutOfMemory(cause, "Lower `context`, or use smaller weights.") from None
        raise InvalidModel(
            cause,
            "Check `devices`, `options.properties` and `options.pipeline`.",
        ) from None


def _for_cpu(placement: Placement) -> dict[str, Any]:
    """The properties that only a CPU takes. This also sets the limit that has no property."""
    device = placement.devices[0]
    if device.kind != "cpu":
        return {}
    # Not set on import, because a GPU's kernels, which are slow to make, share the limit.
    if "DNNL_PRIMITIVE_CACHE_CAPACITY" not in os.environ:
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(_PROCESS_KERNELS))
    properties: dict[str, Any] = {"CPU_RUNTIME_CACHE_CAPACITY": str(_MODEL_KERNELS)}
    # It chooses better than we could among the cores of a hybrid CPU, unless it is to use few.
    if placement.threads != device.cores:
        properties["INFERENCE_NUM_THREADS"] = placement.threads
    return properties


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
    if (
        weights.path.suffix == ".gguf"
        if is_gguf
        else (weights.immutable or not MAPPED_FILES_CAN_CHANGE)
    ):
        yield weights.path
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        if is_gguf:
            link(Path(name, "model.gguf"), weights.path)
            yield Path(name, "model.gguf")
            return
        for file in weights.path.iterdir():
            if file.name.endswith("tokenizer.bin"):
                shutil.copy(file, name)
            else:
                link(Path(name, file.name), file)
        yield Path(name)

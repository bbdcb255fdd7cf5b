"""Opening the right pipeline for a model and a device."""

import contextlib
import functools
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
)
from infermux_plugins.openvino.backend import PromptFormatter
from infermux_plugins.openvino.batching import SPARE_BLOCKS, BatchingBackend
from infermux_plugins.openvino.diffusion import DiffusionBackend
from infermux_plugins.openvino.encoder import OpenVinoEncoder
from infermux_plugins.openvino.graph import paged_graph
from infermux_plugins.openvino.memory import is_mapped
from infermux_plugins.openvino.options import Options
from infermux_plugins.openvino.paged import PagedDecoder
from infermux_plugins.openvino.plain import PlainBackend
from infermux_plugins.openvino.prefixes import PrefixTracker
from infermux_plugins.openvino.support import device_name, native_message, takes_only_text
from infermux_plugins.openvino.voice_activity import load_detector
from infermux_plugins.openvino.whisper import WhisperBackend

_NPU_REPLY_TOKENS = 128
# A CPU compiles kernels for each new input length. By default a model caches 5,000 of them, which
# is hundreds of MiB, and oneDNN keeps 1,024 after the model is unloaded.
_MAX_MODEL_KERNELS, _MAX_PROCESS_KERNELS = 64, 16
# Two batches at once keep the cores busier than one does. With more, a lone query would be slow.
_EMBEDDING_STREAMS = 2

log = structlog.get_logger()

# Otherwise GenAI sets this for each load and unsets it afterwards, which breaks concurrent loads.
os.environ.setdefault("OPENVINO_TOKENIZERS_PATH_GENAI", str(openvino_tokenizers._ext_path))


class BackendLoader:
    """Loads one model. The methods block, and run on the model's own thread."""

    def __init__(self, weights: Weights, options: Options, placement: Placement) -> None:
        assert placement.context
        self._weights, self._options, self._placement = weights, options, placement
        self._context = placement.context
        self._kind = placement.devices[0].kind
        self._device = device_name(placement.devices[0])

    def token_backend(self, snapshots: Snapshots) -> TokenBackend:
        """Load with the first that works: our paged decoder, GenAI's batching, or its plain one."""
        auto = self._options.pipeline == "auto"
        if auto and self._kind == "cpu" and not takes_only_text(self._weights):
            try:
                if backend := self._paged(snapshots):
                    return backend
            except (InvalidModel, OSError) as error:
                # GenAI may still load the model, and otherwise reports what is wrong.
                log.warning("OpenVINO will save no conversation of this model", reason=str(error))
        tokenizer = JsonTokenizer(self._weights)
        if self._options.pipeline == "plain" or (auto and self._kind == "npu"):
            return self._plain(tokenizer)
        try:
            return self._batching(tokenizer)
        except InvalidModel as error:
            if auto:
                # GenAI can batch only a model whose attention it recognises.
                with contextlib.suppress(InvalidModel):
                    backend = self._plain(tokenizer)
                    log.warning("OpenVINO serves it one request at a time", reason=error.cause)
                    return backend
            raise

    def task_backend(self, task: str) -> TaskBackend:
        with self._load_arguments() as (path, properties):
            if task == "generate_image":
                pipeline = genai.Text2ImagePipeline(path, self._device, **properties)
                return DiffusionBackend(pipeline, path)
            if task == "transcribe":
                return self._whisper(path, properties)
            return self._encoder(task, properties)

    def _paged(self, snapshots: Snapshots) -> TokenBackend | None:
        weights, options, placement = self._weights, self._options, self._placement
        core = openvino.Core()
        with ThreadPoolExecutor(1) as helper, _load_errors(weights, "CPU"):
            properties = _cpu_properties(placement) | options.properties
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
        key = "openvino", openvino.__version__, decoder.layout, sorted(options.properties.items())
        return Batcher(decoder, snapshots.for_model(weights, key, placement.snapshots))

    def _plain(self, tokenizer: JsonTokenizer) -> TokenBackend:
        # Without SDPA, the plain pipeline would be a wrapper around the batching one.
        defaults: dict[str, Any] = {"ATTENTION_BACKEND": "SDPA"}
        if self._kind == "npu":
            # An NPU compiles fixed shapes, and by default takes prompts of only 1,024 tokens.
            defaults = {"MAX_PROMPT_LEN": int(self._context), "MIN_RESPONSE_LEN": _NPU_REPLY_TOKENS}
        with self._load_arguments() as (path, properties):
            kind = genai.VLMPipeline if takes_only_text(self._weights) else genai.LLMPipeline
            pipeline = kind(path, self._device, **defaults | properties)
            return PlainBackend(pipeline, PromptFormatter(pipeline, tokenizer, self._weights))

    def _batching(self, tokenizer: JsonTokenizer) -> TokenBackend:
        block_size = 16 if self._kind == "intel-gpu" else 32
        blocks = math.ceil(self._context / block_size) + self._placement.slots + SPARE_BLOCKS
        with self._load_arguments() as (path, properties):
            if self._device == "CPU":
                # The CPU plugin would write paged attention to the cache, but cannot read it back.
                properties.pop("CACHE_DIR", None)
            scheduler = genai.SchedulerConfig()
            scheduler.num_kv_blocks = blocks
            scheduler.max_num_batched_tokens = self._options.batch
            scheduler.enable_prefix_caching = True
            pipeline = genai.ContinuousBatchingPipeline(path, scheduler, self._device, properties)
            formatter = PromptFormatter(pipeline, tokenizer, self._weights)
            prefixes = PrefixTracker(block_size, blocks)
            return BatchingBackend(pipeline, formatter, self._placement, prefixes)

    def _encoder(self, task: str, properties: dict[str, Any]) -> TaskBackend:
        weights, on_cpu = self._weights, self._device == "CPU"
        graph = next(file for file in weights.files if file.name.endswith(("_model.xml", ".onnx")))
        streams, has_quick_graph = 1, (weights.path / QUICK_GRAPH).is_file()
        if not has_quick_graph:
            # Otherwise a card, or a CPU that has bfloat16, would compute in 16 bits.
            properties.setdefault("EXECUTION_MODE_HINT", "ACCURACY")
        if on_cpu:
            # The compile cache would only be a second copy of the weights, and no quicker to load.
            properties.pop("CACHE_DIR", None)
            exact = str(properties.get("EXECUTION_MODE_HINT")).upper() == "ACCURACY"
            if has_quick_graph and not exact:
                graph = weights.path / QUICK_GRAPH
            if task == "embed" and self._placement.threads > 1:
                streams = properties.setdefault("NUM_STREAMS", _EMBEDDING_STREAMS)
        core = openvino.Core()
        core.set_property({"ENABLE_MMAP": properties.pop("ENABLE_MMAP")})
        with _without_symlinks(graph, weights.files) as readable:
            model = core.compile_model(readable, self._device, properties)
        streams = streams if isinstance(streams, int) else 1
        return OpenVinoEncoder(model, weights, self._context, streams=streams, on_cpu=on_cpu)

    def _whisper(self, path: Path, properties: dict[str, Any]) -> TaskBackend:
        parts = JsonTokenizer(self._weights), load_detector()
        load = functools.partial(genai.WhisperPipeline, path, self._device, **properties)
        if read_json(self._weights.path / "generation_config.json").get("alignment_heads"):
            # GenAI rewrites the decoder for this, which an old export or a device may not allow.
            with contextlib.suppress(RuntimeError):
                return WhisperBackend(load(word_timestamps=True), *parts, times_words=True)
        return WhisperBackend(load(), *parts, times_words=False)

    @contextlib.contextmanager
    def _load_arguments(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Yield the path and the properties to load with, and translate the load's errors."""
        weights, options = self._weights, self._options
        properties = _cpu_properties(self._placement)
        properties["ENABLE_MMAP"] = weights.immutable or is_mapped(weights, options)
        if options.compile_cache:
            properties["CACHE_DIR"] = str(cache_dir("openvino"))
        with _load_errors(weights, self._device), _safe_path(weights) as path:
            yield path, properties | options.properties


@contextlib.contextmanager
def _without_symlinks(graph: Path, files: Sequence[Path]) -> Iterator[Path]:
    """Hard-link an ONNX model into one folder, since it may not use tensors outside its own.

    The hub cache's symbolic links would lead outside.
    """
    if graph.suffix != ".onnx" or len(files) == 1 or not graph.is_symlink():
        yield graph
        return
    with tempfile.TemporaryDirectory(dir=graph.resolve().parent.parent) as folder:
        for file in files:
            Path(folder, file.name).hardlink_to(file.resolve())
        yield Path(folder, graph.name)


@contextlib.contextmanager
def _load_errors(weights: Weights, device: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, LookupError, ValueError) as error:
        cause = f"OpenVINO could not load {weights.path} on {device}: {native_message(error)}."
        if re.search(r"(?i)out.of.(\w+.)?(memory|resources)|(fail\w+|unable) to alloc", cause):
            raise OutOfMemory(cause, "Lower `context`, or use smaller weights.") from None
        remedy = "Check `devices`, `options.properties` and `options.pipeline`."
        raise InvalidModel(cause, remedy) from None


def _cpu_properties(placement: Placement) -> dict[str, Any]:
    """Return the properties that only a CPU takes. Also limit oneDNN's cache, which has none."""
    device = placement.devices[0]
    if device.kind != "cpu":
        return {}
    # Not set on import, because a GPU's kernels, which are slow to make, share the limit.
    if "DNNL_PRIMITIVE_CACHE_CAPACITY" not in os.environ:
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(_MAX_PROCESS_KERNELS))
    properties: dict[str, Any] = {"CPU_RUNTIME_CACHE_CAPACITY": str(_MAX_MODEL_KERNELS)}
    # With no thread limit, OpenVINO picks the cores of a hybrid CPU better than we could.
    if placement.threads != device.cores:
        properties["INFERENCE_NUM_THREADS"] = placement.threads
    return properties


@contextlib.contextmanager
def _safe_path(weights: Weights) -> Iterator[Path]:
    """Yield a path from which OpenVINO can load the model, using temporary links if needed.

    OpenVINO knows a GGUF only by its suffix, which Ollama's files lack. It also memory-maps a
    folder's tokenizer despite `ENABLE_MMAP`, so a tokenizer that could be overwritten is copied.
    """
    is_gguf = weights.format == "gguf"
    is_safe_to_map = weights.immutable or not MAPPED_FILES_CAN_CHANGE
    if weights.path.suffix == ".gguf" if is_gguf else is_safe_to_map:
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

"""Converting safetensors to OpenVINO IR, with our own graphs or else with Optimum Intel."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from infermux.sdk import InvalidModel, Weights, quote, read_json, read_metadata
from infermux.sdk.unstable import (
    Conversion,
    Converter,
    OtherFormat,
    converters_python,
    copy_side_files,
    has_plain_layers,
    operation_in,
    require_space,
    run_tool,
)

# Optimum's task for each of our operations. It cannot infer one for a local folder.
_OPTIMUM_TASKS = {
    "generate": "text-generation-with-past",
    "embed": "feature-extraction",
    "rerank": "text-classification",
    "transcribe": "automatic-speech-recognition-with-past",
}


class IrConverter(Converter):
    format = "openvino"

    def plan(
        self, folder: Path, tag: str | None, name: str, *, gguf_embeds: bool
    ) -> Conversion | None:
        if operation_in(folder) == "generate":
            return None
        # An embedder that is built on a chat model goes to llama.cpp, where that is installed.
        architectures = read_json(folder / "config.json").get("architectures")
        if gguf_embeds and architectures in (["LlamaForCausalLM"], ["MistralForCausalLM"]):
            return None
        # INT8 can change which passage is nearest, so our graphs use it only when asked to.
        is_plain = has_plain_layers(folder)
        if tag == "F32" or (is_plain and tag is None):
            return _ToIr(folder, "F32", name)
        if tag is None or (is_plain and tag == "INT8"):
            return _ToIr(folder, "auto", name)
        if gguf_embeds:
            return None
        raise InvalidModel(
            f"{name} has no build tagged {quote(tag)}, and only llama.cpp would run one.",
            "Leave the tag out, make it F32, or install the llamacpp or llama-server engine.",
        )

    def export(
        self, weights: Weights, flags: Sequence[object], target: Path, python: Path | None
    ) -> None:
        metadata = read_metadata(weights)
        has_vision = "image" in metadata.modalities
        task = "image-text-to-text" if has_vision else _OPTIMUM_TASKS[metadata.operation]
        _run_optimum(weights.path, task, flags, target, python)


@dataclass
class _ToIr(Conversion):
    """The conversion of a model that embeds, reranks or transcribes."""

    folder: Path
    # "F32", or "auto": INT8 with our own graphs, and FP16 with Optimum's export.
    precision: str
    name: str
    title = "OpenVINO IR"

    @property
    def ending(self) -> str:
        return f"{self.precision}-openvino"

    def check(self) -> None:
        config = read_json(self.folder / "config.json")
        if config.get("auto_map") or config.get("quantization_config"):
            kind = quote(str(config.get("model_type")))
            raise OtherFormat.of(
                f"{self.name} holds safetensors of {kind} that need code of their own, or are "
                "quantised for another runtime, and it has no ONNX or OpenVINO files.",
                'Use a GGUF of it ("org/name-GGUF"), an ONNX export of it, or vLLM.',
                ["safetensors"],
            )

    def write(self, shards: Sequence[Path], target: Path) -> None:
        require_space(target.parent, 2 * sum(shard.stat().st_size for shard in shards))
        if has_plain_layers(self.folder):
            copy_side_files(self.folder, target)
            exporter = sys.executable, "-P", "-m", "infermux_plugins.openvino.graph_export"
            run_tool(*exporter, self.precision, self.folder, target, *shards)
        else:
            flags = "--weight-format", "fp32" if self.precision == "F32" else "fp16"
            _run_optimum(self.folder, _OPTIMUM_TASKS[operation_in(self.folder)], flags, target)


def _run_optimum(
    folder: Path, task: str, flags: Sequence[object], target: Path, python: Path | None = None
) -> None:
    command = python or converters_python(), "-P", "-m", "optimum.commands.optimum_cli", "export"
    source = "--model", folder, "--library", "transformers", "--task", task
    run_tool(*command, "openvino", *source, *flags, target)
    # The export leaves out an image model's settings, and how an embedding model pools.
    copy_side_files(folder, target)

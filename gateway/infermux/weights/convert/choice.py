"""What a folder of safetensors is converted to, and by which converter. All of this blocks."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from infermux.core.errors import InvalidModel, quote
from infermux.weights.convert import export
from infermux.weights.convert.gguf_conversion import ToGguf
from infermux.weights.disk import require_space
from infermux.weights.formats.finder import OtherFormat
from infermux.weights.formats.folder import has_own_graph, operation_in
from infermux.weights.formats.side_files import copy_side_files, read_json


@dataclass
class ToIr:
    """For a model that embeds, reranks or transcribes."""

    title: ClassVar[str] = "OpenVINO IR"
    folder: Path
    # "F32", or "auto" for fewer bits: 8 with a graph of ours, and 16 from Optimum's export.
    precision: str
    name: str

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
        if has_own_graph(self.folder):
            copy_side_files(self.folder, target)
            converter = sys.executable, "-P", "-m", "infermux.weights.convert.ir"
            export.run(*converter, self.precision, self.folder, target, *shards)
        else:
            flags = "--weight-format", "fp32" if self.precision == "F32" else "fp16"
            export.to_openvino(self.folder, operation_in(self.folder), flags, target)


def conversion_for(
    folder: Path, readable: Collection[str], tag: str | None, name: str, *, gguf_embeds: bool
) -> ToGguf | ToIr:
    config = read_json(folder / "config.json")
    # An embedder with a chat model's head has always been served from a GGUF.
    llama = config.get("architectures") in (["LlamaForCausalLM"], ["MistralForCausalLM"])
    gguf_embeds = gguf_embeds and "gguf" in readable
    if operation_in(folder) != "generate" and "openvino" in readable:
        has_graph = has_own_graph(folder)
        if tag in (None, "F32", *["INT8"] * has_graph) and not (llama and gguf_embeds):
            # 8 bits change which passage is nearest, so they are used only when asked for.
            return ToIr(folder, "F32" if tag == "F32" or (has_graph and not tag) else "auto", name)
        if not gguf_embeds:
            raise InvalidModel(
                f"{name} has no build tagged {quote(tag or '')}, and only llama.cpp would run one.",
                "Leave the tag out, make it F32, or install the llamacpp or llama-server engine.",
            )
    if "gguf" not in readable:
        raise OtherFormat.of(
            f"{name} holds safetensors, which this engine does not read.",
            "Export it with `infermux convert --to openvino`, or leave `engine` out.",
            ["safetensors"],
        )
    return ToGguf(folder, tag or ("Q8_0" if operation_in(folder) == "generate" else "F16"), name)

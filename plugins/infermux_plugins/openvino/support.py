"""Which models OpenVINO GenAI runs correctly.

GenAI's GGUF reader loads more than it understands: it ignores rope scaling, for one, and gives
worse text with no error. So this lists what is known to work, and refuses the rest.
"""

import re

from infermux.sdk import Device, InvalidModel, Weights, has_tokenizer_json, quote, read_header
from infermux.sdk.unstable import PlannedGguf

_DEVICE_NAMES = {"cpu": "CPU", "intel-gpu": "GPU", "npu": "NPU"}
_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_PRECISIONS = ("Q8_0", "Q4_0", "Q4_1", "Q4_K_M", "Q6_K", "F16")
_TENSOR_TYPES = {"F32", "F16", "Q4_0", "Q4_1", "Q4_K", "Q6_K", "Q8_0"}


def native_message(error: BaseException) -> str:
    """Return an OpenVINO error's text, without the source locations that make up most of it."""
    text = re.sub(r"(Exception from|Check '.*?' failed at|\[[\d:]+\]) \S+:\d+:", "", str(error))
    return quote(" ".join(text.split()), 500)


def takes_only_text(weights: Weights) -> bool:
    """Whether this is a vision-language export, whose pipelines take no token ids."""
    return (weights.path / "openvino_language_model.xml").is_file()


def check_readable(weights: Weights, task: str = "generate") -> None:
    if weights.format == "gguf":
        if problem := _gguf_problem(weights):
            raise InvalidModel(
                f"OpenVINO cannot run {weights.path.name}: {problem}.",
                "Use the llamacpp engine, or an OpenVINO export of the model.",
            )
        return
    needed = ["config.json", "tokenizer.json"]
    if weights.format == "diffusion":
        needed = ["vae_decoder/openvino_model.xml", "tokenizer/openvino_tokenizer.xml"]
    elif task not in ("embed", "rerank"):
        needed.append("openvino_tokenizer.xml")
    for name in needed:
        if not (weights.path / name).is_file():
            raise InvalidModel(
                f"{weights.path} has no {name}.",
                "Export the model again with `optimum-cli export openvino`.",
            )


def _gguf_problem(weights: Weights) -> str | None:
    header = read_header(weights.path)
    if header.architecture not in _ARCHITECTURES:
        return f"its architecture is {quote(header.architecture)}"
    if len(weights.files) > 1:
        return "it is split into several files"
    if header.get("{arch}.expert_count"):
        return "it is a mixture of experts"
    if others := {tensor.type for tensor in header.tensors} - _TENSOR_TYPES:
        return f"it has {', '.join(sorted(others))} tensors"
    names = {tensor.name for tensor in header.tensors}
    if "rope_freqs.weight" in names or header.get("{arch}.rope.scaling.type", "none") != "none":
        return "it uses rope scaling"
    if not has_tokenizer_json(header):
        return "its tokenizer is of another kind"
    if any(t.type == "F32" for t in header.tensors if re.search(r"_(q|up)\.weight", t.name)):
        return "its matrices are F32"
    return None


def planned_problem(planned: PlannedGguf) -> str | None:
    """Return why OpenVINO could not run a GGUF that is yet to be converted, if it could not."""
    # Transformers' `model_type` is the same as the GGUF's name for these architectures.
    if (architecture := planned.architecture or planned.model_type) not in _ARCHITECTURES:
        return f"its architecture is {quote(architecture)}"
    if planned.has_projector:
        return "it reads no projector"
    if planned.precision not in _PRECISIONS:
        return f"it reads no {planned.precision}, but only {', '.join(_PRECISIONS)}"
    return None


def device_name(device: Device) -> str:
    """Return OpenVINO's name for a device: from the probe, or derived for an assumed device."""
    index = f".{device.id.partition(':')[2]}" if device.kind == "intel-gpu" else ""
    return device.handles.get("openvino") or _DEVICE_NAMES[device.kind] + index

"""Loading a model into torch, or into OpenVINO through Optimum Intel."""

import hashlib
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import filelock
import torch
import transformers

from infermux.sdk import (
    Device,
    EngineFailed,
    InvalidModel,
    OutOfMemory,
    Variant,
    Weights,
    cache_dir,
    quote,
    read_metadata,
)
from infermux_plugins.transformers.options import Options, uses_optimum


def hub_options(options: Options) -> dict[str, bool]:
    """Return arguments for every `from_pretrained`, which would otherwise ask at the terminal."""
    return {"trust_remote_code": options.trust_remote_code, "local_files_only": True}


def load_model(variant: Variant, device: Device, threads: int, ranks: int = 1) -> Any:
    assert variant.weights
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    try:
        if uses_optimum(variant):
            model = _load_openvino(variant.weights, variant.options, device, threads)
        else:
            model = _load_torch(variant.weights, variant.options, device, ranks)
    except torch.OutOfMemoryError:
        cause = f"{device.id} ran out of memory while the model loaded."
        raise OutOfMemory(cause, "Use a narrower `options.dtype`, or more cards.") from None
    except (ImportError, ValueError, KeyError, OSError) as error:
        reason = quote(str(error).strip(), 500)
        cause = f"Transformers cannot load {variant.weights.path}: {reason}."
        raise InvalidModel(cause, "Check the variant's options and its environment.") from None
    # The gateway samples and ends each reply, so drop the model's own settings for that.
    banned = getattr(model.generation_config, "suppress_tokens", None)
    model.generation_config = transformers.GenerationConfig(suppress_tokens=banned)
    return model


def _load_torch(weights: Weights, options: Options, device: Device, ranks: int) -> Any:
    config = transformers.AutoConfig.from_pretrained(weights.path, **hub_options(options))
    names = ("AutoModelForMultimodalLM", "AutoModelForImageTextToText", "AutoModelForCausalLM")
    own = getattr(config, "auto_map", None) or {} if options.trust_remote_code else {}
    autos = (getattr(transformers, name) for name in names)
    auto = next(
        (a for a in autos if a.__name__ in own or type(config) in a._model_mapping),
        transformers.AutoModelForCausalLM,
    )
    target = None if ranks > 1 else _torch_device(device)
    where: dict[str, Any] = {}
    if target is None:
        where = _tensor_parallel_options(ranks)
    elif target != "cpu" and find_spec("accelerate"):
        # Otherwise the whole model passes through system memory.
        where = {"device_map": target}
    model, report = auto.from_pretrained(
        weights.path,
        dtype=options.dtype,
        use_safetensors=True,
        output_loading_info=True,
        **where,
        **hub_options(options),
    )
    if missing := sorted(report["missing_keys"]):
        # The library fills them with random numbers.
        cause = f"{weights.path} lacks {len(missing)} of the model's tensors, such as {missing[0]}."
        raise InvalidModel(cause, "Check that its config.json belongs to these weights.")
    if ranks > 1 and not model.tp_plan:
        cause = f"Transformers has no plan for dividing {quote(config.model_type)}."
        raise InvalidModel(cause, "Run it on one device, in one process.")
    return model if where else model.to(target)


def _tensor_parallel_options(ranks: int) -> dict[str, Any]:
    from transformers.distributed import DistributedConfig

    if hasattr(DistributedConfig, "tp_size"):
        return {"distributed_config": DistributedConfig(tp_size=ranks)}
    return {"tp_plan": "auto"}


def _torch_device(device: Device) -> str:
    number = device.id.partition(":")[2]
    if device.kind == "intel-gpu":
        return f"xpu:{device.handles.get('level-zero', number)}"
    if device.kind not in ("cuda", "rocm"):
        return "mps" if device.kind == "metal" else "cpu"
    if not device.pci:
        return f"cuda:{number}"
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}."
        if device.pci.lower().startswith(address):
            return f"cuda:{index}"
    raise EngineFailed(f"torch does not see {device.id}.", "Check its driver and torch's build.")


def _load_openvino(weights: Weights, options: Options, device: Device, threads: int) -> Any:
    from optimum import intel

    has_vision = "image" in read_metadata(weights).modalities
    auto = intel.OVModelForVisualCausalLM if has_vision else intel.OVModelForCausalLM
    folder = weights.path if weights.format == "openvino" else _export_once(auto, weights, options)
    if device.kind == "cpu":
        # Each new prompt length compiles kernels, of which OpenVINO would keep hundreds of MiB.
        name, config = "CPU", {"INFERENCE_NUM_THREADS": threads, "CPU_RUNTIME_CACHE_CAPACITY": "64"}
    else:
        # With no folder named, a GPU's compiled model is written beside the weights.
        name = device.handles.get("openvino", "GPU")
        config = {"CACHE_DIR": str(cache_dir("optimum", "compiled"))}
    return auto.from_pretrained(folder, device=name, ov_config=config, **hub_options(options))


def _export_once(auto: Any, weights: Weights, options: Options) -> Path:
    """Return the folder of the model's OpenVINO IR, exporting it on first use."""
    files = (*weights.files, weights.path / "config.json")
    stamp = repr([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    folder = cache_dir("optimum", hashlib.sha256(stamp.encode()).hexdigest()[:16])
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            # Left to itself, Optimum quantises any model of over a billion weights.
            settings = {"export": True, "compile": False, "load_in_8bit": False}
            settings |= hub_options(options)
            auto.from_pretrained(weights.path, **settings).save_pretrained(partial)
            partial.rename(folder)
    return folder

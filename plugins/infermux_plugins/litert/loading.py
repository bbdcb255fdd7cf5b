"""Making LiteRT-LM's engine for a variant."""

from pathlib import Path
from typing import Any

import litert_lm

from infermux.sdk import EngineFailed, InvalidModel, Variant, cache_dir
from infermux_plugins.litert.info import BundleInfo
from infermux_plugins.litert.options import Options


def load_engine(
    variant: Variant, info: BundleInfo, backend: str, context: int, threads: int
) -> Any:
    assert variant.weights
    options: Options = variant.options

    def named(name: str) -> Any:
        if name == "npu":
            folder = Path(options.dispatch_libraries or "").expanduser()
            return litert_lm.Backend.NPU(litert_dispatch_lib_dir=str(folder))
        if name == "gpu":
            return litert_lm.Backend.GPU()
        return litert_lm.Backend.CPU(thread_count=threads)

    def encoder(modality: str) -> Any:
        """Return an encoder's backend: the language model's if possible. It loads on first use."""
        if modality not in info.backends or modality not in (variant.modalities or info.backends):
            return None
        able = info.backends[modality] or ["cpu"]
        if not (allowed := [name for name in (backend, "cpu") if name in able]):
            cause = f"The bundle's {modality} encoder runs only on the {able[0].upper()}."
            raise InvalidModel(cause, f"Use that device, or leave {modality} out of `modalities`.")
        return named(allowed[0])

    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    # Repacked weights would otherwise be written beside the model.
    (cache := cache_dir("litert")).mkdir(parents=True, exist_ok=True)
    try:
        return litert_lm.Engine(
            str(variant.weights.path),
            backend=named(backend),
            vision_backend=encoder("image"),
            audio_backend=encoder("audio"),
            max_num_tokens=context,
            cache_dir=str(cache),
            enable_speculative_decoding=info.speculates and options.speculative is not False,
            # Only the benchmark's counters tell a prompt's tokens from a reply's.
            enable_benchmark=True,
        )
    except RuntimeError:
        raise EngineFailed(
            f"LiteRT-LM could not load {variant.weights.path.name} on the {backend.upper()}.",
            "See its log for the reason. A GPU needs a Vulkan or Metal driver.",
        ) from None

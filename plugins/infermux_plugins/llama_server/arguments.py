"""Parsing a variant's own offload flags for the memory estimate, and building those of a split."""

import math
import re
from typing import Any

from infermux.sdk import InvalidModel, Placement, Variant, quote
from infermux_plugins.llama_builds.rpc import OUTPUT_TENSORS
from infermux_plugins.llama_server.options import Options
from infermux_plugins.llamacpp.memory import EXPERTS, KV_BITS, Settings

# Copies of a sliding window or a recurrent state that a slot keeps, to rewind to.
CHECKPOINTS = 4
_SERVER_BYTES = 60 * 2**20
# Each flag's spellings, keyed by its environment variable without the LLAMA_ARG_ prefix.
_FLAGS = {
    "N_GPU_LAYERS": ("-ngl", "--gpu-layers", "--n-gpu-layers"),
    "N_CPU_MOE": ("-ncmoe", "--n-cpu-moe"),
    "TENSOR_SPLIT": ("-ts", "--tensor-split"),
    "OVERRIDE_TENSOR": ("-ot", "--override-tensor"),
    "UBATCH": ("-ub", "--ubatch-size"),
    "CACHE_TYPE_K": ("-ctk", "--cache-type-k"),
    "CACHE_TYPE_V": ("-ctv", "--cache-type-v"),
}
_SWITCHES = {
    "CPU_MOE": ("-cmoe", "--cpu-moe"),
    "NO_KV_OFFLOAD": ("-nkvo", "--no-kv-offload"),
    "SWA_FULL": ("--swa-full",),
}


def _user_flags(variant: Variant) -> dict[str, str]:
    """Return the flags that the variant sets in its `args` or `env`, keyed as in `_FLAGS`."""
    options: Options = variant.options
    # The gateway always passes the cache type flags, which override their variables.
    names = (name for name in (*_FLAGS, *_SWITCHES) if not name.startswith("CACHE_"))
    found = {name: variant.env.get(f"LLAMA_ARG_{name}", "") for name in names}
    for name in _SWITCHES:
        if found[name].lower() not in ("1", "true", "on", "enabled"):
            found[name] = ""
    words = [w.replace("_", "-") if w.startswith("--") else w for w in options.args]
    for word, value in zip(words, [*options.args[1:], ""], strict=False):
        for name, spellings in _FLAGS.items():
            if word in spellings:
                found[name] = f"{found[name]},{value}" if name == "OVERRIDE_TENSOR" else value
        found |= {name: "1" for name, spellings in _SWITCHES.items() if word in spellings}
    return {name: value for name, value in found.items() if value}


def settings_of(variant: Variant) -> Settings:
    options: Options = variant.options
    given = _user_flags(variant)

    def number(name: str, default: int) -> int:
        try:
            return int(given.get(name, default))
        except ValueError:
            cause = f"{_FLAGS[name][-1]} takes a whole number, and not {quote(given[name])}."
            raise InvalidModel(cause, "Correct `options.args`.") from None

    asked = given.get("N_GPU_LAYERS", "")
    layers = -1 if asked in ("all", "auto") else number("N_GPU_LAYERS", options.gpu_layers)
    # The user's flag overrides ours. With `--fit off`, "auto" and a negative count mean all layers.
    layers = 10_000 if asked and layers < 0 else layers
    overrides = (pair.rpartition("=") for pair in given.get("OVERRIDE_TENSOR", "").split(","))
    patterns = [pattern for pattern, _, place in overrides if place.upper().startswith("CPU")]
    try:
        patterns = [re.compile(pattern).pattern for pattern in patterns]
        shares = tuple(map(float, re.findall(r"[^,/]+", given.get("TENSOR_SPLIT", ""))))
        if not all(0 <= share < math.inf for share in shares):
            raise ValueError("a share must be 0 or more")
    except (re.error, ValueError) as error:
        cause = f"--override-tensor or --tensor-split cannot be read ({error})."
        raise InvalidModel(cause, "Correct `options.args`.") from None
    types = [given.get(f"CACHE_TYPE_{part}", options.kv_type) for part in "KV"]
    return Settings(
        kv_type=max((t if t in KV_BITS else "f16" for t in types), key=KV_BITS.__getitem__),
        batch=max(number("UBATCH", 512), 1),
        swa_full="SWA_FULL" in given,
        gpu_layers=layers if layers >= 0 else None,
        cpu_experts=max(number("N_CPU_MOE", 0), 0) if "N_CPU_MOE" in given else None,
        shares=shares,
        cpu_tensors=(*patterns, *[EXPERTS] * ("CPU_MOE" in given)),
        cpu_cache="NO_KV_OFFLOAD" in given,
        slots=options.parallel,
        process_bytes=_SERVER_BYTES,
    )


def offload_flags(settings: Settings, placement: Placement) -> dict[str, Any]:
    if (split := placement.split) is None:
        # With `memory` in the config, only the bytes are known.
        shares = settings.shares or [size >> 20 for size in placement.memory]
        return {
            "--gpu-layers": "all" if settings.gpu_layers is None else settings.gpu_layers,
            "--tensor-split": ",".join(map(str, shares)) if len(placement.devices) > 1 else None,
        }
    shares = split.gpu_layers
    # Any override, even one that matches no tensor, stops each card from allocating buffers for
    # four batches at once. The memory plan has no room for those.
    override = "^$=CPU" if len(shares) > 1 and not split.partial else None
    return {
        "--gpu-layers": sum(shares) if split.cpu_layers else "all",
        "--tensor-split": ",".join(map(str, shares)) if len(shares) > 1 else None,
        "--n-cpu-moe": split.cpu_experts or None,
        "--override-tensor": f"{OUTPUT_TENSORS}=CPU" if split.output_in_ram else override,
    }


def with_rpc_flags(flags: dict[str, Any], cards: list[str], placement: Placement) -> dict[str, Any]:
    """Add the borrowed devices after `cards`, which are the names of this machine's."""
    borrowed = [f"RPC{n}" for n in range(sum(bool(device.peer) for device in placement.devices))]
    # --rpc comes first, since the server checks the names in --device as it reads them.
    return {
        "--rpc": ",".join(placement.peer_addresses.values()),
        **flags,
        "--device": ",".join((*cards, *borrowed)),
        "--device-draft": [*cards, "none"][0] if flags.get("--model-draft") else None,
    }

"""Random LoRAs for SmolLM2-135M, strong enough to change what it writes."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

WIDTH, RANK, LAYERS = 576, 4, (0, 10, 20)


def _halves(seed, width):
    random = np.random.default_rng(seed)
    for layer in LAYERS:
        a, b = (
            random.normal(0, 0.15, s).astype(np.float32) for s in ((RANK, width), (width, RANK))
        )
        yield layer, a, b


def gguf_adapter(path, seed, width=WIDTH):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", RANK)
    for layer, a, b in _halves(seed, width):
        writer.add_tensor(f"blk.{layer}.attn_output.weight.lora_a", a)
        writer.add_tensor(f"blk.{layer}.attn_output.weight.lora_b", b)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def peft_adapter(folder, seed):
    folder.mkdir()
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight": values
        for layer, a, b in _halves(seed, WIDTH)
        for half, values in (("A", a), ("B", b))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "target_modules": ["o_proj"]}
    # Strong enough to show above the rounding of bfloat16.
    config["lora_alpha"] = 16 * RANK
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)

"""Export a Llama-family folder of safetensors to ExecuTorch: export_pte.py SOURCE TARGET

The exporter wants Meta's layout, and its own converter needs torchtune, which is no longer kept up.
"""

import json
import re
import sys
from pathlib import Path

import torch
from executorch.examples.models.llama.export_llama_lib import build_args_parser, export_llama
from safetensors.torch import load_file

NAMES = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    r"self_attn\.(\w)_proj": r"attention.w\1",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}

source, target = map(Path, sys.argv[1:3])
config = json.loads((source / "config.json").read_text())
heads = {"wq": config["num_attention_heads"], "wk": config["num_key_value_heads"]}
state = {}
for name, tensor in load_file(source / "model.safetensors").items():
    for pattern, new in NAMES.items():
        name = re.sub(pattern, new, name)
    if count := heads.get(name.split(".")[-2]):
        # Meta interleaves the two rotary halves of each head.
        tensor = tensor.view(count, 2, -1, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
    state[name] = tensor.float()
state["output.weight"] = state["tok_embeddings.weight"]
params = {
    "dim": config["hidden_size"],
    "hidden_dim": config["intermediate_size"],
    "n_heads": heads["wq"],
    "n_kv_heads": heads["wk"],
    "n_layers": config["num_hidden_layers"],
    "norm_eps": config["rms_norm_eps"],
    "rope_theta": config["rope_theta"],
    "vocab_size": config["vocab_size"],
}
checkpoint, settings = target / "checkpoint.pth", target / "params.json"
torch.save(state, checkpoint)
settings.write_text(json.dumps(params))
del state

metadata = {"get_bos_id": config["bos_token_id"], "get_eos_ids": [config["eos_token_id"]]}
sys.setrecursionlimit(4096)
arguments = [
    *("--model", "smollm2", "-c", checkpoint, "-p", settings, "-m", json.dumps(metadata)),
    *("-kv", "--use_sdpa_with_kv_cache", "-X", "--xnnpack-extended-ops", "-d", "fp32"),
    *("--max_seq_length", 128, "--max_context_length", 2048, "-n", target / "model.pte"),
]
export_llama(build_args_parser().parse_args(map(str, arguments)))
checkpoint.unlink()

"""Write a tiny Gemma 4 with random weights and the real vocabulary.

It talks nonsense, but it has the real layout: sliding-window layers, shared KV layers, and vision
and audio towers. Runs in the export environment: tiny_gemma.py LLAMA_CPP_SOURCE OUT
"""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

SPECIAL_TOKENS = {
    "bos_token": "<bos>",
    "eos_token": "<eos>",
    "pad_token": "<pad>",
    "unk_token": "<unk>",
}
MARKERS = {
    "sot_token": "<|turn>",
    "eot_token": "<turn|>",
    "think_token": "<|think|>",
    "std_token": "<|tool>",
    "etd_token": "<tool|>",
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}


def write_tokenizer(source, out):
    sys.path.insert(0, str(source / "gguf-py"))
    import gguf

    fields = gguf.GGUFReader(source / "models/ggml-vocab-gemma-4.gguf").fields
    tokens, types, merges = (
        fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges")
    )
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            {token: index for index, token in enumerate(tokens)},
            [tuple(merge.split(" ")) for merge in merges],
            unk_token="<unk>",
            fuse_unk=True,
            byte_fallback=True,
        )
    )
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    decoders = tokenizers.decoders
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(
        [t for t, kind in zip(tokens, types, strict=True) if kind in (3, 4)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=fields["tokenizer.chat_template"].contents(),
        extra_special_tokens=MARKERS,
        **SPECIAL_TOKENS,
    ).save_pretrained(out)


def write_model(out):
    small = {"hidden_size": 64, "num_attention_heads": 2, "initializer_range": 0.2}
    config = transformers.Gemma4Config(
        text_config={
            **small,
            "intermediate_size": 128,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "sliding_window": 64,
            "num_key_value_heads": 1,
            "head_dim": 32,
            "global_head_dim": 64,
            "hidden_size_per_layer_input": 8,
            "num_kv_shared_layers": 2,
            "max_position_embeddings": 4096,
        },
        vision_config={
            **small,
            "intermediate_size": 128,
            "num_hidden_layers": 1,
            "num_key_value_heads": 2,
            "head_dim": 32,
        },
        audio_config={**small, "num_hidden_layers": 1, "output_proj_dims": 64},
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    model = transformers.Gemma4ForConditionalGeneration(config)
    model.generation_config.eos_token_id = [1, 106, 50]
    model.save_pretrained(out)
    preprocessor = {"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280}
    preprocessor |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    (out / "preprocessor_config.json").write_text(json.dumps(preprocessor))


if __name__ == "__main__":
    source, out = map(Path, sys.argv[1:])
    write_model(out)
    write_tokenizer(source, out)

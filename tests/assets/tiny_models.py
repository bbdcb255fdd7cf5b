"""Write tiny random models with the layouts that SmolLM2 lacks.

Runs in the export environment: tiny_models.py LLAMA_CPP_SOURCE OUT
"""

import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import normalizers, pre_tokenizers

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 144,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
}


def vocabulary(source, name, *keys):
    sys.path.insert(0, str(source / "gguf-py"))
    import gguf

    fields = gguf.GGUFReader(source / f"models/ggml-vocab-{name}.gguf").fields
    return [fields[f"tokenizer.ggml.{key}"].contents() for key in keys]


def finish(tokenizer, special, bos, eos):
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{bos} $A",
        pair=f"{bos} $A {bos} $B",
        special_tokens=[(bos, tokenizer.token_to_id(bos))],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=bos, eos_token=eos, chat_template=TEMPLATE
    )


def llama3_tokenizer(source):
    tokens, types, merges = vocabulary(source, "llama-bpe", "tokens", "token_type", "merges")
    ids = {token: index for index, token in enumerate(tokens)}
    pairs = [tuple(merge.split(" ")) for merge in merges]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs, ignore_merges=True))
    words = pre_tokenizers.Split(tokenizers.Regex(LLAMA3_WORDS), "isolated")
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    special = [token for token, kind in zip(tokens, types, strict=True) if kind == 3]
    return finish(tokenizer, special, "<|begin_of_text|>", "<|end_of_text|>")


def sentencepiece_tokenizer(source):
    from transformers.tokenization_utils_base import generate_merges

    tokens, scores = vocabulary(source, "llama-spm", "tokens", "scores")
    ids = {token: index for index, token in enumerate(tokens)}
    merges = generate_merges(ids, dict(zip(tokens, scores, strict=True)))
    model = tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
    return finish(tokenizer, tokens[:3], "<s>", "</s>")


def save(folder, tokenizer, kind, **settings):
    torch.manual_seed(0)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = kind(vocab_size=len(tokenizer), **ids, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="10MB")
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    source, out = map(Path, sys.argv[1:])
    llama3, sentencepiece = llama3_tokenizer(source), sentencepiece_tokenizer(source)
    rope = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 256}
    save(out / "llama3", llama3, transformers.LlamaConfig, rope_parameters=rope, **SHAPE)
    save(out / "mistral", sentencepiece, transformers.MistralConfig, head_dim=64, **SHAPE)
    save(out / "mamba", llama3, transformers.MambaConfig, hidden_size=64, num_hidden_layers=2)
    smollm3 = SHAPE | {"num_hidden_layers": 4, "pad_token_id": 0}
    save(out / "smollm3", llama3, transformers.SmolLM3Config, **smollm3)

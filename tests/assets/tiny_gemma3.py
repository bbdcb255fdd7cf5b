"""Write a tiny Gemma 3 that sees, with random weights and a vocabulary of bytes.

Runs in the export environment: tiny_gemma3.py LLAMA_CPP_SOURCE OUT
"""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

IMAGE = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
MARKERS = ["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>", *IMAGE.values()]

source, out = map(Path, sys.argv[1:])
letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
vocabulary = {token: index for index, token in enumerate([*MARKERS, *letters, "ab"])}
tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")]))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
tokenizer.decoder = tokenizers.decoders.ByteLevel()
tokenizer.add_special_tokens(MARKERS)
transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizer,
    chat_template=(source / "models/templates/google-gemma-2-2b-it.jinja").read_text(),
    extra_special_tokens={f"{name}_token": token for name, token in IMAGE.items()},
    **{f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos")},
).save_pretrained(out)

small = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
text = {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.2}
# With the default, broad attention, moving an image changes the logits less than rounding does.
text |= {"num_attention_heads": 4, "query_pre_attn_scalar": 4}
config = transformers.Gemma3Config(
    text_config=small | text | {"vocab_size": len(vocabulary), "max_position_embeddings": 4096},
    vision_config=small | {"num_hidden_layers": 1, "image_size": 64, "patch_size": 8},
    mm_tokens_per_image=16,
    **{f"{name}_token_index": vocabulary[token] for name, token in IMAGE.items()},
)
torch.manual_seed(0)
model = transformers.Gemma3ForConditionalGeneration(config)
torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
for layer in model.model.language_model.layers:
    torch.nn.init.constant_(layer.post_attention_layernorm.weight, 3)
model.save_pretrained(out)
preprocessor = {
    "size": {"height": 64, "width": 64},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
(out / "preprocessor_config.json").write_text(json.dumps(preprocessor))

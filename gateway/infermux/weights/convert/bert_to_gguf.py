"""A BERT embedder or reranker to GGUF, without torch.

llama.cpp's own script drops the pooler, which a reranker's classification head needs.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors import safe_open

from infermux.weights.convert.to_gguf import add_dimensions, open_writer, tensor_type
from infermux.weights.disk import require_space
from infermux.weights.formats.embedding import prompts, read_modules
from infermux.weights.formats.folder import has_plain_layers, operation_in, pooling_in
from infermux.weights.formats.gguf import PROMPTS_KEY
from infermux.weights.formats.side_files import read_json

_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
_SPECIAL_TOKENS = {"bos": "[CLS]", "eos": "[SEP]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]"}


def takes(folder: Path, weight_type: str) -> bool:
    """Whether llama.cpp can run the model: its WordPiece is uncased, and it has three poolings."""
    is_bert = read_json(folder / "config.json").get("model_type") == "bert"
    if not (is_bert and has_plain_layers(folder)):
        return False
    tokenizer, modules = read_json(folder / "tokenizer.json"), read_modules(folder)
    return (
        weight_type in ("Q8_0", "Q4_0", "F16", "F32")
        and tokenizer["model"].get("type", "WordPiece") == "WordPiece"
        and bool((tokenizer.get("normalizer") or {}).get("lowercase"))
        and modules.pooling in ((), ("cls",), ("mean",), ("lasttoken",))
        and modules.pools_prompt
        and not any(modules.after)
    )


def convert(folder: Path, shards: Sequence[Path], weight_type: str, target: Path) -> None:
    config, is_reranker = read_json(folder / "config.json"), operation_in(folder) == "rerank"
    require_space(target.parent, sum(shard.stat().st_size for shard in shards))
    with open_writer(folder, target, "bert") as writer:
        add_dimensions(writer, config)
        writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
        writer.add_causal_attention(False)
        pooling = "RANK" if is_reranker else pooling_in(folder).upper()
        writer.add_pooling_type(gguf.PoolingType[pooling])
        writer.add_token_type_count(config.get("type_vocab_size", 2))
        if named := prompts(folder):
            writer.add_string(PROMPTS_KEY, json.dumps(named))
        _add_vocabulary(writer, folder, config["vocab_size"])
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
        for shard in shards:
            _add_tensors(writer, shard, names, Type[weight_type], is_reranker)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    given = read_json(folder / "tokenizer.json")
    ids: dict[str, int] = given["model"]["vocab"]
    special = {token["content"] for token in given["added_tokens"]}
    tokens, kinds = [f"[PAD{n}]" for n in range(size)], [gguf.TokenType.UNUSED] * size
    for text, index in ids.items():
        # llama.cpp marks the start of a word, where WordPiece marks a continuation.
        marked = text[2:] if text.startswith("##") else f"\u2581{text}"
        tokens[index] = text if text in special else marked
        kinds[index] = gguf.TokenType.CONTROL if text in special else gguf.TokenType.NORMAL
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    for role, text in _SPECIAL_TOKENS.items():
        getattr(writer, f"add_{role}_token_id")(ids[text])
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)


def _add_tensors(
    writer: gguf.GGUFWriter, shard: Path, names: gguf.TensorNameMap, wanted: Type, with_head: bool
) -> None:
    with safe_open(shard, "numpy") as file:
        for key in file.offset_keys():
            layer, _, part = key.removeprefix("bert.").rpartition(".")
            part = {"gamma": "weight", "beta": "bias"}.get(part, part)
            if layer.startswith(("embeddings.", "encoder.")) or (with_head and layer in _HEAD):
                tensor = np.asarray(file.get_tensor(key), np.float32)
                # Other tensors stay F32: they are small, and llama.cpp adds some of them directly.
                large = layer.startswith("encoder.") or layer.endswith("word_embeddings")
                kind = tensor_type(tensor.shape, wanted) if large else Type.F32
                name = f"{_HEAD.get(layer) or names[layer]}.{part}"
                writer.add_tensor(name, gguf.quants.quantize(tensor, kind), raw_dtype=kind)

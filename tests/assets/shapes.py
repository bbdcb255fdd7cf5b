"""Sparse GGUFs with the tensors of published models. They take no disk, and every weight is 0."""

import gguf
import numpy as np

from infermux.system.files import resize_sparsely

TYPES = gguf.GGMLQuantizationType


def write(path, architecture, fields, tensors, *, vocabulary=None, general=None):
    """`tensors` has each one's type and shape, in ggml's order. `vocabulary` is a GGUF's path."""
    writer = gguf.GGUFWriter(path, architecture)
    named = {f"{architecture}.{key}": value for key, value in fields.items()} | (general or {})
    for key, value in named.items():
        kinds = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        kinds.get(type(value), writer.add_array)(key, value)
    if vocabulary:
        for key, field in gguf.GGUFReader(vocabulary).fields.items():
            if key.startswith("tokenizer.") and key not in named:
                inner = field.types[-1] if len(field.types) > 1 else None
                writer.add_key_value(key, field.contents(), field.types[0], inner)
    else:
        writer.add_tokenizer_model("none")
    size = 0
    for name, (kind, *shape) in tensors.items():
        block, width = gguf.GGML_QUANT_SIZES[TYPES[kind]]
        count = int(np.prod(shape)) // block * width
        name += "" if name.endswith((".bias", ".ssm_a")) else ".weight"
        writer.add_tensor_info(name, shape[::-1], np.dtype("f4"), count, TYPES[kind])
        size += count + -count % 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header = path.stat().st_size
    resize_sparsely(path, header + -header % 32 + size)
    return path


def _model(layers, width, heads, kv_heads, head, words):
    return {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": width,
        "vocab_size": words,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def _stack(width, words, layers, layer, kinds=("Q4_K", "Q6_K")):
    ends = zip(("token_embd", "output"), kinds, strict=False)
    tensors = {name: (kind, width, words) for name, kind in ends} | _norms(width, "output_norm")
    return tensors | {f"blk.{n}.{k}": v for n in range(layers) for k, v in layer(n).items()}


def _norms(width, *names):
    return dict.fromkeys(names, ("F32", width))


def _attention(kind, width, queries, keys, gated=1):
    return {
        "attn_q": (kind, width, queries * gated),
        "attn_k": (kind, width, keys),
        "attn_v": (kind, width, keys),
        "attn_output": (kind, queries, width),
    }


def _ffn(n, width, hidden, *experts, suffix="", kind=None):
    """Q4_K_M gives half of the layers more bits in their down projection."""
    up, down = (kind, kind) if kind else ("Q4_K", "Q6_K" if n % 2 else "Q4_K")
    return {
        f"ffn_gate{suffix}": (up, width, hidden, *experts),
        f"ffn_up{suffix}": (up, width, hidden, *experts),
        f"ffn_down{suffix}": (down, hidden, width, *experts),
    }


def _experts(n, width, hidden, count, kind=None):
    router = {"ffn_gate_inp": ("F32", width, count)}
    return router | _ffn(n, width, hidden, count, suffix="_exps", kind=kind)


def gpt_oss_20b(path):
    def layer(n):
        sizes = {"attn_q": 4096, "attn_k": 512, "attn_v": 512, "attn_output": 2880}
        biases = {f"{name}.bias": ("F32", size) for name, size in sizes.items()}
        biases |= {f"ffn_{part}_exps.bias": ("F32", 2880, 32) for part in ("up", "gate", "down")}
        return (
            _norms(2880, "attn_norm", "post_attention_norm")
            | _attention("Q8_0", 2880, 4096, 512)
            | _experts(n, 2880, 2880, 32, "MXFP4")
            | {"attn_sinks": ("F32", 64), "ffn_gate_inp.bias": ("F32", 32)}
            | biases
        )

    fields = _model(24, 2880, 64, 8, 64, 201088) | _mixture(32, 4, 2880)
    fields |= {"feed_forward_length": 2880, "attention.sliding_window": 128}
    return write(path, "gpt-oss", fields, _stack(2880, 201088, 24, layer, ("Q8_0", "Q8_0")))


def _mixture(count, used, hidden):
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": hidden}


def _qwen3_layer(width, heads, kv_heads):
    norms = _norms(width, "attn_norm", "ffn_norm") | _norms(128, "attn_q_norm", "attn_k_norm")
    return norms | _attention("Q4_K", width, heads * 128, kv_heads * 128)


def qwen3_30b_a3b(path, *, layers=48, experts=128, words=151936, vocabulary=None):
    def layer(n):
        return _qwen3_layer(2048, 32, 4) | _experts(n, 2048, 768, experts)

    fields = _model(layers, 2048, 32, 4, 128, words) | _mixture(experts, 8, 768)
    fields |= {"feed_forward_length": 6144}
    tensors = _stack(2048, words, layers, layer)
    return write(path, "qwen3moe", fields, tensors, vocabulary=vocabulary)


def qwen3_32b(path):
    def layer(n):
        return _qwen3_layer(5120, 64, 8) | _ffn(n, 5120, 25600)

    fields = _model(64, 5120, 64, 8, 128, 151936) | {"feed_forward_length": 25600}
    return write(path, "qwen3", fields, _stack(5120, 151936, 64, layer))


def qwen35(width, hidden, heads, kv_heads, head, state, groups, ranks, layers, words, *, mtp=False):
    """Its fields and its tensors. With `mtp`, one more block is its MTP head."""
    inner = state * ranks
    mixed = inner + 2 * state * groups

    def layer(n):
        common = _norms(width, "attn_norm", "post_attention_norm") | _ffn(n, width, hidden)
        if n == layers:
            common |= _norms(width, "nextn.enorm", "nextn.hnorm")
            common["nextn.eh_proj"] = ("Q8_0", 2 * width, width)
        if n % 4 == 3 or n == layers:
            norms = _norms(head, "attn_q_norm", "attn_k_norm")
            return common | norms | _attention("Q4_K", width, heads * head, kv_heads * head, 2)
        return common | {
            "attn_qkv": ("Q5_K", width, mixed),
            "attn_gate": ("Q4_K", width, inner),
            "ssm_conv1d": ("F32", 4, mixed),
            "ssm_dt.bias": ("F32", ranks),
            "ssm_a": ("F32", ranks),
            "ssm_alpha": ("Q8_0", width, ranks),
            "ssm_beta": ("Q8_0", width, ranks),
            "ssm_norm": ("F32", state),
            "ssm_out": ("Q5_K", inner, width),
        }

    fields = _model(layers + mtp, width, heads, kv_heads, head, words) | {
        "feed_forward_length": hidden,
        "full_attention_interval": 4,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.group_count": groups,
        "ssm.state_size": state,
        "ssm.time_step_rank": ranks,
    }
    fields |= {"nextn_predict_layers": 1} if mtp else {}
    return fields, _stack(width, words, layers + mtp, layer)


def qwen35_27b(path):
    return write(path, "qwen35", *qwen35(5120, 17408, 24, 4, 256, 128, 16, 48, 64, 248320))


def gemma4_e2b(path):
    sliding, hidden = [n % 5 != 4 for n in range(35)], [6144] * 15 + [12288] * 20

    def layer(n):
        head = 256 if sliding[n] else 512
        return (
            _norms(1536, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
            | _norms(head, "attn_q_norm", "attn_k_norm")
            | _attention("Q4_K", 1536, 8 * head, head)
            | _ffn(n, 1536, hidden[n])
            | {"inp_gate": ("F32", 1536, 256), "proj": ("F32", 256, 1536)}
            | _norms(1536, "post_norm")
        )

    fields = _model(35, 1536, 8, 1, 512, 262144) | {
        "feed_forward_length": hidden,
        "embedding_length_per_layer_input": 256,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": 20,
        "final_logit_softcapping": 30.0,
    }
    tensors = _stack(1536, 262144, 35, layer, ("Q4_K",)) | {
        "per_layer_token_embd": ("Q5_K", 8960, 262144),
        "per_layer_model_proj": ("BF16", 1536, 8960),
        "per_layer_proj_norm": ("F32", 256),
        "rope_freqs": ("F32", 256),
    }
    return write(path, "gemma4", fields, tensors)


def glm47_flash(path):
    def layer(n):
        attention = _norms(2048, "attn_norm", "ffn_norm") | {
            "attn_q_a_norm": ("F32", 768),
            "attn_kv_a_norm": ("F32", 512),
            "attn_q_a": ("Q4_K", 2048, 768),
            "attn_q_b": ("Q4_K", 768, 20 * 256),
            "attn_kv_a_mqa": ("Q8_0", 2048, 576),
            "attn_k_b": ("Q8_0", 192, 512, 20),
            "attn_v_b": ("Q8_0", 512, 256, 20),
            "attn_output": ("Q4_K", 20 * 256, 2048),
        }
        if not n:
            return attention | _ffn(n, 2048, 10240)
        return attention | _experts(n, 2048, 1536, 64) | _ffn(n, 2048, 1536, suffix="_shexp")

    fields = _model(47, 2048, 20, 1, 576, 154880) | _mixture(64, 4, 1536)
    fields |= {
        "feed_forward_length": 10240,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "rope.dimension_count": 64,
        "attention.value_length": 512,
        "attention.q_lora_rank": 768,
        "attention.kv_lora_rank": 512,
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
    }
    return write(path, "deepseek2", fields, _stack(2048, 154880, 47, layer))


PUBLISHED = (gpt_oss_20b, qwen3_30b_a3b, qwen35_27b, gemma4_e2b, glm47_flash)

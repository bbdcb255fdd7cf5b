"""Tiny random GGUFs that need no torch: Qwen 3.5's layout, and MTP heads."""

import zlib

import gguf
import numpy as np

from tests import assets
from tests.assets import shapes

WIDTH = 128
# Like Qwen's, it opens a thought for the reply, and drops those from before the user's last turn.
TEMPLATE = """\
{%- set seen = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index %}\
{% endif %}{% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role + '\n' }}
{%- if m.role == 'assistant' and loop.index > seen.user %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{{- m.content }}<|im_end|>{{ '\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n\n</think>\n\n' }}{% endif %}"""


def _random(name, architecture, fields, tensors, vocabulary, adjust=lambda tensors: None):
    """A tensor's numbers follow from its name, so a head is the same in or out of its model."""

    def make(folder):
        folder.mkdir()
        plain = {name: ("F32", *shape) for name, (_, *shape) in tensors.items()}
        general = {"tokenizer.chat_template": TEMPLATE}
        path = folder / "m.gguf"
        shapes.write(path, architecture, fields, plain, vocabulary=vocabulary, general=general)
        found = {
            t.name.removesuffix(".weight"): t.data for t in gguf.GGUFReader(path, "r+").tensors
        }
        for name, data in found.items():
            noise = np.random.default_rng(zlib.crc32(name.encode())).normal(0, 0.2, data.shape)
            # A slow decay gives the recurrent state a long memory.
            data[:] = -0.02 if name.endswith("ssm_a") else 1 if data.ndim == 1 else noise
        adjust(found)

    return assets.cached(name, make) / "m.gguf"


def _qwen35(name, *, mtp=False, only_head=False, adjust=lambda tensors: None):
    fields, tensors = shapes.qwen35(WIDTH, 256, 2, 1, 64, 32, 1, 2, 4, 49152, mtp=mtp)
    if only_head:
        tensors = {k: v for k, v in tensors.items() if k.startswith("blk.4.") or "blk." not in k}
    return _random(name, "qwen35", fields, tensors, assets.smol_gguf(), adjust)


def tiny_hybrid():
    return _qwen35("tiny-hybrid")


def small_hybrid():
    """About as large as SmolLM2-135M, for timing."""
    shape = shapes.qwen35(576, 1536, 4, 2, 128, 64, 4, 8, 24, 49152)
    return _random("small-hybrid", "qwen35", *shape, assets.smol_gguf())


def _foreseeable(tensors):
    """The last token mostly decides the next, and the head, which is given that token, knows it."""
    for name, data in tensors.items():
        if name.endswith(("attn_output", "ssm_out", "ffn_down")):
            data *= 0.0003
    tensors["output"] *= 4
    tensors["blk.4.nextn.eh_proj"][:] = np.eye(WIDTH, 2 * WIDTH)


def hybrid_with_head():
    return _qwen35("tiny-hybrid-mtp", mtp=True, adjust=_foreseeable)


def hybrid_head():
    return _qwen35("tiny-hybrid-head", mtp=True, only_head=True, adjust=_foreseeable)


def gemma_head():
    """For tiny Gemma 4. It drafts with assurance, and at random."""
    width, heads = 32, (32, 64)
    tensors = {"token_embd": ("F32", width, 262144), "output_norm": ("F32", width)}
    tensors |= {"nextn.post_projection": ("F32", width, 64), "rope_freqs": ("F32", 32)}
    tensors |= {"nextn.pre_projection": ("F32", 128, width)}
    for n, head in enumerate(heads):
        norms = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        layer = dict.fromkeys(norms, (width,)) | {"attn_q_norm": (head,)}
        layer |= {"attn_q": (width, 2 * head), "attn_output": (2 * head, width)}
        layer |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), (width, width))
        layer["layer_output_scale"] = (1,)
        tensors |= {f"blk.{n}.{name}": ("F32", *shape) for name, shape in layer.items()}
    fields = {"block_count": 2, "nextn_predict_layers": 2, "context_length": 2048}
    fields |= {"embedding_length": width, "embedding_length_out": 64, "feed_forward_length": width}
    fields |= {"rope.dimension_count": heads[1], "rope.dimension_count_swa": heads[0]}
    attention = {"head_count": 2, "head_count_kv": 1, "layer_norm_rms_epsilon": 1e-6}
    attention |= {"sliding_window": 64, "sliding_window_pattern": [True, False]}
    attention |= {f"{part}_length_swa": heads[0] for part in ("key", "value")}
    attention |= {f"{part}_length": heads[1] for part in ("key", "value")}
    fields |= {f"attention.{key}": value for key, value in attention.items()}

    def assured(tensors):
        tensors["token_embd"] *= 100

    vocabulary = assets.tiny_gemma_gguf()
    return _random("tiny-gemma-head", "gemma4-assistant", fields, tensors, vocabulary, assured)

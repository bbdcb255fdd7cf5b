"""What a model keeps for a sequence, against the published figures."""

import json

import pytest

from infermux.sdk import Variant, read_metadata
from infermux.system.files import resize_sparsely
from infermux.weights.formats.finder import ModelFinder
from infermux_plugins.openvino import memory as openvino
from infermux_plugins.openvino.options import Options as OpenVinoOptions
from infermux_plugins.vllm.options import Options as VllmOptions
from infermux_plugins.vllm.resources import estimate
from tests.assets import shapes

KIB, MIB, GIB = 2**10, 2**20, 2**30


def config(layers, kv_heads, head, **more):
    sizes = {"num_hidden_layers": layers, "num_key_value_heads": kv_heads, "head_dim": head}
    return sizes | {"num_attention_heads": 20, "max_position_embeddings": 2**17} | more


DELTA = {"linear_num_value_heads": 48, "linear_num_key_heads": 16, "linear_conv_kernel_dim": 4}
DELTA |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "full_attention_interval": 4}
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256}
GEMMA = {"sliding_window": 512, "global_head_dim": 512, "num_kv_shared_layers": 20}
GEMMA["layer_types"] = (["sliding_attention"] * 4 + ["full_attention"]) * 7
# KiB a token at 16 bits, in full and in sliding layers, and MiB of state.
MODELS = {
    shapes.gpt_oss_20b: (config(24, 8, 64, model_type="gpt_oss", sliding_window=128), (24, 24, 0)),
    shapes.qwen3_30b_a3b: (config(48, 4, 128, sliding_window=None), (96, 0, 0)),
    shapes.qwen35_27b: (config(64, 4, 256, **DELTA), (64, 0, 149.6)),
    shapes.gemma4_e2b: (config(35, 1, 256, **GEMMA), (6, 12, 0)),
    shapes.glm47_flash: (config(47, 20, 64, **MLA), (52.9, 0, 0)),
}


def kept(weights):
    found = read_metadata(weights)
    sizes = found.kv_full * 2 / KIB, found.kv_sliding * 2 / KIB, found.state * 4 / MIB
    return tuple(round(size, 1) for size in sizes)


def folder(path, settings):
    (path / "config.json").write_text(json.dumps(settings))
    (path / "model.safetensors").write_bytes(b"")
    return ModelFinder().local(path)


@pytest.mark.parametrize("shape", MODELS)
def test_each_layer_counts_by_its_kind(tmp_path, shape):
    settings, published = MODELS[shape]
    weights = folder(tmp_path, settings)
    assert kept(weights) == kept(ModelFinder().local(shape(tmp_path / "m.gguf"))) == published
    variant = Variant(model="", name="", weights=weights, options=VllmOptions())
    assert round(estimate(variant, read_metadata(weights)).per_token / KIB, 1) == published[0]


@pytest.mark.parametrize(
    ("more", "full", "sliding"),
    [
        ({"hybrid_override_pattern": "M-M*M-M*"}, 2, 0),
        ({"layers_block_type": ["mamba"] * 7 + ["attention"]}, 1, 0),
        ({"full_attn_idxs": [2, 5, 7]}, 3, 0),
        ({"attn_layer_period": 4, "attn_layer_offset": 1}, 2, 0),
        ({"model_type": "gemma3_text", "sliding_window": 1024}, 1, 7),
        ({"model_type": "mistral", "sliding_window": 4096}, 0, 8),
        ({"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": False}, 8, 0),
    ],
)
def test_each_family_says_it_its_own_way(tmp_path, more, full, sliding):
    assert kept(folder(tmp_path, config(8, 2, 128, **more)))[:2] == (full, sliding)


def test_a_large_openvino_model_counts_once(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config(8, 2, 128)))
    (tmp_path / "openvino_model.xml").write_text("<?xml version='1.0'?><net/>")
    (tmp_path / "openvino_model.bin").touch()
    resize_sparsely(tmp_path / "openvino_model.bin", 4 * GIB)
    weights = ModelFinder().local(tmp_path)

    def total(**properties):
        options = OpenVinoOptions(properties=properties)
        memory = openvino.estimate(weights, read_metadata(weights), options)
        return round((memory.fixed + memory.host) / GIB)

    assert (total(), total(ENABLE_MMAP=False)) == (4, 8)

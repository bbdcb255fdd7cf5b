"""The parsers, sizes and variables that vLLM is given, and when its wheel is refused."""

import asyncio
import json
import os

import pytest
from msgspec.structs import replace

from infermux.runtime.process.supervisor import private_workspace
from infermux.sdk import Device, EngineFailed, Metadata, NoDevice, Placement, Variant, read_metadata
from infermux.weights.formats.finder import ModelFinder
from infermux_plugins.vllm import VllmEngine, VllmModel
from infermux_plugins.vllm.options import Options
from infermux_plugins.vllm.parsers import parsers_for
from infermux_plugins.vllm.resources import estimate
from infermux_plugins.vllm.thinking import thinking_mode
from tests import assets
from tests.support import launcher

MIB, GIB = 2**20, 2**30
CARD = Device(id="cuda:0", name="RTX 3090", memory=24 * GIB, uuid="GPU-0")
# Each layer keeps 2 KiB for a token.
LLAMA = {"model_type": "llama", "num_attention_heads": 8, "num_hidden_layers": 8}
LLAMA |= {"hidden_size": 512, "max_position_embeddings": 2**17}
SLIDING = {"model_type": "gemma3_text", "sliding_window": 1024, "num_hidden_layers": 48}


def parsers(template, **options):
    variant = Variant(model="", name="", options=Options(**options))
    return parsers_for(variant, Metadata(chat_template=template))


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("template", "tools", "reasoning"),
    [
        # These name the tags, and no prompt of theirs opens a thought.
        ("LFM2.5-Instruct", "lfm2", None),
        ("LFM2.5-8B-A1B", "lfm2", None),
        ("ibm-granite-granite-3.3-2B-Instruct", "granite", None),
        # These think only when a request asks.
        ("Bielik-11B-v3.0-Instruct", "hermes", "deepseek_v3"),
        ("deepseek-ai-DeepSeek-V3.1", "deepseek_v31", "deepseek_v3"),
        ("deepseek-ai-DeepSeek-V3.2", "deepseek_v32", "deepseek_v3"),
        ("openbmb-MiniCPM5-1B", "minicpm5", "deepseek_v3"),
        ("poolside-Laguna-XS.2", "glm45", "deepseek_v3"),
        # These think unless a request turns that off.
        ("Qwen-Qwen3-0.6B", "hermes", "qwen3"),
        ("Qwen3.5-4B", "qwen3_coder", "qwen3"),
        ("HuggingFaceTB-SmolLM3-3B", None, "qwen3"),
        ("GLM-4.6", "glm45", "glm45"),
        ("GLM-4.7-Flash", "glm47", "glm47"),
        # These always think.
        ("StepFun3.5-Flash", "qwen3_coder", "deepseek_r1"),
        ("MiniMax-M2", "minimax_m2", "deepseek_r1"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "deepseek_v3", "deepseek_r1"),
        # These have a reasoning parser of their own.
        ("ByteDance-Seed-OSS", "seed_oss", "seed_oss"),
        ("Kimi-K2-Thinking", "kimi_k2", "kimi_k2"),
        ("Kimi-K3", "kimi_k3", "kimi_k3"),
        ("MiniMax-M3", "minimax_m3", "minimax_m3"),
        ("IFM-K2-Horizon", "k2_horizon", "k2_horizon"),
        ("deepseek-ai-DeepSeek-V4", "deepseek_v4", "deepseek_v4"),
        ("google-gemma-4-31B-it", "gemma4", "gemma4"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "mistral", "mistral"),
        # These do not think.
        ("Apertus-8B-Instruct", "apertus", None),
        ("GigaChat3-10B-A1.8B", "gigachat3", None),
        ("GigaChat3.1-10B-A1.8B", "gigachat3", None),
        ("Kimi-K2-Instruct", "kimi_k2", None),
        ("ibm-granite-granite-4.0", "hermes", None),
        # The first has tools in a syntax that is not mapped, and the second has none.
        ("upstage-Solar-Open-100B", "hermes", None),
        ("google-gemma-2-2b-it", None, None),
    ],
)
def test_the_parsers_for_real_templates(template, tools, reasoning):
    assert parsers(assets.template(template)) == (tools, reasoning)


def test_options_replace_the_parsers():
    template = "{{ tools }}<think>"
    assert parsers(template) == ("hermes", "deepseek_r1")
    assert parsers(template, tool_parser="none", reasoning_parser="none") == (None, None)
    assert parsers(template, tool_parser="xlam", reasoning_parser="olmo3") == ("xlam", "olmo3")


@pytest.mark.parametrize(
    ("template", "thinking"),
    [
        ("{% if add_generation_prompt %}<think>{% endif %}{% broken %}", "always"),
        ("<think>{{ raise_exception('No.') }}{{ add_generation_prompt }}", "unknown"),
        ("{% generation %}{% endgeneration %}{{ '<think>' if thinking }}", "on_request"),
        ("Reply after <think>. {{ messages[0].content }}", "unknown"),
    ],
)
def test_thinking_in_odd_templates(template, thinking):
    assert thinking_mode(template) == thinking


@pytest.mark.parametrize(
    ("switches", "added"),
    [
        ({"enable_thinking": False}, {"thinking_budget": 0}),
        ({"enable_thinking": False, "thinking_budget": 512}, {}),
        ({"enable_thinking": True}, {}),
    ],
)
def test_turning_thinking_off_reaches_a_template_that_reads_only_a_budget(switches, added):
    body = VllmModel.adapt(None, "/chat/completions", {"chat_template_kwargs": switches})
    assert body == {"chat_template_kwargs": switches | added}


@pytest.fixture
def launch(tmp_path):
    """Gives the flags and the variables for 8,192 tokens, in what the scheduler would reserve."""

    def make(config, *cards, extra_bytes=0, task=None, **options):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | config))
        (tmp_path / "model.safetensors").write_bytes(bytes(MIB))
        weights, cards = ModelFinder().local(tmp_path), cards or (CARD,)
        variant = Variant(model="", name="", weights=weights, task=task, options=Options(**options))
        sizes = estimate(variant, read_metadata(weights))
        size = (sizes.fixed + sizes.per_token * 8192 + extra_bytes) // len(cards)
        memory = (size + sizes.per_device,) * len(cards)
        placement = Placement(devices=cards, memory=memory, context=8192, slots=64)
        with private_workspace() as workspace:
            found = asyncio.run(VllmEngine().launch(variant, placement, workspace))
        flags = dict(zip(found.args, found.args[1:], strict=False))
        return flags | found.env | {"key": workspace.key}

    return make


def test_a_card_is_told_the_bytes_of_its_cache(launch):
    whole = 8 * 2048 * (8192 + 512)
    assert int(launch({})["--kv-cache-memory-bytes"]) == whole
    assert int(launch({}, extra_bytes=GIB)["--kv-cache-memory-bytes"]) == whole + GIB
    seen = launch({}, CARD, replace(CARD, id="cuda:1", uuid="GPU-1"))
    assert int(seen["--kv-cache-memory-bytes"]) == whole // 2
    assert seen["--gpu-memory-utilization"] == "0.068"


@pytest.mark.parametrize(
    ("config", "cards", "keys"),
    [
        ({}, 1, {"extra_bytes": -100 * MIB}),
        ({}, 1, {"task": "embed"}),
        ({}, 1, {"args": ("--gpu_memory_utilization=0.5",)}),
        ({}, 2, {"tensor_parallel": 1, "pipeline_parallel": 2}),
        ({"num_key_value_heads": 1}, 2, {}),
        ({"kv_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}, 2, {}),
    ],
)
def test_vllm_measures_its_cache_where_the_estimate_does_not_apply(launch, config, cards, keys):
    seen = launch(config, *[CARD] * cards, **keys)
    assert "--kv-cache-memory-bytes" not in seen
    assert "--gpu-memory-utilization" in seen


@pytest.mark.parametrize(
    ("config", "gib", "task", "batch"),
    [
        (SLIDING, 24, None, "2048"),
        (SLIDING, 80, None, "2048"),
        (SLIDING | {"vision_config": {"a": 1}}, 80, None, "2560"),
        ({}, 80, None, None),
        ({}, 180, None, "8192"),
        # An encoder's batch must hold its whole window.
        (SLIDING, 180, "embed", None),
    ],
)
def test_a_batch_is_no_larger_than_was_reserved(launch, config, gib, task, batch):
    seen = launch(config, replace(CARD, memory=gib * GIB), task=task)
    assert seen.get("--max-num-batched-tokens") == batch


def test_sliding_layers_have_room_for_two_batches(launch):
    # Eight layers hold the context. The other 40, with padding, hold a window and two batches.
    tokens = 8 * (8192 + 512) + 48 * (1024 + 2 * 2048)
    assert int(launch(SLIDING)["--kv-cache-memory-bytes"]) == tokens * 2048


def test_no_more_sequences_run_than_have_room_for_a_recurrent_state(launch, tmp_path):
    hybrid = {"model_type": "qwen3_next", "linear_conv_kernel_dim": 4}
    hybrid |= {"layer_types": ["linear_attention"] * 7 + ["full_attention"]}
    hybrid |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    hybrid |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    seen = launch(hybrid)
    state_bytes = read_metadata(ModelFinder().local(tmp_path)).state * 4
    assert int(seen["--kv-cache-memory-bytes"]) == 8 * state_bytes + 2048 * (8192 + 512)
    assert seen["--max-num-seqs"] == "4"
    assert launch(hybrid, extra_bytes=12 * state_bytes)["--max-num-seqs"] == "10"
    assert launch(hybrid, extra_bytes=10 * GIB)["--max-num-seqs"] == "64"
    assert launch({})["--max-num-seqs"] == "64"


def test_its_own_variables_are_passed_on_but_override_no_safeguard(launch, monkeypatch):
    passed = {"VLLM_LOGGING_LEVEL": "DEBUG", "NCCL_P2P_DISABLE": "1"}
    ours = {"VLLM_NO_USAGE_STATS": "1", "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0"}
    ours["VLLM_HOST_IP"] = "127.0.0.1"
    withheld = ["VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_INSECURE_SERIALIZATION", "VLLM_PORT"]
    withheld += ["VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_CPU_KVCACHE_SPACE", "VLLM_HUB_TOKEN"]
    for name, value in (passed | dict.fromkeys([*ours, *withheld, "VLLM_API_KEY"], "7")).items():
        monkeypatch.setenv(name, value)
    seen = launch({}, listen="port")
    assert {name: seen[name] for name in passed | ours} == passed | ours
    assert seen["VLLM_API_KEY"] == seen["key"]
    assert seen.keys().isdisjoint(withheld)


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    launcher(tmp_path / "gcc", "true")
    monkeypatch.setenv("PATH", str(tmp_path))


def card(capability, cuda):
    return replace(CARD, compute_capability=capability, cuda_version=cuda)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    "cards",
    [[card((7, 5), (13, 0))], [card((6, 1), (13, 0)), card((12, 0), (13, 0))], [card(None, None)]],
)
def test_its_wheel_comes_with_audio(cards):
    (build,) = VllmEngine().builds(cards)
    assert build.pip == ("vllm[audio]==0.32.0",)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("device", "reason"),
    [
        (Device(id="rocm:0"), "only for NVIDIA cards"),
        (card((7, 0), (13, 0)), "capability 7.5 or more, and RTX 3090 has 7.0"),
        (card((8, 6), (12, 9)), "supports only 12.9. Update the driver to 580"),
    ],
)
def test_its_wheel_is_refused_where_it_could_not_run(device, reason):
    with pytest.raises(NoDevice, match=reason):
        VllmEngine().builds([device])


def test_its_wheel_is_refused_without_a_c_compiler(monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(EngineFailed, match="no gcc or clang"):
        VllmEngine().builds([CARD])

"""A Stable Diffusion with random weights, and CLIP's tokenizer cut down to single letters."""

import string
import sys

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

torch.manual_seed(0)
letters = [*string.ascii_lowercase, *string.digits, *".,!"]
tokens = [*letters, *(f"{letter}</w>" for letter in letters), "at</w>"]
tokens += ["<|startoftext|>", "<|endoftext|>"]
text = CLIPTextConfig(
    vocab_size=len(tokens),
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    bos_token_id=len(tokens) - 2,
    eos_token_id=len(tokens) - 1,
)
StableDiffusionPipeline(
    tokenizer=CLIPTokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[("a", "t</w>")],
        model_max_length=77,
    ),
    text_encoder=CLIPTextModel(text),
    unet=UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 16),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=32,
        attention_head_dim=2,
        norm_num_groups=4,
    ),
    vae=AutoencoderKL(
        block_out_channels=(8,) * 4,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=4,
        sample_size=64,
    ),
    scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
    safety_checker=None,
    feature_extractor=None,
    requires_safety_checker=False,
).save_pretrained(sys.argv[1])

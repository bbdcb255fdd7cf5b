"""How far the engine's logits are from one plain forward pass: compare_logits.py GEMMA PATH...

Runs in the export environment, with the gateway's packages on the given paths.
"""

import io
import json
import sys
from pathlib import Path

sys.path.extend(sys.argv[2:])

import torch
import transformers
from PIL import Image

from infermux.sdk import Device, Media, Variant, content_token, samples
from infermux.weights.formats.finder import ModelFinder
from infermux_plugins.transformers.loading import load_model
from infermux_plugins.transformers.multimodal import MediaEncoders
from infermux_plugins.transformers.options import Options
from infermux_plugins.transformers.runner import ModelRunner, RunRequest
from tests.support import picture, tone

WORDS = list(range(10, 100))


class Listener:
    def on_prefill(self, cached):
        self.cached = cached
        return True

    def on_logits(self, logits):
        self.logits = torch.tensor(logits)


def compare(model, encoders=None, media=(), text=""):
    """A prompt in chunks, and then a longer one."""
    runner, listener, inputs, keys = ModelRunner(model, encoders, 8), Listener(), {}, []
    if encoders:
        images, audio = [Image.open(io.BytesIO(media[0].data))], [samples(media[1])]
        inputs = encoders._processor(text=[text], images=images, audio=audio, return_tensors="pt")
        keys = [content_token(m) for m in media for _ in encoders.columns(m)["input_ids"]]
    for words in (WORDS, WORDS + WORDS[:20]):
        runner.run(RunRequest(keys + words, media, 1), listener)
    ids = inputs.pop("input_ids")[0].tolist() if inputs else []
    inputs.pop("attention_mask", None)
    for name in [name for name in inputs if name.endswith("token_type_ids")]:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(words)))
    with torch.no_grad():
        expected = model.forward(torch.tensor([ids + words]), **inputs).logits[0, -1]
    return {
        "error": float((listener.logits - expected).abs().max()),
        "resumed": listener.cached > 0,
    }


weights = ModelFinder(["safetensors"]).local(Path(sys.argv[1]))
variant = Variant(model="m", name="m", weights=weights, options=Options())
media = Media("image", picture()), Media("audio", tone())
gemma = load_model(variant, Device(id="cpu"), 1)
found = {"gemma4": compare(gemma, MediaEncoders.of(variant), media, "\n\n<|image|>\n\n<|audio|>")}
small = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.5}
hybrid = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
for config in (
    transformers.Lfm2Config(**small, **hybrid, layer_types=["conv", "full_attention"]),
    transformers.MambaConfig(**small),
):
    found[config.model_type] = compare(transformers.AutoModelForCausalLM.from_config(config).eval())
print(json.dumps(found))

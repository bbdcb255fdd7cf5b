"""SmolLM2 in more formats, and the environments that export and run them."""

import json
import shutil
import struct
import sys

import ml_dtypes  # noqa: F401  Importing it teaches numpy bfloat16.
import numpy as np
from safetensors.numpy import load_file, save_file

from infermux_plugins.litert.bundle import read_bundle
from tests.assets import HERE, SMOLVLM, cached, from_hub, run, smol_folder, tiny_gemma
from tests.plugins.files import proto

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")


def environment(name, version, finish=lambda folder: None):
    def make(folder):
        run(sys.executable, "-m", "venv", folder)
        pins = HERE / f"{name}-requirements.txt"
        run(folder / "bin/pip", "install", "--no-compile", "-r", pins)
        finish(folder)

    return cached(f"{name}-env-{version}", make) / "bin"


def executorch_env():
    return environment("executorch", 1)


def mend_litert_torch(folder):
    (models,) = folder.glob("lib/*/site-packages/litert_torch/generative/export_hf/model_ext")
    for name, old, new in (
        # It imports a schema from TensorFlow, which it does not depend on.
        ("bonsai_flux2/bonsai_flux2.py", "tensorflow.lite.python", "ai_edge_litert"),
        # It assumes the widths of the real Gemma 4's encoders, and not the tiny one's.
        ("gemma4/vision_exportable.py", "dummy_image.shape[-1]", "64"),
        ("gemma4/audio_exportable.py", "(1, 204, 1536)", "(1, 204, 64)"),
    ):
        (models / name).write_text((models / name).read_text().replace(old, new))


def litert_env():
    return environment("litert", 1, mend_litert_torch)


def litert_runtime():
    """A folder to put on `sys.path`. The package depends on nothing."""

    def make(folder):
        run(sys.executable, "-m", "pip", "install", "--target", folder, "litert-lm-api==0.18.1")

    return cached("litert-runtime-0.18.1", make)


def smol_pte():
    """A folder with the program and its tokenizer."""

    def make(folder):
        folder.mkdir()
        run(executorch_env() / "python", HERE / "export_pte.py", smol_folder(), folder, cwd=folder)
        for name in TOKENIZER_FILES:
            shutil.copyfile(smol_folder() / name, folder / name)

    return cached("smol-pte", make)


def smol_litertlm():
    def make(folder):
        options = "--prefill_lengths=[128]", "--cache_length=2048"
        run(litert_env() / "litert-torch", "export_hf", smol_folder(), folder, *options)

    return cached("smol-litert-export", make) / "model.litertlm"


def transformers_env():
    return environment("transformers", 1)


def smol_with_even_heads():
    """SmolLM2's 9 and 3 heads cannot be halved. With heads of zeros added, it says the same."""

    def make(folder):
        folder.mkdir()
        tensors = load_file(smol_folder() / "model.safetensors")
        for name, tensor in tensors.items():
            if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
                tensors[name] = np.concatenate([tensor, np.zeros_like(tensor[: len(tensor) // 3])])
            elif name.endswith("o_proj.weight"):
                tensors[name] = np.hstack([tensor, np.zeros_like(tensor[:, :192])])
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((smol_folder() / "config.json").read_text())
        config |= {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
        (folder / "config.json").write_text(json.dumps(config))
        for name in TOKENIZER_FILES:
            shutil.copyfile(smol_folder() / name, folder / name)

    return cached("smol-even-heads", make)


def smolvlm_in_one_tile():
    """SmolVLM would read every image as seventeen tiles."""

    def make(folder):
        folder.mkdir()
        for file in from_hub(SMOLVLM).iterdir():
            if file.name == "preprocessor_config.json":
                settings = json.loads(file.read_text()) | {"do_image_splitting": False}
                (folder / file.name).write_text(json.dumps(settings))
            elif file.is_file():
                shutil.copyfile(file, folder / file.name)

    return cached("smolvlm-one-tile", make)


def smol_with_channel():
    """The bundle, with a channel from " c" to " f" added to its metadata."""

    def make(folder):
        folder.mkdir()
        path = shutil.copyfile(smol_litertlm(), folder / "model.litertlm")
        section = read_bundle(path).sections[0]
        channel = proto((8, proto((1, "thought"), (2, " c"), (3, " f"))))
        # A protobuf can be appended to, and each section is followed by padding.
        old, new = (struct.pack("<Q", section.end + more) for more in (0, len(channel)))
        with path.open("r+b") as file:
            header = file.read(section.start)
            assert header.count(old) == 1
            file.seek(header.index(old))
            file.write(new)
            file.seek(section.end)
            file.write(channel)

    return cached("smol-litert-channel", make) / "model.litertlm"


def sentencepiece(tokenizer):
    """Gemma's tokenizer.json as the SentencePiece model that its real bundles have."""
    added = {token["content"] for token in tokenizer["added_tokens"]}
    kinds = {"<unk>": 2, "<pad>": 3, "<eos>": 3, "<bos>": 3} | {
        f"<0x{n:02X}>": 6 for n in range(256)
    }
    pieces = (
        (1, proto((1, text), (2, -float(token)), (3, kinds.get(text, 4 if text in added else 1))))
        for text, token in sorted(tokenizer["model"]["vocab"].items(), key=lambda pair: pair[1])
    )
    bpe_with_bytes = proto((3, 2), (35, 1), (40, 3), (41, 2), (42, 1), (43, 0))
    return proto(*pieces, (2, bpe_with_bytes), (3, proto((1, "identity"), (3, 0), (4, 0))))


def tiny_gemma_litertlm():
    """With its vision and audio encoders."""

    def make(folder):
        source = shutil.copytree(tiny_gemma(), folder / "source")
        settings = json.loads((source / "tokenizer_config.json").read_text())
        settings |= {"stc_token": "<|tool_call>", "etc_token": "<tool_call|>"}
        settings |= {"escape_token": '<|"|>', "str_token": "<|tool_response>"}
        (source / "tokenizer_config.json").write_text(json.dumps(settings))
        tokenizer = json.loads((source / "tokenizer.json").read_text())
        (source / "tokenizer.model").write_bytes(sentencepiece(tokenizer))
        options = "--task=multimodal_lm", "--prefill_lengths=[128]", "--cache_length=1024"
        run(litert_env() / "litert-torch", "export_hf", source, folder, *options)
        shutil.rmtree(source)

    return cached("tiny-gemma-litert", make) / "model.litertlm"

"""Which of an embedder's or a Whisper's files are chosen."""

import json

import pytest

from infermux.core.errors import InvalidModel
from infermux.weights.formats.finder import ModelFinder
from infermux.weights.metadata import file_sizes
from infermux.weights.sources.local import models_on_disk
from infermux_plugins.openvino.converter import IrConverter

SIDE = ["config.json", "tokenizer.json"]
ONNX = ["onnx/model.onnx", "onnx/model_int8.onnx"]


def folder_of(folder, names, **config):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(config) if name.endswith(".json") else "<a/>")
    return folder


def test_a_copy_in_another_precision_is_not_fetched():
    names = [
        *SIDE,
        "model.safetensors",
        *(f"model.fp32-0000{n}-of-00002.safetensors" for n in "12"),
    ]
    assert ModelFinder().select(names, None, "it").weights == ("model.safetensors",)


@pytest.mark.parametrize(
    ("tag", "converts", "chosen"),
    [
        (None, True, "onnx/model.onnx"),
        ("F32", True, "onnx/model.onnx"),
        ("int8", True, "onnx/model_int8.onnx"),
        (None, False, "model.safetensors"),
    ],
)
def test_an_export_is_taken_only_in_place_of_a_conversion(tmp_path, tag, converts, chosen):
    names = [*SIDE, *ONNX, "model.safetensors"]
    folder = folder_of(tmp_path, SIDE, model_type="new")
    assert ModelFinder(converts=converts).select(names, tag, "it", folder).weights == (chosen,)


@pytest.mark.parametrize(
    ("names", "tag", "said"),
    [(ONNX, "int9", "tagged 'int9'.*model_int8.onnx"), (["pytorch_model.bin"], None, "a pickle")],
)
def test_what_cannot_be_used_is_named(names, tag, said):
    with pytest.raises(InvalidModel, match=said):
        ModelFinder().select([*SIDE, *names], tag, "it")


def test_an_embedder_is_not_made_a_gguf_that_nothing_would_run(tmp_path):
    folder = folder_of(tmp_path, SIDE, model_type="bert")
    with pytest.raises(InvalidModel, match="install the llamacpp"):
        IrConverter().plan(folder, "F16", "it", gguf_embeds=False)


def test_models_with_subfolders_are_found_and_weighed_whole(tmp_path):
    parts = [f"{part}/openvino_model.xml" for part in ("unet", "vae_decoder")]
    folder_of(tmp_path / "paints", ["model_index.json", "unet/config.json", *parts])
    folder_of(tmp_path / "embeds", [*SIDE, *ONNX], model_type="bert")
    found = [one.name for one in models_on_disk([tmp_path]) if one.origin == "your folder"]
    assert found == ["embeds", "paints"]
    assert file_sizes(ModelFinder().local(tmp_path / "paints")) == dict.fromkeys(parts, 4)

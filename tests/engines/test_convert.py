"""Our converter and tokenizers, against llama.cpp's own."""

import gguf
import numpy as np
import pytest

from infermux.sdk import Device, JsonTokenizer, Placement, Weights
from infermux.weights.convert.to_gguf import convert
from infermux.weights.formats.finder import ModelFinder
from infermux_plugins.llamacpp.native import Llama
from infermux_plugins.llamacpp.options import Options
from tests import assets

MODELS = {
    "smol": assets.smol_folder,
    "llama3": lambda: assets.tiny("llama3"),
    "mistral": lambda: assets.tiny("mistral"),
    "smollm3": lambda: assets.tiny("smollm3"),
}
TEXTS = [
    "Hello, world! It's 12345 o'clock; we'LL see.",
    "def f(x):\n\tif x:\n        return {'a': 1.50}\n\n\n",
    "  你好，世界 🦙 naïve Привет  ",  # noqa: RUF001
]


def tokenizer_of(path):
    placement = Placement(devices=(Device(id="cpu"),), context=64, slots=1)
    return Llama(ModelFinder(["gguf"]).local(path), Options(), placement)


@pytest.fixture(scope="module", params=[(name, "Q8_0") for name in MODELS] + [("mistral", "F16")])
def converted(request, tmp_path_factory):
    name, kind = request.param
    weights = ModelFinder(["safetensors"]).local(MODELS[name]())
    ours = tmp_path_factory.mktemp(name) / "ours.gguf"
    convert(weights.path, weights.files, kind, ours)
    theirs = assets.reference_gguf(f"{name}-{kind}", MODELS[name], "--outtype", kind.lower())
    yield weights, ours, theirs
    ours.unlink()


def test_same_file_as_llama_cpp_writes(converted):
    ours, theirs = (gguf.GGUFReader(path) for path in converted[1:])
    tensors = {tensor.name: tensor for tensor in ours.tensors}
    assert sorted(tensors) == sorted(tensor.name for tensor in theirs.tensors)
    for expected in theirs.tensors:
        tensor = tensors[expected.name]
        assert tensor.tensor_type == expected.tensor_type, expected.name
        if expected.name == "rope_freqs.weight":
            np.testing.assert_allclose(tensor.data, expected.data, rtol=1e-5)
        else:
            assert np.array_equal(tensor.data, expected.data), expected.name
    # Without a tokenizer.model, llama.cpp's script gives every token the same score and reads
    # <unk> as ordinary text. The next test checks what the skipped keys are for. `clean_spaces` is
    # only for a detokenizer that no engine here calls.
    skipped = ("scores", "clean_spaces", "add_space_prefix", "_token")
    for key, field in theirs.fields.items():
        if key.startswith(
            ("llama.", "smollm3.", "general.architecture", "tokenizer.")
        ) and not key.endswith(skipped):
            part = slice(1 if key.endswith("token_type") else None, None)
            assert ours.fields[key].contents(part) == field.contents(part), key


def test_llama_cpp_tokenizes_it_as_the_original_does(converted):
    weights, ours, _ = converted
    original, llama = JsonTokenizer(weights), tokenizer_of(ours)
    try:
        assert llama.tokenizer.vocabulary.add_bos == original.vocabulary.add_bos
        for text in TEXTS:
            tokens = original.encode(text)
            assert llama.tokenizer.encode(text) == tokens
            assert list(map(llama.tokenizer.piece, tokens)) == list(map(original.piece, tokens))
    finally:
        llama.close()


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "gpt-2"])
def test_tokenizer_rebuilt_from_a_gguf_passes_llama_cpps_cases(name):
    path = assets.llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
    tokenizer = JsonTokenizer(Weights(format="gguf", path=path, files=(path,)))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    expected = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(expected) > 40
    for text, line in zip(texts, expected, strict=False):
        assert tokenizer.encode(text) == [int(token) for token in line.split()], text

"""Safetensors that are converted when a request first names them, by llama.cpp's own tools."""

import json
import re
import shutil

import pytest

from infermux.sdk import read_header
from infermux.testing import run_gateway
from infermux.weights.convert import tools
from tests import assets
from tests.assets import llama_cpp
from tests.support import QUESTION, error_of, image_part, text_of


@pytest.fixture
def home(tmp_path, monkeypatch):
    """With llama.cpp and the tests' own torch, and with nothing converted yet."""
    monkeypatch.setenv("INFERMUX_HOME", str(home := tmp_path / "home"))
    (home / "cache").mkdir(parents=True)
    llama_cpp.install_into(home)
    (home / "cache/converters").symlink_to(assets.CACHE / "home/cache/converters")
    monkeypatch.setattr(tools, "converters_python", lambda: assets.export_env() / "python")
    return home


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_tag_is_made_by_the_quantizer(home):
    with run_gateway({"models": {"m": {"source": f"{assets.SMOL}:q4_k_m"}}}) as gateway:
        assert "Paris" in text_of(gateway.chat(QUESTION, temperature=0, max_tokens=12))
    (file,) = (path for path in home.glob("cache/converted/v1/*") if path.suffix != ".lock")
    assert "Q4_K" in {tensor.type for tensor in read_header(file).tensors}


def test_a_model_gets_its_projector_and_none_of_its_code_runs(home, tmp_path):
    folder = shutil.copytree(assets.tiny_gemma(), tmp_path / "gemma")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(folder / "config.json", auto_map={"AutoConfig": "own.Config"})
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Words", None]})
    with run_gateway({"models": {"m": {"source": str(folder), "context": 1024}}}) as gateway:
        plain = gateway.chat("Hello.", max_tokens=1).json()["usage"]["prompt_tokens"]
        seeing = gateway.chat([image_part(), {"type": "text", "text": "Hello."}], max_tokens=1)
    assert seeing.json()["usage"]["prompt_tokens"] > plain + 30
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ({"architectures": ["NextYearForCausalLM"]}, "'NextYearForCausalLM'.* does not know"),
        (
            {"architectures": ["Qwen3ForCausalLM"], "quantization_config": {"quant_method": "x9"}},
            "quantized",
        ),
        ({"architectures": ["Qwen3ForCausalLM"]}, "llama.cpp cannot convert"),
    ],
)
def test_what_cannot_be_converted_is_refused_before_its_weights_are_fetched(
    hub, home, config, says
):
    (folder := hub.root / "org/new").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(b"large")
    with run_gateway({"models": {"m": {"source": "org/new"}}}) as gateway:
        message = error_of(gateway.chat(), 400, "invalid_model")
    assert re.search(f"{says}.*`infermux engines update`", message)
    assert hub.fetched == ["config.json"]

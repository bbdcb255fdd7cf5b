"""The flags that the ovms engine passes, by release and device. A toy server stands in for OVMS."""

import json
import os
import sys

import pytest

from infermux.sdk import Device
from infermux.testing import ScriptedProbe, run_gateway
from infermux_plugins import ovms
from tests.plugins.files import write_tokenizer
from tests.runtime.test_supervisor import TOY
from tests.support import launcher, text_of

GIB = 2**30
DEVICES = Device(id="cpu", memory=64 * GIB), Device(id="npu:0", memory=32 * GIB, shared=True)
VERSIONED_TOY = """import runpy, sys
version, toy = sys.argv.pop(1), sys.argv.pop(1)
if "--version" in sys.argv:
    sys.exit(print("OpenVINO Model Server", version))
runpy.run_path(toy, run_name="__main__")
"""


def flags_given(folder, version="2026.3.0.7e4df0c7", **keys):
    (script := folder / "versioned.py").write_text(VERSIONED_TOY)
    launcher(folder / "bin/ovms", sys.executable, script, version, TOY[1])
    (model := folder / "model").mkdir()
    write_tokenizer(model)
    config = {"model_type": "llama", "max_position_embeddings": 2**17, "hidden_size": 512}
    config |= {"num_attention_heads": 8, "num_hidden_layers": 8}
    (model / "config.json").write_text(json.dumps(config))
    (model / "chat_template.jinja").write_text("{{ messages[-1].content }}<tool_call><think>")
    (model / "openvino_model.xml").write_text("<?xml version='1.0'?><net/>")
    variant = {"engine": "ovms", "source": str(model), "python": str(folder / "bin/python")}
    plugins = [ovms, ScriptedProbe(*DEVICES)]
    with run_gateway({"models": {"m": variant | keys}}, plugins, installed=False) as gateway:
        argv = json.loads(text_of(gateway.chat()))["argv"]
        window = gateway.http.get("/admin/ps").json()["instances"][0]["context"]
    return dict(zip(argv[::2], argv[1::2], strict=True)) | {"window": window}


@pytest.mark.parametrize(
    ("version", "options", "expected"),
    [
        ("2026.2.1.0a1b2c3d", {}, ("hermes3", "qwen3")),
        ("unknown", {}, ("hermes3", "qwen3")),
        ("2026.3.0.7e4df0c7", {}, (None, None)),
        ("2027.0.0", {"tool_parser": "phi4"}, ("phi4", None)),
    ],
)
def test_a_stand_in_gets_parsers_only_as_an_old_release(tmp_path, version, options, expected):
    seen = flags_given(tmp_path, version, options=options)
    assert (seen.get("--tool_parser"), seen.get("--reasoning_parser")) == expected


@pytest.mark.parametrize(
    ("keys", "window", "longest_prompt"),
    [
        ({"devices": ["npu"]}, 8192, "8192"),
        ({"devices": ["npu"], "memory": "2GiB"}, 8192, "8192"),
        ({"devices": ["npu"], "context": 32768}, 32768, "32768"),
        ({"devices": ["npu"], "context": 2048}, 2048, "2048"),
        ({"devices": ["cpu", "npu"]}, 65536, None),
    ],
)
def test_a_stand_in_has_its_default_window_capped_only_on_an_npu(
    tmp_path, keys, window, longest_prompt
):
    seen = flags_given(tmp_path, **keys)
    assert (seen["window"], seen.get("--max_prompt_len")) == (window, longest_prompt)


def test_a_release_for_windows_is_given_its_own_python(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "others")
    program, home = str(tmp_path / "ovms.exe"), tmp_path.resolve() / "python"
    assert ovms.release_environment(program, "windows") == {}
    home.mkdir()
    path = os.pathsep.join((str(home), str(home / "Scripts"), "others"))
    assert ovms.release_environment(program, "windows") == {"PYTHONHOME": str(home), "PATH": path}

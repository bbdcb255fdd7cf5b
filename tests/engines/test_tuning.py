"""`infermux tune` and `infermux convert`, with the engines and converters that they drive."""

import json

import gguf

from infermux.testing import run_gateway
from infermux_plugins.llamacpp import LlamaCppEngine
from infermux_plugins.openvino import OpenVinoEngine
from tests import assets
from tests.assets import llama_cpp
from tests.cli.test_commands import SMALL
from tests.support import QUESTION, config_file, image_part, infermux, text_of


def test_the_winner_is_used_where_the_config_leaves_it_open(tmp_path, monkeypatch):
    variant = {"source": str(assets.smol_gguf()), "context": 512}
    path = config_file(tmp_path, {"m": variant, "fixed": variant | {"engine": "llamacpp"}})
    monkeypatch.setenv("INFERMUX_HOME", str(tmp_path))
    llama_cpp.install_into(tmp_path)
    found = json.loads(infermux("tune", "m", "--config", path, *SMALL).stdout)
    timed = [trial for trial in found["trials"] if not trial["error"]]
    assert {"llamacpp", "openvino"} <= {trial["engine"] for trial in timed}
    best = min(timed, key=lambda trial: trial["first_token_seconds"] + 7 * trial["token_seconds"])
    assert found["winners"] == [best]

    # Whichever won here, the stored choice decides.
    stored = json.loads((file := tmp_path / "state/tuning.json").read_text())
    ((key, winner),) = stored["winners"].items()
    assert winner == {name: best[name] for name in ("engine", "device", "threads")}
    other = {"engine": "openvino", "device": "cpu", "threads": 7}
    file.write_text(json.dumps({"version": 1, "winners": {key: other}}))
    opened = []
    for engine in (LlamaCppEngine, OpenVinoEngine):

        def noting(self, variant, placement, real=engine.open):
            opened.append((self.name, placement.threads == 7))
            return real(self, variant, placement)

        monkeypatch.setattr(engine, "open", noting)
    with run_gateway(path) as gateway:
        for name in ("m", "fixed"):
            text_of(gateway.chat(model=name, max_tokens=1))
    assert opened == [("openvino", True), ("llamacpp", False)]


def convert(source, folder, *options):
    python = assets.export_env() / "python"
    return infermux("convert", source, "--output", folder, "--python", python, *options)


def test_convert_to_openvino_int4(tmp_path):
    tuning = ("--weights", "int4", "--group-size", 64, "--ratio", 0.5, "--sym")
    done = convert(assets.SMOL, made := tmp_path / "ir", "--to", "openvino", *tuning)
    assert done.returncode == 0, done.stderr
    graph = (made / "openvino_model.xml").read_text()
    for name, value in (("mode", "int4_sym"), ("group_size", 64), ("ratio", 0.5)):
        assert f'<{name} value="{value}"' in graph
    with run_gateway({"models": {"m": {"source": str(made), "context": 256}}}) as gateway:
        assert "Paris" in text_of(gateway.chat(QUESTION, temperature=0, max_tokens=12))


def test_convert_another_architecture_to_gguf(tmp_path):
    source, made = assets.tiny_gemma(), tmp_path / "out/gemma.gguf"
    small = convert(source, tmp_path / "small.gguf", "--to", "gguf", "--weights", "int4")
    assert small.returncode == 0, small.stderr
    file_type = gguf.GGUFReader(tmp_path / "small.gguf").fields["general.file_type"].contents()
    assert file_type == gguf.LlamaFileType.MOSTLY_Q4_0
    done = convert(source, made, "--to", "gguf", "--weights", "fp32")
    assert done.returncode == 0, done.stderr
    with run_gateway({"models": {"m": {"source": str(made), "context": 1024}}}) as gateway:
        assert text_of(
            gateway.chat(messages=[{"role": "user", "content": [image_part()]}], max_tokens=2)
        )

"""`run` and `update` with no gateway running, on a real engine and a stand-in for the hub."""

import json
from pathlib import Path

import psutil
import tomli

from tests.assets import llama_cpp
from tests.compatibility.record import write_source
from tests.support import config_file, infermux


def test_a_link_is_run_and_updated_and_its_old_weights_are_deleted(hub, tmp_path):
    def files():
        listed = json.loads(infermux("disk", "--json", env=env).stdout)["files"]
        return {
            Path(one["path"]).resolve() for one in listed if one["kind"] in ("fetched", "converted")
        }

    def run():
        before = set(psutil.Process().children(recursive=True))
        done = infermux("run", "https://huggingface.co/org/tiny", "ab", env=env, input="")
        assert done.returncode == 0, done.stderr
        assert set(psutil.Process().children(recursive=True)) <= before

    write_source(source := hub.root / "org/tiny")
    settings = json.loads((source / "config.json").read_text()) | {"max_position_embeddings": 64}
    (source / "config.json").write_text(json.dumps(settings))
    (source / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    (tmp_path / "home").mkdir()
    llama_cpp.install_into(tmp_path / "home")
    (config := config_file(tmp_path, {})).write_text("[server]\nport = 1\n")
    env = hub.env | {"INFERMUX_CONFIG": str(config)}
    run()
    assert tomli.loads(config.read_text())["models"] == {"tiny": {"source": "org/tiny"}}
    old = files()

    (source / "chat_template.jinja").write_text("{{ messages[-1].content }}b")
    hub.commit("Fix the template")
    run()
    assert files() == old
    hub.fetched.clear()
    done = infermux("update", "--yes", env=env)
    assert (done.returncode, "tiny now uses them" in done.stdout) == (0, True), done.stderr
    assert hub.fetched.count("model.safetensors") == 0
    new = files()
    # The safetensors are the same, and the GGUF is new.
    assert (len(old), len(new), len(old & new)) == (2, 2, 1)
    hub.requests.clear()
    run()
    assert (files(), hub.requests) == (new, [])

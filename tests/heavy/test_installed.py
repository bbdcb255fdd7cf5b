"""Python engines that infermux installs, each in an environment of its own."""

import json
import shutil

import pytest

from tests.assets import formats
from tests.support import QUESTION, config_file, infermux, serving, text_of


@pytest.mark.parametrize(
    ("engine", "model"), [("litert", formats.smol_litertlm), ("executorch", formats.smol_pte)]
)
def test_it_is_installed_and_then_serves_with_no_more_said(tmp_path, engine, model):
    env = {"INFERMUX_HOME": str(tmp_path / "home")}
    config = config_file(tmp_path, {"m": {"source": str(model()), "context": 512}})

    def doctor():
        found = json.loads(infermux("doctor", "--json", "--config", config, env=env).stdout)
        return next(one for one in found if one["subject"] == "model m/default")

    assert f"`infermux engines install {engine}`" in doctor()["detail"]
    assert "It can use cpu" in infermux("engines", "install", engine, env=env).stdout
    assert doctor()["detail"] == f"on {engine}"
    with serving("--config", config, env=env) as (gateway, _):
        assert "Paris" in text_of(gateway.chat(QUESTION, temperature=0, max_tokens=12))
    assert infermux("engines", "remove", engine, env=env).returncode == 0
    assert doctor()["state"] == "broken"
    shutil.rmtree(tmp_path)

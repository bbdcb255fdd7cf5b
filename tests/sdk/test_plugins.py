import re
import sys

import pytest

from infermux.core.errors import ConfigError
from infermux.registry import Plugins
from infermux.testing import ScriptedEngine, run_gateway
from tests import assets
from tests.sdk.support import install
from tests.support import error_of, serving, text_of

GUIDE = (assets.ROOT / "docs/guides/plugin.md").read_text()


@pytest.mark.slow
def test_the_tutorial_installs_serves_and_conforms(tmp_path):
    for content, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", GUIDE, re.DOTALL):
        (tmp_path / name).write_text(content)
    environment = install(tmp_path, tmp_path / "site")
    (tmp_path / "infermux_parrot.py").unlink()
    with serving("--config", tmp_path / "parrot.toml", env=environment) as (gateway, _):
        assert text_of(gateway.chat("who is there")) == "WHO IS THERE "
    output = assets.run(
        sys.executable, "-m", "pytest", "test_parrot.py", cwd=tmp_path, env=environment
    )
    assert int(re.search(r"(\d+) passed", output)[1]) > 15


def test_the_testing_example_runs():
    names = {}
    exec(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)[-1], names)
    assert len(names["engine"].requests) == 1


HOOK = "from infermux.sdk import hookimpl\n@hookimpl\n"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import no_such_library", "no_such_library"),
        ("raise SystemExit(3)", "SystemExit"),
        (HOOK + "def infermux_engine(): pass", "unknown hook"),
        (HOOK + "def infermux_engines(): 1 / 0", "ZeroDivisionError"),
        (HOOK + "def infermux_engines(): return [object()]", "must return instances of sdk.Engine"),
    ],
)
def test_a_broken_plugin_does_not_stop_the_rest(tmp_path, monkeypatch, code, reason):
    (tmp_path / "broken_plugin.py").write_text(code)
    info = tmp_path / "broken-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[infermux]\nbroken = broken_plugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        plugins = Plugins()
        assert reason in plugins.broken["broken"]
        assert {"openvino", "llamacpp", "remote"} <= set(plugins.engines)
        with (
            pytest.raises(ConfigError, match=reason),
            run_gateway({"models": {"m": {"engine": "broken"}}}),
        ):
            pass
    finally:
        sys.modules.pop("broken_plugin", None)


def test_an_unavailable_engine_gives_its_install_command():
    class Absent(ScriptedEngine):
        def unavailable(self):
            return "it needs `pip install absent`."

    with run_gateway({"models": {"m": {"engine": "scripted"}}}, [Absent()]) as gateway:
        assert "pip install absent" in error_of(gateway.chat(), 400, "invalid_model")


@pytest.mark.slow
def test_an_idle_gateway_has_imported_no_engine():
    code = """
import sys
from infermux.testing import run_gateway
with run_gateway({"models": {"m": {"source": "./missing.gguf"}}}) as gateway:
    gateway.http.get("/v1/models")
print([name for name in ("openvino", "llama_cpp", "torch") if name in sys.modules])
"""
    assert assets.run(sys.executable, "-c", code).splitlines()[-1] == "[]"


@pytest.mark.slow
def test_an_idle_gateway_has_imported_no_heavy_library():
    code = "import sys, infermux.http_server, infermux.registry; infermux.registry.Plugins(); "
    code += (
        "print({'numpy', 'PIL', 'av', 'openvino', 'llama_cpp', 'tokenizers'} & set(sys.modules))"
    )
    assert assets.run(sys.executable, "-c", code) == "set()\n"


@pytest.mark.slow
def test_an_openvino_load_does_not_wait_for_ml_dtypes():
    code = "import sys, infermux_plugins.openvino.loading; print('ml_dtypes' in sys.modules)"
    assert assets.run(sys.executable, "-c", code) == "False\n"

"""Installing llama.cpp from a zip in the release's layout, and serving a model on both engines."""

import shutil

import pytest

from tests import assets
from tests.assets import llama_cpp
from tests.support import QUESTION, config_file, serving, text_of

pytestmark = pytest.mark.downloads


def test_the_zip_serves_both_engines_and_nothing_comes_from_the_working_folder(tmp_path):
    archive = tmp_path / f"llama-{llama_cpp.TAG}-bin-win-cpu-x64.zip"
    llama_cpp.pack(archive, llama_cpp.windows_build().iterdir())
    # The binding's source package, as an earlier install would have left it.
    package = tmp_path / "home/cache/converters/llama-cpp-0.3.38"
    source = assets.llama_cpp_source().parent.parent
    shutil.copytree(source, package / source.name, ignore=shutil.ignore_patterns("vendor", ".*"))
    (package / ".whole").touch()
    said = llama_cpp.install_release(archive, tmp_path / "home")
    assert f"llamacpp runs llama.cpp {llama_cpp.TAG} for the CPU" in said
    # Either engine would fail to start if it loaded one of these.
    (folder := tmp_path / "clone").mkdir()
    for library in llama_cpp.windows_build().glob("*.dll"):
        (folder / library.name).write_bytes(b"MZ")
    smol = {"source": assets.smol_gguf(), "context": 256}
    config = config_file(
        tmp_path, {"llamacpp": smol, "llama-server": smol | {"engine": "llama-server"}}
    )
    env = {"INFERMUX_HOME": str(tmp_path / "home")}
    with serving("--config", config, env=env, cwd=folder) as (gateway, _):
        for engine in ("llamacpp", "llama-server"):
            response = gateway.chat(QUESTION, model=engine, temperature=0, max_tokens=8)
            assert "Paris" in text_of(response)
            assert response.headers["x-infermux-engine"] == engine

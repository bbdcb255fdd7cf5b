"""A first run outside the checkout, from a wheel and from git, with none of the extras."""

import json
import shutil
import sys

import pytest

from tests import assets
from tests.assets import llama_cpp
from tests.engines.test_images import draw
from tests.engines.test_multimodal import check_files
from tests.engines.test_retrieval import TEXTS, embed, rerank
from tests.engines.test_speech import TEXT, VOICE, hear, say, words
from tests.support import QUESTION, config_file, openai_client, serving, text_of


def from_wheel(folder):
    assets.run(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=assets.ROOT
    )
    return next(folder.glob("*.whl"))


def from_git(folder):
    """A repository of the working tree, so that changes are tested before they are committed."""
    listed = assets.run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=assets.ROOT)
    for name in listed.split("\0"):
        if (assets.ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(assets.ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "test")):
        assets.run("git", *command, cwd=folder)
    return f"git+{folder.as_uri()}"


def base_install(folder, package):
    programs = folder / "env/bin"
    assets.run(sys.executable, "-m", "venv", programs.parent)
    pins = ("--constraint", assets.ROOT / "constraints.txt")
    target = package(folder / "package")
    assets.run(programs / "pip", "install", "--no-compile", "--only-binary", ":all:", *pins, target)
    return programs


def first_request(model):
    """The body of a first request, as `serve` prints it."""
    return json.dumps({"model": model, "messages": [{"role": "user", "content": QUESTION}]})


def serve_a_gguf_with_no_compiler(programs, homes):
    """PATH has only the environment's own programs: no compiler, and no conda."""
    env = homes | {"PATH": str(programs)}
    archive = llama_cpp.release_archive()
    flags = "--from", archive, "--sha256", llama_cpp.sha256(archive)
    assets.run(programs / "infermux", "engines", "install", "llama-server", *flags, env=env)
    with serving(assets.smol_gguf(), command=[programs / "infermux"], env=env) as (gateway, _):
        response = gateway.chat(QUESTION, temperature=0, max_tokens=12)
    assert "Paris" in text_of(response)
    assert response.headers["x-infermux-engine"] == "llamacpp"


def every_modality(programs, homes):
    """With no torch and no compiler. Only the vision model's GGUF was made beforehand."""
    models = {
        "embedder": {"source": assets.MINILM},
        "reranker": {"source": assets.RERANKER},
        "whisper": {"source": assets.WHISPER},
        "voice": VOICE,
        "painter": {"source": assets.tiny_diffusion_ir()},
        "sees": {"source": assets.smolvlm_gguf(), "context": 1024},
        "reads": {"source": assets.SMOL, "context": 1024},
    }
    config, env = config_file(programs.parent, models), homes | {"PATH": str(programs)}
    with (
        serving("--config", config, command=[programs / "infermux"], env=env) as (gateway, _),
        openai_client(gateway) as client,
    ):
        cat, kitten, rates = embed(gateway, "embedder", ["A cat.", "A kitten.", "Rates rose."])[0]
        assert cat @ kitten > 0.5 > 0.2 > cat @ rates
        assert rerank(gateway, "reranker", TEXTS[:7]).argmax() == 4
        assert words(hear(client, say(client).content).text) == words(TEXT)
        assert draw(gateway, model="painter", seed=1) == draw(gateway, model="painter", seed=1)
        check_files(client)
    assert not list(programs.parent.parent.rglob("torch-*.dist-info"))


@pytest.mark.parametrize("package", [from_wheel, from_git])
def test_a_first_run(tmp_path, package):
    programs = base_install(tmp_path, package)
    homes = {"INFERMUX_HOME": str(tmp_path / "home"), "XDG_CONFIG_HOME": str(tmp_path / "config")}
    with serving(command=[programs / "infermux"], cwd=tmp_path, env=homes) as (gateway, _):
        response = gateway.http.post("/v1/chat/completions", content=first_request("smol"))
    assert "Paris" in text_of(response)
    assert response.headers["x-infermux-engine"] == "openvino"
    if package is from_wheel:
        serve_a_gguf_with_no_compiler(programs, homes)
        every_modality(programs, homes)
    shutil.rmtree(tmp_path)

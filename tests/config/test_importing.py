"""`infermux import`, and what `init` keeps of Ollama's models."""

import json

import pytest
import tomli
from click.testing import CliRunner

from infermux.cli import cli
from infermux.config.load import parse_config
from infermux.core.errors import ConfigError
from infermux.sdk import Capabilities
from infermux.system import OS
from infermux.testing import run_gateway
from tests.support import echo_server, write_gguf

MODELFILE = '''# A comment, with FROM in it
from ./tiny.gguf
PARAMETER temperature 0.2
parameter Stop "<end>"
PARAMETER stop two words
PARAMETER num_ctx 8192
PARAMETER num_predict -1
PARAMETER mirostat 1
ADAPTER lora.gguf
TEMPLATE """{{ .System }}
FROM nowhere
{{ .Prompt }}"""
  SYSTEM """You are "Zo\u00eb".
# Not a comment: ${HOME}"""
MESSAGE user Hello
'''
LLAMA_SWAP = """
healthCheckTimeout: 300
startPort: 9000
apiKeys: ["${env.SWAP_KEY}"]
macros:
  server: >
    /opt/llama-server --port ${PORT}
  full: ${server} --alias ${MODEL_ID}
models:
  qwen2.5:
    cmd: |
      ${full} \\
        # the weights
        -m ./models/q.gguf -c 4096
        --chat-template-kwargs '{"enable_thinking": false}'
    aliases: [gpt-4o]
    ttl: 60
    env: ["CUDA_VISIBLE_DEVICES=0,1"]
    description: Mine
    filters:
      stripParams: top_k
      setParamsByID:
        "${MODEL_ID}:cold": {temperature: 0, grammar: x}
  comfy:
    cmd: docker run --name comfy -p 8188:8188 image
    cmdStop: kill ${PID}
    proxy: http://127.0.0.1:8188
    checkEndpoint: none
  a: {cmd: srv --port 8999, proxy: "http://localhost:8999"}
  b: {cmd: srv --port=8999}
groups:
  always: {persistent: true, members: [comfy]}
hooks: {on_startup: {preload: [gpt-4o]}}
peers:
  box: {proxy: "http://box.lan:8080", models: [far]}
"""
if OS == "windows":
    # Single quotes do not group there.
    LLAMA_SWAP = LLAMA_SWAP.replace('"enable_thinking"', r"\"enable_thinking\"").replace("'", '"')
SAVED = {
    "plain": str.encode,
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.fixture(autouse=True)
def no_other_files(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME", "OLLAMA_MODELS"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def run(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    notes = [
        line.partition(": ")[2] for line in result.stdout.splitlines() if "Not carried" in line
    ]
    return tomli.loads(result.stdout), [note.partition(" (")[0] for note in notes]


def imported(file, text, save=str.encode):
    file.write_bytes(save(text))
    return run("import", file)


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_modelfile(tmp_path, save):
    tables, left = imported(tmp_path / "zoe.Modelfile", MODELFILE, save)
    model = parse_config(tables).models["zoe"]
    (variant,) = model.variants.values()
    assert model.system == 'You are "Zo\u00eb".\n# Not a comment: ${HOME}'
    assert (variant.source, variant.adapter) == (
        str(tmp_path / "tiny.gguf"),
        str(tmp_path / "lora.gguf"),
    )
    assert tables["models"]["zoe"]["defaults"] == {
        "temperature": 0.2,
        "stop": ["<end>", "two words"],
    }
    assert (variant.context, left) == (8192, ["mirostat 1", "template", "messages"])


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_llama_swap_config(tmp_path, save, monkeypatch):
    tables, left = imported(tmp_path / "config.yaml", LLAMA_SWAP, save)
    models = tables["models"]
    assert models["qwen2.5"] == {
        "engine": "command",
        "aliases": ["gpt-4o"],
        "idle_timeout": 60,
        "context": 4096,
        "env": {"CUDA_VISIBLE_DEVICES": "0,1"},
        "preload": True,
        "options": {
            "command": [
                *("/opt/llama-server", "--port", "{port}", "--alias", "qwen2.5"),
                *("-m", str(tmp_path / "models/q.gguf"), "-c", "4096"),
                *("--chat-template-kwargs", '{"enable_thinking": false}'),
            ],
            "forward": ["*"],
            "ready_path": "/health",
            "start_timeout": 300,
        },
    }
    assert models["qwen2.5:cold"] == {"from": "qwen2.5", "defaults": {"temperature": 0}}
    comfy = models["comfy"]
    assert (comfy["pinned"], comfy["idle_timeout"]) == (True, "never")
    assert (comfy["options"]["port"], comfy["options"]["stop_command"]) == (8188, ["kill", "{pid}"])
    assert [models[name]["options"]["command"][-1] for name in "ab"] == ["{port}", "--port={port}"]
    assert models["far"] == {"source": "http://box.lan:8080/v1", "options": {"model": "far"}}
    for word in ("startPort", "groups", "description", "stripParams", "grammar"):
        assert any(word in note for note in left), word
    monkeypatch.setenv("SWAP_KEY", "secret")
    assert parse_config(tables).server.api_keys[0].key == "secret"


@pytest.mark.slow
def test_an_imported_command_is_served(tmp_path):
    command = " ".join(echo_server("${PORT}")["options"]["command"])
    text = json.dumps({"models": {"m": {"cmd": command, "checkEndpoint": "none"}}})
    with run_gateway(imported(tmp_path / "config.yaml", text)[0]) as gateway:
        assert gateway.http.get("/upstream/m/a").json()["path"] == "/a"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("Modelfile", 'FROM a\nSYSTEM """never closed\n', "line 2"),
        ("Modelfile", "SYSTEM hello", "neither"),
        ("a.yaml", "models:\n\ta: 1", "not valid YAML"),
        ("a.yaml", "models: {a: {ttl: 1}}", "models.a: .*cmd"),
        ("a.yaml", "models: {a: {cmd: '${x}'}}", "no macro 'x'"),
        ("a.yaml", "macros: {x: '${x}${x}'}\nmodels: {a: {cmd: '${x}'}}", "themselves"),
        ("a.yaml", "a" * 2**21, "over 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_file(tmp_path, name, text, message):
    with pytest.raises(ConfigError, match=message):
        imported(tmp_path / name, text)


def store(folder, name, **layers):
    """Adds a model to an Ollama store, whose weights are all the same file."""
    listed = [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:w"}]
    write_gguf(folder / "blobs/sha256-w")
    for kind, value in layers.items():
        digest = f"{kind}{len(list(folder.glob('blobs/*')))}"
        text = value if isinstance(value, str) else json.dumps(value)
        (folder / f"blobs/sha256-{digest}").write_text(text)
        listed.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        )
    (manifest := folder / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"layers": listed}))


def test_a_modelfile_is_from_the_config_or_else_from_ollamas_store(tmp_path):
    file, text = tmp_path / "Modelfile.b", "FROM a:latest\nPARAMETER top_k 5\n"
    assert imported(file, text)[1] == ["the weights of a:latest"]
    store(tmp_path, "registry.ollama.ai/library/a/latest", system="Hi.", params={"top_p": 0.5})
    assert run("import", file)[0]["models"]["b"] == {
        "source": str(tmp_path / "blobs/sha256-w"),
        "system": "Hi.",
        "defaults": {"top_p": 0.5, "top_k": 5},
    }
    (tmp_path / "c.toml").write_text('models.a.source = "a/b"')
    tables, left = run("import", file, "--config", tmp_path / "c.toml")
    assert (tables["models"], left) == ({"b": {"from": "a", "defaults": {"top_k": 5}}}, [])


def test_init_keeps_each_of_ollamas_models(tmp_path, monkeypatch):
    async def accept(engine, variant):
        return Capabilities(adapters=dict.fromkeys(variant.adapters))

    monkeypatch.setattr("infermux_plugins.openvino.OpenVinoEngine.inspect", accept)
    monkeypatch.setattr("infermux_plugins.llamacpp.LlamaCppEngine.inspect", accept)
    stop = {"stop": ["<end>"]}
    store(tmp_path, "registry.ollama.ai/library/base/7b", params=stop, template="{{ .Prompt }}")
    store(tmp_path, "registry.ollama.ai/me/Pirate/latest", system="Arr.", params=stop | {"seed": 1})
    store(tmp_path, "hf.co/org/tuned/Q4_K_M", adapter="x", params=stop | {"num_gpu": 3})
    store(tmp_path, "registry.ollama.ai/library/other/latest", params={"top_k": 1, "top_p": 1})
    tables, left = run("init", "--output", "-")
    models = tables["models"]
    assert models["base:7b"] == {"source": str(tmp_path / "blobs/sha256-w"), "defaults": stop}
    assert models["me/Pirate"] == {
        "from": "base:7b",
        "system": "Arr.",
        "defaults": stop | {"seed": 1},
    }
    assert "sha256-adapter" in models["hf.co/org/tuned:Q4_K_M"]["adapter"]
    assert "stop" not in models["other"]["defaults"]
    assert "from" not in models["other"]
    assert left == ["template", "num_gpu 3"]


def test_flags_that_mean_something_else_behind_the_gateway(tmp_path):
    command = "srv --port ${PORT} --model=./m.gguf -c 32768 -np 4 --api-key hunter2"
    text = json.dumps({"models": {"m": {"cmd": command, "concurrencyLimit": 9999}}})
    tables, left = imported(tmp_path / "config.yaml", text)
    (variant,) = parse_config(tables).models["m"].variants.values()
    words = variant.options["command"]
    assert (words[3], words[-1], variant.context) == (
        f"--model={tmp_path / 'm.gguf'}",
        "{key}",
        8192,
    )
    assert left == ["models.m.--api-key", "one model at a time, on every card"]


def projector(path, **encoders):
    return write_gguf(
        path, "clip", **{f"clip.has_{kind}_encoder": has for kind, has in encoders.items()}
    )


def test_each_ability_of_a_llama_swap_model(tmp_path):
    hears = projector(tmp_path / "hears.gguf", audio=True, vision=False)
    text = f"""
models:
  sees: {{cmd: "s ${{PORT}}", capabilities: {{in: [text, image], context: 8192}}}}
  hears: {{cmd: 's ${{PORT}} --mmproj "{hears.as_posix()}"'}}
  embeds: {{cmd: "s ${{PORT}} --embeddings"}}
  ranks: {{cmd: "s ${{PORT}} --embeddings --reranking"}}
"""
    (file := tmp_path / "swap.yaml").write_text(text)
    models = run("import", file)[0]["models"]
    assert {name: (m.get("modalities"), m.get("task")) for name, m in models.items()} == {
        "sees": (["text", "image"], None),
        "hears": (["text", "audio"], None),
        "embeds": (None, "embed"),
        "ranks": (None, "rerank"),
    }
    assert models["sees"]["context"] == 8192


def test_macros_are_read_as_llama_swap_reads_them(tmp_path):
    text = """
macros: {idle: 300, warmth: 0.5, a: on, b: off, c: yes, d: true, e: 12:30, f: 2026-01-02, g: 1.0}
groups: {kept: {persistent: yes, swap: off, members: [m]}}
models:
  m:
    cmd: s ${PORT} ${a} ${b} ${c} ${d} ${e} ${f} ${g}
    ttl: ${idle}
    filters: {setParams: {temperature: "${warmth}"}}
"""
    (file := tmp_path / "swap.yaml").write_text(text)
    model = run("import", file)[0]["models"]["m"]
    assert " ".join(model["options"]["command"][2:]) == "on off yes true 12:30 2026-01-02 1"
    assert (model["idle_timeout"], model["defaults"], model["pinned"]) == (
        300,
        {"temperature": 0.5},
        True,
    )


def test_a_modelfiles_projector_and_numbers_as_go_reads_them(tmp_path):
    write_gguf(tmp_path / "m.gguf")
    sees = projector(tmp_path / "sees.gguf", vision=True)
    parameters = "PARAMETER temperature .5\nPARAMETER top_p 1.\nPARAMETER top_k +40\n"
    (file := tmp_path / "Modelfile").write_text(f"FROM ./m.gguf\nADAPTER ./sees.gguf\n{parameters}")
    (model,) = run("import", file)[0]["models"].values()
    assert (model["projector"], model.get("adapter")) == (str(sees), None)
    assert model["defaults"] == {"temperature": 0.5, "top_p": 1, "top_k": 40}

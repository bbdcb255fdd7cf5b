"""Ollama's own clients against SmolLM2, and our replies beside the real Ollama's."""

import contextlib
import json
import os
import subprocess

import httpx
import ollama
import pytest

from benchmarks import peers
from infermux.testing import run_gateway
from tests import assets
from tests.support import QUESTION, config_file

ASKED = [{"role": "user", "content": QUESTION}]
GREEDY = {"temperature": 0, "num_predict": 8}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
JAVASCRIPT = """
import { Ollama } from "ollama";
const [host, content] = process.argv.slice(1), client = new Ollama({ host });
const asked = { model: "a", options: { temperature: 0, num_predict: 8 } };
let text = "";
const messages = [{ role: "user", content }];
for await (const part of await client.chat({ ...asked, messages, stream: true }))
  text += part.message.content;
console.log(JSON.stringify([
  text,
  (await client.generate({ ...asked, prompt: content })).response,
  (await client.embed({ model: "e", input: ["a", "b"] })).embeddings.length,
  (await client.list()).models[0].name,
  await client.show({ model: "none" }).catch((error) => error.status_code),
]));
"""
LANGCHAIN = """
import json, sys
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
url, question, schema = sys.argv[1:]
asked = dict(base_url=url, model="a", temperature=0, validate_model_on_init=True)
chat = ChatOllama(**asked, num_predict=8)
schema = json.loads(schema) | {"title": "city"}
print(json.dumps([
    "".join(chunk.content for chunk in chat.stream(question)),
    OllamaLLM(**asked, num_predict=8).invoke(question),
    ChatOllama(**asked).with_structured_output(schema).invoke(question),
    chat.invoke(question).usage_metadata["output_tokens"],
    len(OllamaEmbeddings(base_url=url, model="e").embed_query(question)),
]))
"""


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    smol = {"source": assets.smol_gguf(), "context": 2048, "defaults": {"temperature": 0}}
    smol["defaults"]["max_tokens"] = 40
    models = {"a": smol, "e": {"source": assets.minilm_gguf()}}
    file = config_file(tmp_path_factory.mktemp("ollama"), models, snapshots={"disk": 0})
    with run_gateway(file) as running:
        yield running


def output_of(*command, **options):
    env = {"PATH": os.defpath} | options.pop("env", {})
    done = subprocess.run(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_python(gateway):
    with contextlib.closing(ollama.Client(gateway.url, trust_env=False)) as client:
        lines = client.chat("a:latest", ASKED, options=GREEDY, stream=True)
        assert "Paris" in "".join(line.message.content for line in lines)
        assert json.loads(client.generate("a", QUESTION, format=CITY).response) == {"city": "Paris"}
        short, long = client.embed("e", ["word " * 20, "word " * 2000]).embeddings
        assert sum(x * y for x, y in zip(short, long, strict=True)) > 0.3
        assert client.show("a").details.quantization_level == "Q8_0"
        assert client.show("e").capabilities == ["embedding"]
        assert {model.model for model in client.ps().models} == {"a:latest", "e:latest"}


def test_javascript(gateway):
    folder = assets.ollama_js()
    command = assets.node() / "node", "--input-type=module", "-e", JAVASCRIPT, gateway.url, QUESTION
    chat, generated, *rest = json.loads(output_of(*command, cwd=folder))
    assert "Paris" in chat
    assert "Paris" in generated
    assert rest == [2, "a:latest", 404]


def test_langchain(gateway):
    python = assets.langchain() / "python"
    command = python, "-c", LANGCHAIN, gateway.url, QUESTION, json.dumps(CITY)
    chat, generated, structured, tokens, width = json.loads(output_of(*command))
    assert "Paris" in chat
    assert "Paris" in generated
    assert (structured, 0 < tokens <= 8, width) == ({"city": "Paris"}, True, 384)


def test_the_cli(gateway, tmp_path):
    def cli(*arguments):
        env = {"OLLAMA_HOST": gateway.url, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
        return output_of(peers.installed("ollama") / "ollama", *arguments, env=env, cwd=tmp_path)

    assert "a:latest" in cli("list")
    shown = " ".join(cli("show", "a").split())
    assert "architecture llama parameters 134.52M context length 2048" in shown
    assert "Paris" in cli("run", "a", QUESTION)
    assert "100% CPU" in next(line for line in cli("ps").splitlines() if "a:latest" in line)
    cli("stop", "a")
    assert "a:latest" not in cli("ps")
    (tmp_path / "Modelfile").write_text("FROM a\nSYSTEM Be terse.\nPARAMETER top_k 3\n")
    cli("create", "terse"), cli("cp", "terse", "copy"), cli("rm", "terse"), cli("pull", "a")
    assert cli("show", "copy", "--system").strip() == "Be terse."


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [shape(value[0])] if value else []
    return "number" if type(value) in (int, float) else type(value).__name__


SAME = {"model": "a", "options": GREEDY}
# In order, since some depend on what is loaded.
REQUESTS = [
    ("GET", "version", None),
    ("GET", "tags", None),
    ("POST", "generate", {"model": "a"}),
    ("GET", "ps", None),
    ("POST", "chat", {"model": "a", "messages": []}),
    ("POST", "chat", SAME | {"messages": ASKED}),
    ("POST", "chat", SAME | {"messages": ASKED, "stream": False}),
    (
        "POST",
        "chat",
        SAME | {"messages": ASKED, "stream": False, "logprobs": True, "top_logprobs": 2},
    ),
    ("POST", "generate", SAME | {"prompt": QUESTION}),
    ("POST", "generate", SAME | {"prompt": "1, 2,", "raw": True, "stream": False}),
    ("POST", "embed", {"model": "e", "input": ["a", "b"]}),
    ("POST", "embeddings", {"model": "e", "prompt": "a"}),
    ("POST", "show", {"name": "a"}),
    ("POST", "show", {"model": "none"}),
    ("POST", "chat", {"model": "none", "messages": ASKED}),
    ("POST", "chat", {"model": "a", "messages": 7}),
    ("POST", "generate", {"model": "a", "keep_alive": 0}),
    ("POST", "create", {"model": "new", "from": "a", "system": "Hi.", "stream": False}),
    ("POST", "copy", {"source": "new", "destination": "newer"}),
    ("DELETE", "delete", {"model": "newer"}),
    ("DELETE", "delete", {"model": "newer"}),
]


def shapes(http):
    for method, route, body in REQUESTS:
        response = http.request(method, f"/api/{route}", json=body)
        lines = [json.loads(line) for line in response.text.splitlines()]
        if route == "show" and response.is_success:
            # Ollama has no parameters or basename for this model, and we list no tensors.
            lines[0]["model_info"].pop("general.basename", None)
            lines[0].pop("parameters", None), lines[0].pop("tensors", None)
        kind = response.headers.get("content-type", "").partition(";")[0] if lines else None
        yield route, response.status_code, kind, list(map(shape, lines[:1] + lines[-1:]))


def test_replies_have_the_real_ollamas_shapes(gateway, tmp_path):
    program = peers.installed("ollama") / "ollama"

    def serve(folder, port):
        return [program, "serve"], peers.ollama_env(folder, port)

    with (
        peers.started(serve) as server,
        httpx.Client(base_url=server.url, timeout=300, trust_env=False) as http,
    ):
        for name, source in (("a", assets.smol_gguf()), ("e", assets.minilm_gguf())):
            (tmp_path / "Modelfile").write_text(f"FROM {source}\n")
            env = peers.ollama_env(tmp_path, server.url.rpartition(":")[2])
            output_of(program, "create", name, env=env, cwd=tmp_path)
        theirs = list(shapes(http))
    for ours, real in zip(shapes(gateway.http), theirs, strict=True):
        assert ours == real

"""Filling in the middle, /tokenize and /detokenize, beside llama-server's own."""

import pytest

from infermux.testing import run_gateway
from tests import assets
from tests.engines.comparing import CODE
from tests.engines.variants import ENGINES, exact
from tests.support import error_of

# SmolLM2 has no such tokens, so three that it has are renamed.
RENAMED = {
    b"<issue_closed>": b"<|fim_prefix|>",
    b"<jupyter_text>": b"<|fim_suffix|>",
    b"<jupyter_code>": b"<|fim_middle|>",
}
GAP = {"input_prefix": CODE + "def half(x):\n", "input_suffix": "\n# <|fim_middle|>\n"}
MODELS = (*ENGINES, "openvino", "command")


@pytest.fixture(scope="module")
def gateway():
    def make(folder):
        folder.mkdir()
        data = assets.smol_gguf().read_bytes()
        for old, new in RENAMED.items():
            data = data.replace(old, new, 1)
        (folder / "coder.gguf").write_bytes(data)

    source = assets.cached("smol-fim", make) / "coder.gguf"
    models = {engine: exact(engine, source) for engine in ENGINES}
    models["openvino"] = {"engine": "openvino", "source": str(source), "context": 2048}
    command = [str(assets.llama_server()), "-m", str(source), "-c", "2048", "--port", "{port}"]
    models["command"] = {
        "engine": "command",
        "options": {"command": command, "ready_path": "/health"},
    }
    models["plain"] = exact("llamacpp", assets.smol_gguf())
    with run_gateway({"models": models}) as running:
        yield running


def post(gateway, path, **body):
    response = gateway.http.post(path, json=body)
    assert response.is_success, response.text
    return response.json()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("special", [True, False])
def test_tokens_are_llama_servers(gateway, model, special):
    text = "<|im_start|>Gr\u00fc\u00dfe \U0001f9ec"
    asked = {"content": text, "with_pieces": True, "parse_special": special}
    ours = post(gateway, "/tokenize", model=model, **asked)["tokens"]
    theirs = post(gateway, "/upstream/llama-server/tokenize", **asked)["tokens"]
    assert (ours == theirs) if special else (ours[0]["piece"], ours[-3:]) == ("<", theirs[-3:])
    ids = [token["id"] for token in ours]
    assert post(gateway, "/detokenize", model=model, tokens=ids) == {"content": text}


@pytest.mark.parametrize("model", MODELS)
def test_the_prefix_is_cached_between_keystrokes(gateway, model):
    warm = post(gateway, "/infill", model=model, n_predict=0, **GAP)
    assert (warm["content"], warm["tokens_predicted"]) == ("", 0)
    typed = post(gateway, "/infill", model=model, n_predict=2, prompt="    return", **GAP)
    assert typed["timings"]["prompt_n"] < 40 < 200 < typed["tokens_cached"]


def test_every_route_makes_the_prompt_that_llama_server_does(gateway):
    prefix, suffix = "def half(x):\n", "\nprint(half(4))\n"
    gap = {"input_prefix": prefix, "input_suffix": suffix}
    theirs = post(
        gateway, "/upstream/llama-server/infill", n_predict=1, n_probs=1, temperature=0, **gap
    )
    asked = {"model": "llama-server", "prompt": prefix, "suffix": suffix}
    ours = post(gateway, "/v1/completions", max_tokens=1, temperature=0, echo=False, **asked)
    ollama = post(gateway, "/api/generate", stream=False, options={"num_predict": 1}, **asked)
    own = theirs["prompt"][theirs["prompt"].index("<|fim_prefix|>") :]
    assert own == f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"
    tokens = post(gateway, "/tokenize", model="llama-server", content=own)["tokens"]
    assert ours["usage"]["prompt_tokens"] == ollama["prompt_eval_count"] == len(tokens)
    again = post(gateway, "/v1/completions", model="llama-server", prompt=tokens, max_tokens=1)
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == len(tokens) - 1


def test_a_model_says_whether_it_can(gateway):
    coder, plain = (post(gateway, "/api/show", model=name) for name in ("llamacpp", "plain"))
    assert ("insert" in coder["capabilities"], ".Suffix" in coder["template"]) == (True, True)
    assert ("insert" in plain["capabilities"], ".Suffix" in plain["template"]) == (False, False)
    refused = gateway.http.post("/infill", json={"model": "plain", **GAP})
    assert "no tokens for filling" in error_of(refused, 400, "invalid_request")
    refused = gateway.http.post("/detokenize", json={"model": "plain", "tokens": [10**6]})
    assert "has token 1000000" in error_of(refused, 400, "invalid_request")
    refused = gateway.http.post("/detokenize", json={"model": "llama-server", "tokens": [10**6]})
    error_of(refused, 400, "invalid_request")


@pytest.mark.parametrize("model", [*ENGINES, "command"])
def test_the_start_of_another_file_ends_the_middle(gateway, model):
    (token,) = post(gateway, "/tokenize", model=model, content="<file_sep>")["tokens"]
    asked = {"prompt": "a", "suffix": "b", "max_tokens": 5, "logit_bias": {token: 100}}
    (choice,) = post(gateway, "/v1/completions", model=model, **asked)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")

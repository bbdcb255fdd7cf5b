"""A real Ollama behind the gateway."""

import pytest

from benchmarks import peers
from infermux.testing import run_gateway
from tests import assets
from tests.support import QUESTION, error_of, text_of

# Ollama's own default, made small so that a prompt above it is quick.
DEFAULT_WINDOW = 256
TEMPLATE = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
TEMPLATE += "<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("ollama"), peers.installed("ollama") / "ollama"

    def serve(home, port):
        own = {"OLLAMA_CONTEXT_LENGTH": str(DEFAULT_WINDOW)}
        return [program, "serve"], peers.ollama_env(home, port) | own

    with peers.started(serve) as server:
        lines = f"FROM {assets.smol_gguf()}", "PARAMETER num_thread 1", f'TEMPLATE "{TEMPLATE}"'
        (file := folder / "Modelfile").write_text("\n".join(lines))
        env = peers.ollama_env(folder, server.url.rpartition(":")[2])
        assets.run(program, "create", "smol", "-f", file, env=env)
        variant = {"source": f"{server.url}/v1", "context": 1024, "options": {"model": "smol"}}
        with run_gateway({"models": {"m": variant}}) as running:
            yield running


def talk(turns):
    turn = [{"role": "user", "content": "word " * 40}, {"role": "assistant", "content": "Yes."}]
    return [*turn * turns, {"role": "user", "content": QUESTION}]


def test_a_prompt_over_its_default_window_is_read_whole_or_refused(gateway):
    reply = gateway.chat(messages=talk(10), max_tokens=1).raise_for_status().json()
    assert reply["usage"]["prompt_tokens"] > 500 > DEFAULT_WINDOW
    for messages in (talk(30), [{"role": "user", "content": "word " * 2000}]):
        error_of(gateway.chat(messages=messages, max_tokens=1), 400, "context_length_exceeded")


def test_hints_do_not_fail_and_demands_are_met_or_named(gateway):
    greedy = {"temperature": 0, "max_tokens": 12}
    assert "Paris" in text_of(gateway.chat(QUESTION, reasoning_effort="high", **greedy))
    wanted = {"type": "json_schema", "json_schema": {"schema": {"enum": ["Paris"]}}}
    assert text_of(gateway.chat(QUESTION, response_format=wanted, **greedy)).strip() == '"Paris"'
    (choice,) = gateway.chat(QUESTION, top_logprobs=2, **greedy).json()["choices"]
    assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == 2
    assert "logit_bias" in error_of(gateway.chat(logit_bias={"1": 1}), 400, "invalid_request")

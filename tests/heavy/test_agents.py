"""Six real coding agents, started by `infermux launch`, with nothing but loopback to reach."""

from pathlib import Path

import pytest

from infermux.testing import run_gateway
from tests import assets
from tests.heavy.agents import KEY, QUIET, RECIPES, launch
from tests.heavy.namespace import offline
from tests.servers.raw import RawEngine, raw_variant

SECRET = "purple-walrus-42"


@pytest.fixture
def alone(request):
    return offline(request, assets.agents, assets.smol_gguf, assets.llama_cpp_source)


@pytest.mark.parametrize("agent", RECIPES)
def test_a_call_its_result_and_an_answer(agent, tmp_path, alone):
    if not alone:
        return
    (note := tmp_path / "project/note.txt").parent.mkdir()
    note.write_text(SECRET)
    _, tool, key = RECIPES[agent]
    value = f"cat {note}" if agent == "codex" else note

    def gemma(job):
        if SECRET in job.text:
            return f"The note says {SECRET}."
        if f"declaration:{tool}{{" not in job.text:
            return "A title"
        call = f'<|tool_call>call:{tool}{{{key}:<|"|>{value}<|"|>}}<tool_call|><|tool_response>'
        return f"<|channel>thought\nI should read it.<channel|>{call}"

    engine = RawEngine(gemma)
    variant = raw_variant(tmp_path, assets.template("google-gemma-4-31B-it"), context=500_000)
    with run_gateway(
        {"models": {"gemma": variant}, "server": {"api_keys": [KEY]}}, [engine]
    ) as gateway:
        done = launch(gateway, tmp_path, agent, f"What does {note} say?")
    assert f"The note says {SECRET}." in done.stdout
    first, *_, last = (job for job in engine.jobs if f"declaration:{tool}{{" in job.text)
    assert f"response:{tool}{{" in last.text
    assert last.tokens[: len(first.tokens) * 9 // 10] == first.tokens[: len(first.tokens) * 9 // 10]
    assert not [path for path in Path(tmp_path, "home").rglob("*.json") if KEY in path.read_text()]


def test_pi_on_a_real_model(tmp_path, alone):
    if not alone:
        return
    (tmp_path / "project").mkdir()
    variant = {"source": str(assets.smol_gguf()), "defaults": {"temperature": 0.7, "seed": 1}}
    with run_gateway({"models": {"smol": variant}}) as gateway:
        done = launch(gateway, tmp_path, "pi", "What is the capital of France?")
        assert gateway.metric("tokens_total", kind="prompt") > 1000
    assert done.stdout.strip()
    assert "needs a window of" in done.stderr


def test_hermes_finds_the_window_that_is_served(tmp_path, alone):
    """It takes a server that answers /api/tags for Ollama, and then asks in Ollama's way."""
    if not alone:
        return
    script = """
import sys
from agent import model_metadata as m
url = sys.argv[1]
print(m.detect_local_server_type(url), m.get_model_context_length("m", base_url=url))
print(m.query_ollama_num_ctx("m", url))
"""
    variant = raw_variant(tmp_path, "{{ messages }}", context=500_000) | {"context": 77_000}
    with run_gateway({"models": {"m": variant}}, [RawEngine(str)]) as gateway:
        command = assets.hermes() / "python", "-c", script, f"{gateway.url}/v1"
        found = assets.run(*command, env=QUIET | {"HOME": str(tmp_path)})
    assert found.split()[-3:] == ["ollama", "77000", "77000"]

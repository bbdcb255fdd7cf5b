"""What six coding agents really send, and how `infermux launch` sets them up.

recorded/ has each agent's first request and its request after a tool result, with their structure
intact and their prose replaced by filler.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from infermux.cli import cli
from infermux.control_plane.agents import AGENTS, Target
from infermux.core.errors import ConfigError
from infermux.sdk import Capabilities
from tests.api.support import COUNT, HELLO, bearer, events, gemma_call, ok, post, raw_gateway
from tests.support import scripted

RECORDED = Path(__file__).parent / "recorded"
WIDE = Capabilities(features=frozenset({"tools"}), context=2**17)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    config = {"server": {"api_keys": ["dummy"]}}
    with raw_gateway(tmp_path_factory.mktemp("raw"), config=config) as pair:
        yield pair


def recording(agent, turn):
    return json.loads((RECORDED / f"{agent}-{turn}.json").read_text())


def replay(gateway, recorded):
    headers = {k: v for k, v in recorded["headers"].items() if k.lower() != "content-length"}
    response = gateway.http.post(recorded["path"], json=recorded["body"], headers=headers)
    assert response.status_code == 200, response.text
    return list(events(response.text.split("\n")))


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.downloads
def test_a_recorded_turn_is_answered_and_the_next_extends_its_prompt(served, agent):
    gateway, engine = served
    first, second = recording(agent, 1), recording(agent, 2)
    tool = first["body"]["tools"][0]
    name = tool.get("function", tool)["name"]
    engine.write = lambda job: gemma_call(name, "note.txt")
    calling = json.dumps(replay(gateway, first))
    assert f'"name": "{name}"' in calling
    assert "note.txt" in calling
    assert "<|" not in calling
    engine.write = lambda job: "!"
    assert '"!"' in json.dumps(replay(gateway, second))
    before, after = (job.text for job in engine.jobs[-2:])
    assert f"declaration:{name}" in before
    assert "x-anthropic-billing-header" not in before
    # OpenClaw moves its last message to the end of each turn.
    kept = before[: before.rindex("<|turn>user" if agent == "openclaw" else "<|turn>model")]
    assert after.startswith(kept)
    assert "alpha beta gamma" in after[len(kept) :]
    assert engine.jobs[-1].cached >= 0.9 * len(engine.jobs[-2].tokens)


@pytest.mark.downloads
def test_claude_codes_prompts_can_be_counted(served):
    body = recording("claude", 2)["body"]
    counted = served[0].http.post(f"{COUNT}?beta=true", json=body, headers={"x-api-key": "dummy"})
    assert ok(counted)["input_tokens"] > 1000


def printed(gateway, home, *arguments):
    env = {"INFERMUX_HOME": str(home), "INFERMUX_API_KEY": "hunter2"}
    command = ["launch", "--print", "--url", gateway.url, *arguments]
    return CliRunner().invoke(cli, command, env=env, catch_exceptions=False)


@pytest.mark.parametrize("agent", AGENTS)
def test_launch_prints_a_script_that_starts_the_agent(tmp_path, agent):
    config, home = {"server": {"api_keys": ["hunter2"]}}, tmp_path / "it's home"
    with scripted(config=config, variant={"context": 70_000}, capabilities=WIDE) as (
        gateway,
        engine,
    ):
        result = printed(gateway, home, agent, "--", "-p", "two words")
    assert (result.stderr, engine.loads, home.exists()) == ("", [], False)
    assert "hunter2" not in result.stdout
    # A shell function stands in for the agent, and shows all that the agent would be given.
    stand_in = f"{agent}() {{ printf '<%s>' \"$@\"; env; }}\n"
    env = {"PATH": os.defpath, "INFERMUX_API_KEY": "hunter2"}
    script = ["sh", "-e", "-c", stand_in + result.stdout]
    given = subprocess.run(script, env=env, capture_output=True, text=True, check=True).stdout
    files = "".join(path.read_text() for path in home.rglob("*") if path.is_file())
    assert "<-p><two words>" in given
    assert gateway.url in given + files
    assert ("76000" if agent == "claude" else "70000") in given + files
    assert "hunter2" not in files
    assert ("ANTHROPIC_AUTH_TOKEN=hunter2" in given) == (agent == "claude")


def test_launch_warns_of_a_model_that_will_not_do(tmp_path):
    with scripted(capabilities=Capabilities(context=4096)) as (gateway, _):
        warnings = printed(gateway, tmp_path, "Hermes-Agent").stderr
        with pytest.raises(ConfigError, match="Did you mean 'codex'"):
            printed(gateway, tmp_path, "codx")
        with pytest.raises(ConfigError, match="nope"):
            printed(gateway, tmp_path, "pi", "--model", "nope")
    assert "needs a window of 64000 tokens or more, and m has 4096" in warnings
    assert "cannot call tools" in warnings


@pytest.mark.parametrize(
    ("speed", "context", "has_auto_mode", "seconds"),
    [(5000, 131_072, True, 3600), (5000, 32_768, False, 3600), (20, 65_536, False, 13_107)],
)
def test_the_limits_follow_the_window_and_the_speed(
    tmp_path, speed, context, has_auto_mode, seconds
):
    setup = AGENTS["claude"].setup(
        Target("http://g", "m", context, False, tmp_path, tmp_path, speed)
    )
    settings = json.loads(setup.files[tmp_path / "settings.json"])
    assert ("disableAutoMode" not in settings["permissions"]) == (not setup.notes) == has_auto_mode
    assert setup.env["API_TIMEOUT_MS"] == f"{seconds}000"


@pytest.mark.parametrize(
    ("headers", "system", "is_side"),
    [
        ({"x-claude-code-request-class": "auxiliary"}, "Judge it.", True),
        ({"x-claude-code-request-class": "main"}, "Work.", False),
        ({"x-openai-subagent": "guardian"}, "Judge it.", True),
        ({"x-codex-turn-metadata": '{"thread_source":"thread_title"}'}, "Name it.", True),
        ({"x-codex-turn-metadata": '{"thread_source":"user"}'}, "Work.", False),
        ({}, "You are a title generator. Be brief.", True),
    ],
)
@pytest.mark.parametrize("keys", [["a"], ["a", "b"]])
def test_a_side_request_overtakes_only_its_own_key(headers, system, is_side, keys):
    messages = [{"role": "system", "content": system}, *HELLO]
    with scripted("Hi.", config={"server": {"api_keys": keys}}) as (gateway, engine):
        ok(post(gateway, headers=headers | bearer("a"), messages=messages))
    (request,) = engine.requests
    assert (request.is_side_request, request.thinking) == (is_side, False if is_side else None)
    assert request.priority == ("high" if is_side and keys == ["a"] else "normal")

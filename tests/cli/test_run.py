"""`infermux run` beside a running gateway, its chat, short names, and finding a command."""

import stat
import threading

import pytest
import tomli
from msgspec import structs

from infermux.cli import cli
from infermux.config.command_line import named_source
from infermux.core.errors import ConfigError
from infermux.sdk import Capabilities, Device, MemoryEstimate, ReasoningDelta
from infermux.system import OS
from infermux.testing import ScriptedEngine, ScriptedProbe, run_gateway, wait_until
from tests.support import EVERYTHING, config_file, infermux, instances, scripted, write_gguf

SMOLLM3, GPT_OSS = "HuggingFaceTB/SmolLM3-3B", "ggml-org/gpt-oss-20b-GGUF:MXFP4"
on_posix = pytest.mark.skipif(OS == "windows", reason="It needs a pseudo-terminal.")


def gguf_reader():
    able = structs.replace(EVERYTHING, memory=MemoryEstimate(fixed=2**30))
    engine = ScriptedEngine(["Four."], capabilities=able, device_kinds=("cuda", "cpu"))
    engine.formats = ("gguf",)
    return [engine, ScriptedProbe(Device(id="cpu", memory=2**33))]


@pytest.mark.parametrize(
    ("typed", "name", "source"),
    [
        ("smollm3", "smollm3", f"{SMOLLM3}:Q4_K_M"),
        ("SmolLM3:latest", "SmolLM3", f"{SMOLLM3}:Q4_K_M"),
        ("smollm3:3b", "smollm3:3b", f"{SMOLLM3}:Q4_K_M"),
        ("smollm3:Q8_0", "smollm3:Q8_0", f"{SMOLLM3}:Q8_0"),
        ("gpt-oss:20b", "gpt-oss:20b", GPT_OSS),
        ("gpt-oss", "gpt-oss", GPT_OSS),
        ("gemma4:e2b", "gemma4:e2b", "unsloth/gemma-4-E2B-it-GGUF:Q4_K_M"),
        ("org/smollm3", "smollm3", "org/smollm3"),
    ],
)
def test_short_names(typed, name, source):
    assert named_source(typed) == (name, source)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("smolm3", "Did you mean 'smollm3'"),
        ("gpt-oss:7b", "'gpt-oss-20b' or 'gpt-oss-120b'"),
        ("codr", "Did you mean 'coder'"),
        ("x:8b", "Choose from: coder, .*`infermux search x`"),
    ],
)
def test_an_unknown_name_gets_the_nearest(typed, offered):
    with pytest.raises(ConfigError, match=offered):
        named_source(typed, ["coder"])


@pytest.mark.slow
def test_help_groups_every_command_and_a_mistyped_one_gets_a_suggestion():
    shown = infermux("--help").stdout
    assert shown.index("Use a model") < shown.rindex(" run ") < shown.index("Get and keep models")
    assert "Commands" not in shown
    assert all(f" {name} " in shown for name in cli.commands)
    for typed, meant in (("serach", "'search'"), ("ls", "`infermux list`")):
        done = infermux(typed, env={"COLUMNS": "200"})
        assert (done.returncode, meant in done.stderr) == (2, True)


@pytest.mark.slow
def test_run_adds_a_model_to_a_running_gateway_and_list_and_stop_work(hub, tmp_path):
    write_gguf(hub.root / "ggml-org/gpt-oss-20b-GGUF/gpt-oss-20b-MXFP4.gguf")
    (config := tmp_path / "config.toml").write_text("[models]\n")
    with run_gateway(config, plugins := gguf_reader(), installed=False) as gateway:
        url = "--url", gateway.url
        done = infermux("run", "gpt-oss:20b", "What", "is", "2+2?", *url, input="Be brief.")
        assert (done.returncode, done.stdout) == (0, "Four.\n")
        assert plugins[0].requests[0].messages[0].parts[0].text == "What is 2+2?\n\nBe brief."
        assert infermux("run", "gpt-oss-20b", *url, input="Again.").stdout == "Four.\n"
        missing = infermux("run", "org/absent", "Hi", *url, input="")
        assert (missing.returncode, "no such repository" in missing.stderr) == (2, True)
        assert tomli.loads(config.read_text())["models"] == {"gpt-oss:20b": {"source": GPT_OSS}}

        assert "loaded" in infermux("list", *url).stdout
        assert infermux("stop", "gpt-oss:20b", *url).returncode == 0
        assert not instances(gateway)


@pytest.mark.slow
def test_a_gateway_with_no_config_file_serves_a_pasted_link_until_it_stops(hub):
    with run_gateway({}, gguf_reader(), installed=False) as gateway:
        for _ in range(2):
            link = "https://huggingface.co/org/ggufs"
            done = infermux("run", link, "Hi", "--url", gateway.url, input="")
            assert done.stdout == "Four.\n", done.stderr
        assert list(instances(gateway)) == ["ggufs"]


@pytest.mark.slow
def test_a_model_that_does_not_chat_is_named_as_such():
    with scripted(capabilities=Capabilities(operations=frozenset({"embed"}))) as (gateway, _):
        done = infermux("run", "m", "Hi", "--url", gateway.url, input="")
    assert "m does not chat. It can embed." in done.stderr


@pytest.mark.slow
def test_with_no_gateway_and_no_engine_nothing_is_fetched_or_saved(hub, tmp_path):
    write_gguf(hub.root / "org/novel/novel-Q4_K_M.gguf", "smollm3")
    before = (config := config_file(tmp_path, {}, server={"port": 1})).read_text()
    done = infermux("run", "org/novel", "Hi", "--config", config, env=hub.env, input="")
    assert (done.returncode, done.stdout, config.read_text()) == (2, "", before)
    assert "infermux engines install llamacpp" in done.stderr
    assert "--yes" in done.stderr


@on_posix
@pytest.mark.slow
def test_the_chat_edits_lines_keeps_history_and_stops_only_the_reply(tmp_path):
    from tests.cli.terminal import exit_status, on_terminal, wait_for_prompt

    def script(request):
        return ["Once upon\n", threading.Event()] if last(request) == "Story" else ["OK."]

    def last(request):
        return request.messages[-1].parts[0].text

    env = {"INFERMUX_HOME": str(tmp_path)}
    with scripted(script) as (gateway, engine):
        with on_terminal("run", "m", "--url", gateway.url, env=env) as chat:
            # Ctrl-A goes to the line's start, Alt+Enter breaks a line, and the third is a paste.
            for keys in ("ello\x01H", "a\x1b\rb", "\x1b[200~c\nd\x1b[201~", '"""e\rf"""', "Story"):
                wait_for_prompt(chat)
                chat.send(keys + "\r")
            chat.expect_exact("Once upon")
            chat.sendintr()
            assert "The reply was stopped." in wait_for_prompt(chat)
            wait_until(lambda: not engine.active)
            chat.send("Unsent\x03")
            wait_for_prompt(chat)
            chat.send("Next\r")
            wait_for_prompt(chat)
            chat.sendeof()
            assert exit_status(chat) == 0
        assert [*map(last, engine.requests)] == ["Hello", "a\nb", "c\nd", "e\nf", "Story", "Next"]
        assert engine.requests[-1].messages[-2].parts[0].text == "Once upon\n"

        with on_terminal("chat", "--url", gateway.url, env=env) as chat:
            wait_for_prompt(chat)
            # The history is read after the prompt is drawn, which the echo of a key follows.
            chat.send("Q")
            chat.expect_exact("Q")
            chat.send("\x7f\x1b[A\r")
            wait_for_prompt(chat)
        assert last(engine.requests[-1]) == "Next"
        assert len(engine.requests[-1].messages) == 1
    assert stat.S_IMODE((tmp_path / "state/chat-history").stat().st_mode) == 0o700


@on_posix
@pytest.mark.slow
def test_on_a_terminal_markdown_is_rendered_and_nothing_of_it_is_lost():
    from tests.cli.terminal import exit_status, on_terminal, unstyled

    code = [f"line_{number} = {number}" for number in range(60)]
    answer = "A **bold** <div> \x1b]0;title\x07 &#27;[2J\nverse\n\n"
    answer += "```python\n{}\n\nx\n```\n\n- [a](http://b.example)"
    with (
        scripted([ReasoningDelta("Hm."), *answer.format("\n".join(code))]) as (gateway, _),
        on_terminal("run", "m", "Hi", "--url", gateway.url) as chat,
    ):
        assert exit_status(chat) == 0
    assert "\x1b[1mbold\x1b[0m" in chat.before
    assert "\x1b]" not in chat.before
    assert "\x1b[2J" not in chat.before
    shown = unstyled(chat.before)
    assert all(
        part in shown for part in ("Hm.", "<div>", "\nverse", "• a (http://b.example)", *code)
    )


@pytest.mark.slow
def test_a_wildcard_alias_does_not_stand_in_for_a_real_model(hub):
    tables = {
        "models": {"other": {"engine": "scripted", "source": "org/ggufs:Q8_0", "aliases": ["*"]}}
    }
    with run_gateway(tables, gguf_reader(), installed=False) as gateway:
        assert infermux("run", "org/ggufs", "Hi", "--url", gateway.url, input="").returncode == 0
        assert list(instances(gateway)) == ["ggufs"]


@pytest.mark.slow
def test_add_explain_and_ollamas_pull_take_a_short_name(hub, tmp_path):
    write_gguf(hub.root / "ggml-org/gpt-oss-20b-GGUF/gpt-oss-20b-MXFP4.gguf")
    (config := tmp_path / "config.toml").write_text("[server]\nport = 1\n[models]\n")
    with run_gateway(config, gguf_reader(), installed=False) as gateway:
        explained = infermux("explain", "gpt-oss:20b", "--url", gateway.url).stdout
        assert "gpt-oss-20b-MXFP4.gguf" in explained
        for name in ("gpt-oss:20b", "gpt-oss"):
            gateway.http.post("/api/pull", json={"model": name, "stream": False}).raise_for_status()
            assert gateway.chat(model=name).is_success
        assert list(instances(gateway)) == ["gpt-oss:20b"]
    assert infermux("add", "smollm3", "--config", config).returncode == 0
    assert tomli.loads(config.read_text())["models"]["smollm3"] == {"source": f"{SMOLLM3}:Q4_K_M"}

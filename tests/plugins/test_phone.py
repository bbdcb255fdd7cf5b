"""QNN programs on a phone, against a stand-in adb and runner."""

import json
import shutil

import pytest

from infermux.sdk import EngineFailed
from infermux.testing import ScriptedEngine, run_gateway, wait_until
from infermux_plugins.executorch.adb import AdbProbe
from tests.plugins import files
from tests.support import alive, error_of, raw_post, text_of


@pytest.fixture
def variant(tmp_path, phone):
    folder = tmp_path / "my model"
    program = files.write_pte(
        tmp_path / "blob", "QnnBackend", methods=("kv_forward", "prefill_forward")
    )
    files.write_tokenizer(folder)
    (folder / "gemma-4-E2B's.pte").symlink_to(program)
    return {"source": str(folder), "options": phone.options, "context": 32768}


def pushed(phone):
    return [call[-1].rpartition("/")[2] for call in phone.log("calls") if call[2:3] == ["push"]]


@pytest.mark.slow
def test_a_reply_comes_from_the_phone_and_no_text_is_on_a_command_line(phone, variant):
    phone.set(reply="你好 🦙")
    text = "'; touch owned; $(id) `id` <|im_end|>"
    with run_gateway({"models": {"m": variant}}) as gateway:
        response = gateway.chat(text, temperature=0.25, top_k=5)
        assert gateway.http.get("/v1/models/m").json()["context_length"] == 2048
        error_of(gateway.chat("x" * 2048), 400, "context_length_exceeded")
        error_of(gateway.chat(logprobs=True), 400, "invalid_request")
    assert text_of(response) == "你好 🦙"
    assert response.headers["x-infermux-device"] == f"adb:{phone.serial}"
    assert response.headers["x-infermux-left-out"] == "top_k"
    (run,) = phone.log("runs")
    prompt = [files.START, *f"user\n{text}".encode(), files.END, 10, files.START, *b"assistant\n"]
    assert run["tokens"] == prompt
    settings = "decoder_model_version", "seq_len", "temperature", "eval_mode"
    assert [run[name] for name in settings] == ["gemma4", 2048, 0.25, 1]
    reply = response.json()
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert reply["usage"]["total_tokens"] == len(prompt) + 12
    assert "touch" not in json.dumps(phone.log("calls"))
    assert not list(phone.storage.glob("*/reply-*"))


@pytest.mark.slow
def test_caps_stops_and_tools(phone, variant):
    tools = [{"function": {"name": "clock", "parameters": {"type": "object"}}}]
    with run_gateway({"models": {"m": variant}}) as gateway:
        phone.set(reply="One two three.")
        cut = gateway.chat(max_tokens=5).json()
        assert cut["choices"][0]["message"]["content"] == "One t"
        assert (cut["choices"][0]["finish_reason"], cut["usage"]["completion_tokens"]) == (
            "length",
            5,
        )
        assert text_of(gateway.chat(stop=" thr")) == "One two"
        forced = gateway.chat(tools=tools, tool_choice="required")
        assert "cannot force" in error_of(forced, 400, "invalid_request")
        phone.set(reply='<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>')
        (choice,) = gateway.chat(tools=tools).json()["choices"]
        assert choice["message"]["tool_calls"][0]["function"]["name"] == "clock"


@pytest.mark.slow
def test_files_are_pushed_once_and_again_if_they_change(phone, variant):
    def load():
        with run_gateway({"models": {"m": variant}}) as gateway:
            assert text_of(gateway.chat()) == "Hi."
        return [name for name in pushed(phone) if name != "prompt.tokens"]

    first = load()
    assert first == ["qnn_llama_runner", "libQnnHtp.so", "gemma-4-E2B's.pte", "tokenizer.json"]
    assert load() == first
    next(phone.storage.rglob("*.pte")).write_bytes(b"worn out")
    assert load() == [*first, "gemma-4-E2B's.pte"]


@pytest.mark.slow
def test_a_damaged_transfer_is_never_run(phone, variant):
    phone.set(damages=True)
    with run_gateway({"models": {"m": variant}}) as gateway:
        assert "damaged on its way" in error_of(gateway.chat(), 502, "engine_failed")
    assert not phone.log("runs") and not list(phone.storage.rglob("*.pte"))


@pytest.mark.slow
def test_a_disconnect_ends_the_runner_and_a_crash_is_explained(phone, variant):
    with run_gateway({"models": {"m": variant}}) as gateway:
        phone.set(reply="hang")
        with raw_post(gateway, {"messages": [{"role": "user", "content": "Hi"}]}):
            wait_until(lambda: phone.log("runs"))
        wait_until(lambda: not alive(phone.log("runs")[0]["pid"]))
        phone.set(reply="crash")
        assert "QNN context binary" in error_of(gateway.chat(), 502, "engine_failed")
        phone.set(reply="Back.")
        assert text_of(gateway.chat()) == "Back."


@pytest.mark.parametrize(
    "absent", [{"state": ""}, {"state": "unauthorized"}, {"maker": "Mediatek"}]
)
def test_without_a_usable_phone_the_next_variant_serves(phone, variant, absent):
    phone.set(**absent)
    models = {"m": {"variants": [variant, {"engine": "scripted"}]}, "alone": variant}
    with run_gateway({"models": models}, [ScriptedEngine(["Here."])]) as gateway:
        assert text_of(gateway.chat(model="m")) == "Here."
        assert "adb" in error_of(gateway.chat(model="alone"), 503, "no_device")
    assert not pushed(phone)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({}, "needs a runner"),
        ({"runner": "qnn_llama_runner"}, "not the full path"),
        ({"runner": __file__}, "folder of .so files"),
    ],
)
def test_the_runner_must_be_named(variant, options, says):
    with run_gateway({"models": {"m": variant | {"options": options}}}) as gateway:
        assert says in error_of(gateway.chat(), 400, "invalid_model")


@pytest.mark.slow
def test_the_probe(phone, monkeypatch):
    probe = AdbProbe()
    (device,) = probe.probe()
    assert (device.kind, device.name, device.memory) == ("adb", "Phone (SM8450)", 8_192_000_000)
    assert probe.probe() == [device]
    assert sum("shell" in call for call in phone.log("calls")) == 1
    phone.set(state="unauthorized")
    with pytest.raises(EngineFailed, match="allow USB debugging"):
        probe.probe()
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert probe.probe() == []

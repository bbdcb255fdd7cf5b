"""LiteRT-LM's tools, thinking, media, speculation and accelerators, against a stand-in."""

import base64
import contextlib
import json
from pathlib import Path

import pytest

from infermux.sdk import Device, InvalidModel
from infermux.testing import ScriptedProbe, run_gateway, wait_until
from infermux_plugins.litert.info import read_info
from infermux_plugins.litert.schemas import Constraint
from tests.plugins import files
from tests.plugins.support import cached_tokens, second_turn
from tests.support import audio_part, error_of, image_part, raw_post, text_of

# Gemma 4's syntax, with a tool's result read as LiteRT-LM's templates read it.
TEMPLATE = """{{ bos_token }}
{%- if enable_thinking %}<|think|>{% endif %}
{%- for tool in tools %}<|tool>declaration:{{ tool.function.name }}{}<tool|>{% endfor %}
{%- for m in messages %}
{%- if m.role == 'tool' %}
{%- for item in m.content %}<|tool_response>response:{{ item['name'] }}{value:<|"|>
{{- item['response'] }}<|"|>}<tool_response|>{% endfor %}
{%- else %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}{{ '\\n' }}{{ m.content }}
{%- for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}{
{%- for key, value in call.function.arguments.items() %}{{ key }}:<|"|>{{ value }}<|"|>
{%- endfor %}}<tool_call|>{% else %}<turn|>{{ '\\n' }}{% endfor %}
{%- endif %}{% endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model{{ '\\n' }}{% endif %}"""
PIECES = [*((f"<0x{n:02X}>", 6) for n in range(256)), ("<bos>", 3), ("<turn|>", 4), ("<|turn>", 4)]
THOUGHT = files.proto((1, "thought"), (2, "<|channel>thought\n"), (3, "<channel|>"))
SENSES = ("vision_encoder", "audio_encoder_hw")
TOOLS = [{"function": {"name": "weather", "parameters": {"properties": {"city": {}}}}}]


@pytest.fixture
def serve(litert, tmp_path):
    @contextlib.contextmanager
    def serve(parts=(), graphs=None, devices=(), **keys):
        metadata = (7, TEMPLATE), (8, THOUGHT), (4, files.proto((2, 40), (3, 0.95), (4, 0.7)))
        path = tmp_path / "m.litertlm"
        files.write_bundle(path, *metadata, parts=parts, pieces=PIECES, graphs=graphs)
        variant = {"source": str(path), "isolation": "none", **keys}
        variant["devices"] = [device.kind for device in devices] or ["cpu"]
        with run_gateway({"models": {"m": variant}}, [ScriptedProbe(*devices)]) as gateway:
            yield gateway

    return serve


def last_sent(litert):
    return litert.engines[-1].conversations[-1].sent[-1]


def test_a_thought_and_a_call_go_to_the_client_and_the_result_comes_back(serve, litert):
    call = '<|tool_call>call:weather{city:<|"|>Paris<|"|>}<tool_call|>'
    litert.replies.append([("thought", "Look it "), ("thought", "up."), call])
    history = [{"role": "user", "content": "Rain?"}]
    with serve() as gateway:
        (choice,) = gateway.chat(messages=history, tools=TOOLS, reasoning_effort="high").json()[
            "choices"
        ]
        assert last_sent(litert).message["content"][0]["text"].startswith("<|think|><|tool>decl")
        (made,) = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], choice["message"]["reasoning_content"]) == (
            "tool_calls",
            "Look it up.",
        )
        assert json.loads(made["function"]["arguments"]) == {"city": "Paris"}
        history += [
            choice["message"],
            {"role": "tool", "tool_call_id": made["id"], "content": "Dry"},
        ]
        assert text_of(gateway.chat(messages=history, tools=TOOLS)) == "Hello."
    result = '<|tool_response>response:weather{value:<|"|>Dry<|"|>}<tool_response|>'
    assert last_sent(litert).message["content"][0]["text"].endswith(call + result)
    assert litert.engines[0].closed and all(c.closed for c in litert.engines[0].conversations)


def test_media_goes_as_bytes_and_is_read_once(serve, litert):
    words = {"type": "text", "text": "or <start_of_image> <|audio|>"}
    history = [{"role": "user", "content": [audio_part(), words, image_part()]}]
    with serve(SENSES) as gateway:
        first = gateway.chat(messages=history).json()
        text, sound, image = last_sent(litert).message["content"]
        assert "\n<|audio|>or < start_of_image> < |audio|><|image|><turn|>" in text["text"]
        assert base64.b64decode(sound["blob"]).startswith(b"RIFF")
        assert base64.b64decode(image["blob"]).startswith(b"\x89PNG")
        read = 1 + len(litert.engines[0].tokenize(text["text"])) + 2 * litert.MEDIA_TOKENS
        assert first["usage"]["prompt_tokens"] == read

        history += [
            first["choices"][0]["message"],
            {"role": "user", "content": [image_part("blue")]},
        ]
        assert (
            cached_tokens(gateway.chat(messages=history).json()) == first["usage"]["total_tokens"]
        )
        assert [part["type"] for part in last_sent(litert).message["content"]] == ["text", "image"]
        history += [first["choices"][0]["message"], {"role": "user", "content": "And now?"}]
        history[0]["content"][2] = image_part("green")
        assert cached_tokens(gateway.chat(messages=history).json()) == 0


def test_a_text_bundle_refuses_media(serve):
    with serve() as gateway:
        response = gateway.chat(messages=[{"role": "user", "content": [image_part()]}])
        error_of(response, 400, "unsupported_modality")


def test_a_conversation_goes_on_until_its_sampling_changes(serve, litert):
    with serve() as gateway:
        first, second = second_turn(gateway)
        assert cached_tokens(second) == first["usage"]["total_tokens"]
        sent = last_sent(litert).message["content"][0]["text"]
        assert sent == "\n<|turn>user\nAgain, please.<turn|>\n<|turn>model\n"
        text_of(gateway.chat(seed=-1, presence_penalty=0.5))
        error_of(gateway.chat(repetition_penalty=0.5), 400, "invalid_request")
    greedy, sampled = (c.settings.sampler_config for c in litert.engines[0].conversations)
    assert (greedy.top_k, sampled) == (1, litert.SamplerConfig(40, 0.95, 0.7, 2**31 - 1))
    assert last_sent(litert).repetition_penalty_config.presence_penalty == 0.5


def test_a_disconnect_cancels_a_prompt_that_is_being_read(serve, litert):
    litert.replies.append(["hang"])
    with serve() as gateway:
        with raw_post(gateway, {"messages": [{"role": "user", "content": "Hi"}]}):
            wait_until(lambda: not litert.replies)
        wait_until(lambda: litert.engines[0].conversations[0].closed)
        assert text_of(gateway.chat()) == "Hello."


@pytest.mark.parametrize(
    ("parts", "asked", "used"),
    [
        ((), {}, False),
        (("mtp_drafter",), {}, True),
        (("mtp_drafter",), {"speculative": False}, False),
    ],
)
def test_speculation_follows_the_file(serve, litert, parts, asked, used):
    with serve(parts, options=asked) as gateway:
        # Several tokens arrive in each chunk.
        assert gateway.chat().json()["usage"]["completion_tokens"] == len("Hello.") + 1
    assert litert.engines[0].enable_speculative_decoding is used


def test_speculation_without_a_drafter_is_refused(serve):
    with serve(options={"speculative": True}) as gateway:
        assert "no drafter" in error_of(gateway.chat(), 400, "invalid_model")


@pytest.mark.slow
def test_each_part_goes_to_a_backend_that_it_was_built_for(serve, litert):
    card, npu = Device(id="cuda:0", memory=2**33), Device(id="npu:0", memory=2**33, shared=True)
    with serve(SENSES, {"AUDIO": ["cpu"]}, [card]) as gateway:
        assert gateway.chat().headers["x-infermux-device"] == "cuda:0"
    with serve((), {"TEXT": ["npu"]}, [npu], options={"dispatch_libraries": "/opt/npu"}) as gateway:
        assert gateway.chat().headers["x-infermux-device"] == "npu:0"
    gpu, on_npu = litert.engines
    parts = gpu.backend, gpu.vision_backend, gpu.audio_backend
    assert [type(part).__name__ for part in parts] == ["GPU", "GPU", "CPU"]
    assert on_npu.backend == litert.Backend.NPU(litert_dispatch_lib_dir=str(Path("/opt/npu")))
    for devices, says in (([npu], "dispatch_libraries"), ([card], "built for the NPU")):
        with serve((), {"TEXT": ["npu"]}, devices) as gateway:
            assert says in error_of(gateway.chat(), 400, "invalid_model")


def test_a_reply_that_breaks_its_schema_is_an_error(serve, litert):
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "string"}}}
    litert.replies += [['"a\n', 'b"'], ["7"]]
    with serve(("mtp_drafter",)) as gateway:
        assert json.loads(text_of(gateway.chat(response_format=wanted))) == "a\nb"
        assert "schema" in error_of(gateway.chat(response_format=wanted), 502, "engine_failed")
    assert litert.engines[0].conversations[0].settings.enable_speculative_decoding is False


def test_awkward_text_in_a_schema_gets_an_alias():
    cities = {"enum": ["New York", "New_York", "北京"], "description": "Not an alias."}
    schema = {"properties": {"const": cities, "my city": cities}, "required": ["my city"]}
    constraint = Constraint(schema)
    aliased = cities | {"enum": ["New_York_", "New_York", "u5317u4eac"]}
    assert constraint.schema["properties"] == {"const": aliased, "my_city": aliased}
    assert constraint.schema["required"] == ["my_city"]
    restored = constraint.restore('{"const":"New_York","my_city":"u5317u4eac"}')
    assert json.loads(restored) == {"const": "New_York", "my city": "北京"}


def test_a_bundle_that_the_library_cannot_read_is_refused_with_the_reason(litert, tmp_path):
    (path := tmp_path / "m.litertlm").write_bytes(b"no graphs")
    with pytest.raises(InvalidModel, match=r"LiteRT-LM cannot read .* Expecting value"):
        read_info(path)

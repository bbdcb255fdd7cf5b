"""What the hooks promise beyond the example: checked media, detection, and refusals."""

import base64
import json
import sys
from types import SimpleNamespace
from typing import get_args

import msgspec
import pytest

from infermux import sdk
from infermux.registry import Plugins
from infermux.sdk import contract, toolkit
from infermux.testing import ScriptedEngine, run_gateway
from infermux.testing.scripted import ScriptedModel
from tests import assets
from tests.servers import native
from tests.servers.raw import RawEngine, raw_variant
from tests.support import error_of, picture


def plugin(**hooks):
    def hook(items):
        return sdk.hookimpl(lambda: items)

    return type("Plugin", (), {f"infermux_{k}": staticmethod(hook(v)) for k, v in hooks.items()})


def test_the_sdk_is_its_two_parts():
    assert len(contract.__all__) <= 60
    assert sorted(sdk.__all__) == sorted({*contract.__all__, *toolkit.__all__})
    for part in (contract, toolkit):
        assert all(getattr(sdk, name) is getattr(part, name) for name in part.__all__)
    assert not hasattr(sdk, "nothing")


class Page(msgspec.Struct):
    pictures: list[sdk.Media]


class Caption(sdk.Task, frozen=True, kw_only=True):
    pages: dict[str, Page]


def decode_caption(body, *_):
    page = Page([sdk.Media("image", link=link, param="links") for link in body["links"]])
    return sdk.TaskCall(Caption(pages={"first": page}), msgspec.json.encode)


def caption(path="/caption", **changes):
    route = sdk.Endpoint(name="caption", path=path, decode=decode_caption)
    fields = {"name": "caption", "task": Caption, "answer": list, "endpoints": (route,)}
    return sdk.OperationSpec(**fields | changes)


@pytest.fixture
def captioning(monkeypatch):
    """Asks for captions, which `answer` makes of the pictures. With none, there is no method."""
    engine = ScriptedEngine(capabilities=sdk.Capabilities(operations=frozenset({"caption"})))
    config = {"models": {"m": {"engine": "scripted"}}}

    def ask(answer, *links):
        async def method(_, task):
            return answer(task.pages["first"].pictures)

        if answer:
            monkeypatch.setattr(ScriptedModel, "caption", method, raising=False)
        return gateway.http.post("/caption", json={"links": links})

    with run_gateway(config, [engine, plugin(operations=[caption()])]) as gateway:
        yield ask


def test_media_anywhere_in_a_task_reaches_the_engine_as_checked_bytes(captioning):
    def answer(pictures):
        return [[item.link, item.mime, len(item.data) > 0] for item in pictures]

    inline = "data:image/png;base64," + base64.b64encode(picture()).decode()
    assert captioning(answer, inline, inline).json() == [[None, "image/png", True]] * 2
    error_of(captioning(answer, "file:///picture.png"), 400, "media_not_allowed")


def test_an_engine_is_held_to_an_operation_that_it_declares(captioning):
    assert "declares `caption`" in error_of(captioning(None), 400, "invalid_model")
    error_of(captioning(lambda _: "not a list"), 502, "engine_failed")


def test_a_tool_syntax_is_told_from_the_template_and_can_be_forced(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(assets.ROOT / "examples/plugin")
    from infermux_example.syntax import AtSigns

    engine = RawEngine(lambda job: "{}" if job.schema else '@@call first {"n": 1} @@end')
    # Alone, the tags would make it a built-in syntax.
    template = '{# <tool_call> "name": @@call #}{{ messages[-1].content }}'
    config = {"models": {"m": raw_variant(tmp_path, template, 4096)}}
    tools = [{"type": "function", "function": {"name": name}} for name in ("first", "second")]
    with run_gateway(config, [engine, plugin(tool_syntaxes=[AtSigns])]) as gateway:
        replies = [gateway.chat(tools=tools, tool_choice=c).json() for c in ("auto", tools[1])]
    calls = [reply["choices"][0]["message"]["tool_calls"][0]["function"] for reply in replies]
    assert [(c["name"], json.loads(c["arguments"])) for c in calls] == [
        ("first", {"n": 1}),
        ("second", {}),
    ]
    assert engine.jobs[-1].text.endswith("@@call second ")


def named(base, name, **members):
    return type("Named", (base,), {"name": name, **members})


def test_a_dialect_words_the_errors_of_its_own_routes_alone():
    near = sdk.Dialect(name="near", endpoints=caption("/v1/embed").endpoints)
    above = sdk.Dialect(name="above", endpoints=caption("/v1/audio").endpoints)
    plugins = Plugins([plugin(dialects=[near, above])], installed=False)
    paths = ("/v1/embed", "/v1/embed/more", "/v1/embeddings", "/v1/audio/transcriptions")
    assert [plugins.dialect_at(path) for path in paths] == [near, near, None, None]


@pytest.mark.slow
def test_a_syntax_that_no_child_can_import_spares_isolated_engines():
    config = {"models": {"m": {"engine": "native", "isolation": "process"}}}
    with run_gateway(
        config, [native, plugin(tool_syntaxes=[named(sdk.ToolSyntax, "x")])]
    ) as gateway:
        assert gateway.chat(max_tokens=1).status_code == 200


@pytest.mark.parametrize(
    ("hooks", "says"),
    [
        ({"operations": [caption(name="embed")]}, "already has an operation named 'embed'"),
        ({"operations": [caption(name="died")]}, "cannot have a method"),
        ({"operations": [caption(name="sleep")]}, "cannot have a method"),
        ({"operations": [caption(task=dict)]}, "subclass of sdk.Task"),
        ({"tool_syntaxes": [named(sdk.ToolSyntax, "x", signs=("<call>",))]}, "rows of patterns"),
        ({"tool_syntaxes": [named(sdk.ToolSyntax, "x", signs=(("[CALL",),))]}, "unterminated"),
        ({"operations": [caption(task=sdk.Embed)]}, "same type of task"),
        ({"operations": [caption("/v1/messages")]}, "already has a route"),
        ({"operations": [caption("/ui/caption")]}, "the gateway's own"),
        ({"operations": [caption("/administer")]}, "the gateway's own"),
        ({"operations": [caption("/a/{b:str}")]}, "not a plain path"),
        ({"operations": [caption(), caption()]}, "it already has"),
        ({"dialects": [SimpleNamespace()]}, "instances of sdk.Dialect"),
        ({"tool_syntaxes": [named(sdk.ToolSyntax, "hermes")]}, "already has a tool syntax"),
        ({"tool_syntaxes": [sdk.ToolSyntax]}, "with no name"),
        ({"tool_syntaxes": [sdk.ToolSyntax()]}, "subclasses of sdk.ToolSyntax"),
        ({"formats": [named(sdk.WeightsFormat, "gguf")()]}, "already has a format"),
        ({"formats": [sdk.WeightsFormat]}, "instances of sdk.WeightsFormat"),
    ],
)
def test_a_plugin_that_clashes_adds_nothing(tmp_path, monkeypatch, hooks, says):
    monkeypatch.setitem(sys.modules, "clashing", plugin(engines=[ScriptedEngine()], **hooks))
    (info := tmp_path / "clashing-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: clashing\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[infermux]\nclashing = clashing\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugins = Plugins()
    assert says in plugins.broken["clashing"]
    assert "scripted" not in plugins.engines
    assert list(plugins.operations) == list(get_args(sdk.Operation))

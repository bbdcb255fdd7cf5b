"""The registry holds an engine to the declared contract."""

import contextlib
import functools
import inspect

import pytest

from infermux import sdk
from infermux.isolation.engine import Isolated
from infermux.registry import Plugins
from infermux.testing import run_gateway
from tests.assets import ROOT
from tests.support import error_of


class Sound(sdk.Engine):
    name = "sound"

    async def inspect(self, variant):
        return sdk.Capabilities(operations=frozenset({"generate", "embed"}))

    @contextlib.asynccontextmanager
    async def open(self, variant, placement):
        yield sdk.Model()

    @sdk.hookimpl
    def infermux_engines(self):
        return [self]


async def coroutine(self, *arguments):
    return None


async def undecorated(self, variant, placement):
    yield sdk.Model()


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ({"format": ("gguf",)}, "has `format`; did you mean `formats`"),
        ({"device_kind": ("cuda",)}, "did you mean `device_kinds`"),
        ({"count_token": coroutine}, "did you mean `count_tokens`"),
        ({"unavailible": lambda self: None}, "did you mean `unavailable`"),
        ({"name": ""}, "has no `name`"),
        ({"open": sdk.Engine.open}, "has no `open`"),
        ({"formats": "gguf"}, "wrong `formats`: Expected `array`, got `str`"),
        ({"hosting": "process"}, "wrong `hosting`"),
        ({"last_resort": "yes"}, "wrong `last_resort`"),
        ({"libraries": ["torch"]}, "wrong `libraries`"),
        ({"options": dict}, "wrong `options`: it must be a subclass of Struct"),
        ({"inspect": lambda self, variant: None}, r"must be `async def inspect\(self, variant\)`"),
        ({"unavailable": coroutine}, r"must be `def unavailable\(self\)`"),
        ({"unavailable": "no driver"}, r"must be `def unavailable\(self\)`"),
        ({"builds": lambda self: []}, r"must be `def builds\(self, devices\)`"),
        ({"open": undecorated}, "wrong `open`.*asynccontextmanager"),
        ({"open": lambda self, variant, placement: (yield)}, "wrong `open`.*async def"),
        ({"open": coroutine}, "wrong `open`.*asynccontextmanager"),
    ],
)
def test_a_wrong_member_is_refused_by_name(members, said):
    with pytest.raises(TypeError, match=f"its engine Faulty .*{said}"):
        Plugins([type("Faulty", (Sound,), members)()], installed=False)


def test_an_engine_may_have_members_of_its_own():
    members = {"formats": ["gguf"], "format": "its own", "_build": 1, "tokenizer": None}
    assert "sound" in Plugins([type("Own", (Sound,), members)()], installed=False).engines


def test_optional_members_may_be_set_on_the_instance_and_survive_isolation():
    engine, model = Sound(), sdk.Model()
    assert not (engine.can_count_tokens or engine.can_discover or engine.is_installable)
    engine.count_tokens = engine.discover = functools.partial(coroutine, engine)
    engine.builds = lambda devices: []
    model.tokens_written = 3
    Plugins([engine], installed=False)
    isolated = Isolated(engine, "")
    assert (engine.can_discover, isolated.can_count_tokens, isolated.is_installable) == (True,) * 3


def test_a_server_engine_needs_launch_in_place_of_open():
    members = {name: vars(Sound)[name] for name in ("name", "inspect", "infermux_engines")}
    with pytest.raises(TypeError, match="has no `launch`"):
        Plugins([type("Server", (sdk.ServerEngine,), members)()], installed=False)


def test_no_built_in_plugin_is_refused():
    assert Plugins().broken == {}


def serving(engine):
    return run_gateway({"models": {"m": {"engine": "sound"}}}, [engine], installed=True)


def test_a_model_must_subclass_model():
    class Bare(Sound):
        def open(self, variant, placement):
            return contextlib.nullcontext(object())

    with serving(Bare()) as gateway:
        assert "subclass of `sdk.Model`" in error_of(gateway.chat(), 400, "invalid_model")


def test_what_a_model_does_not_override_is_a_clear_error():
    with serving(Sound()) as gateway:
        assert "declares `generate`, but its Model has" in error_of(
            gateway.chat(), 400, "invalid_model"
        )
        tokenized = gateway.http.post("/tokenize", json={"content": "a"})
        assert "does not share its tokenizer" in error_of(tokenized, 400, "invalid_request")
        embedded = gateway.http.post("/v1/embeddings", json={"input": "a"})
        assert "declares `embed`" in error_of(embedded, 400, "invalid_model")


@pytest.mark.parametrize(
    ("found", "said"),
    [
        (None, "It must return `sdk.Capabilities`"),
        (sdk.Capabilities(features=["tools"]), "gave `features` as a list"),
    ],
)
def test_what_inspect_returns_is_checked(found, said):
    class Wrong(Sound):
        async def inspect(self, variant):
            return found

    with serving(Wrong()) as gateway:
        assert said in error_of(gateway.chat(), 400, "invalid_model")


async def yields_text(self, request):
    yield sdk.Started()
    yield "Hello."


@pytest.mark.parametrize(
    ("members", "path", "said"),
    [
        ({"generate": lambda self, request: (yield)}, "chat/completions", "not an async generator"),
        ({"generate": yields_text}, "chat/completions", "such as `TextDelta`"),
        ({"embed": lambda self, task: sdk.Embeddings([[1.0]])}, "embeddings", "embed is not async"),
    ],
)
def test_a_models_method_of_the_wrong_kind_is_named(members, path, said):
    class Wrong(Sound):
        def open(self, variant, placement):
            return contextlib.nullcontext(type("Faulty", (sdk.Model,), members)())

    with serving(Wrong()) as gateway:
        embeds = path == "embeddings"
        reply = gateway.http.post(f"/v1/{path}", json={"input": "a"}) if embeds else gateway.chat()
    assert said in reply.json()["error"]["message"]


def test_an_engine_that_is_passed_as_a_plugin_is_told_that_it_has_no_hook():
    with pytest.raises(TypeError, match=r"has no hooks.*infermux_engines"):
        Plugins([sdk.Engine()], installed=False)


@pytest.mark.parametrize("base", [sdk.Engine, sdk.Model])
def test_every_method_has_a_docstring_and_a_place_in_the_guide(base):
    guide = (ROOT / "docs/reference/plugins.md").read_text()
    methods = inspect.getmembers(base, inspect.isfunction)
    assert len(methods) > 8
    assert [name for name, method in methods if not (method.__doc__ and name in guide)] == []

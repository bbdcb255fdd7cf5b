"""Whatever users can write or rely on is in the docs."""

import re

import msgspec
import pytest
import tomli

from infermux import sdk, testing
from infermux.api.app import create_app
from infermux.cli import cli
from infermux.config import schema
from infermux.config.load import parse_config
from infermux.core.errors import InfermuxError
from infermux.observability.metrics import Metrics
from infermux.registry import Plugins
from infermux.sdk import hookspecs
from tests.assets import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def undocumented(names, *pages):
    text = "".join((ROOT / "docs" / page).read_text() for page in pages)
    names = list(names)
    assert names
    return [name for name in names if not re.search(rf"`[\[-]*{re.escape(name)}[`\]. ]", text)]


def descendants(kind):
    return [kind, *(found for child in kind.__subclasses__() for found in descendants(child))]


def test_config_keys():
    def keys(info):
        if isinstance(info, msgspec.inspect.StructType):
            return [key for f in info.fields for key in (f.encode_name, *keys(f.type))]
        inner = getattr(info, "value_type", None) or getattr(info, "item_type", None)
        return keys(inner) if inner else []

    assert not undocumented(keys(msgspec.inspect.type_info(schema.ConfigFile)), "configuration.md")


def test_engines_and_their_options():
    engines = Plugins().engines
    options = [key for engine in engines.values() for key in engine.options.__struct_fields__]
    assert not undocumented([*engines, *options], "engines.md", "formats.md")


def test_hooks():
    assert not undocumented((n for n in dir(hookspecs) if n.startswith("infermux_")), "plugins.md")


def test_public_names():
    assert not undocumented([*sdk.__all__, *testing.__all__], "sdk.md")


def test_tool_syntaxes_formats_and_operations():
    plugins = Plugins()
    assert not undocumented((syntax.name for syntax in plugins.tool_syntaxes), "tools.md")
    assert not undocumented((each.name for each in plugins.formats), "plugins.md")
    assert not undocumented((f'"{name}"' for name in plugins.operations), "configuration.md")


def test_metrics():
    families = Metrics().registry.collect()
    names = (family.name + ("_total" if family.type == "counter" else "") for family in families)
    assert not undocumented((name for name in names if name.startswith("infermux_")), "api.md")


def test_error_codes():
    assert not undocumented((kind.code for kind in descendants(InfermuxError)), "api.md")


def test_routes():
    routes = create_app(parse_config({}), Plugins()).routes
    assert not undocumented((route.path_format for route in routes), "api.md")


def test_commands():
    assert not undocumented((f"infermux {name}" for name in cli.commands), "configuration.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_example_configs(page, monkeypatch):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for example in re.findall(r"```toml\n(.*?)```", text, re.DOTALL):
        if "[project]" not in example:
            for variable in re.findall(r"\$\{(\w+)", example):
                monkeypatch.setenv(variable, "value")
            assert parse_config(tomli.loads(example))

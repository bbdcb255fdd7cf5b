"""Whatever users can write or rely on is in the docs."""

import functools
import itertools
import re

import msgspec
import pytest
import tomli
from markdown_it import MarkdownIt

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

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def undocumented(names, *pages):
    text = "".join((ROOT / "docs/reference" / page).read_text() for page in pages)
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
    assert not undocumented([*engines, *options], "engines.md", "more-engines.md")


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
    assert not undocumented((name for name in names if name.startswith("infermux_")), "metrics.md")


def test_error_codes():
    assert not undocumented((kind.code for kind in descendants(InfermuxError)), "api.md")


def test_routes():
    routes = create_app(parse_config({}), Plugins()).routes
    assert not undocumented((route.path_format for route in routes), "api.md")


def test_commands():
    assert not undocumented((f"infermux {name}" for name in cli.commands), "commands.md")


def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text())


@functools.cache
def anchors_of(page):
    """The names that GitHub gives to its headings."""
    pairs = itertools.pairwise(parsed(page))
    titles = (title.content for opening, title in pairs if opening.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links_of(page):
    """Each link and image that stays in the repository, as a file and an anchor."""
    tokens = (token for block in parsed(page) for token in block.children or ())
    for link in filter(None, (one.attrGet("href") or one.attrGet("src") for one in tokens)):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in set(links_of(page))
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert not broken


def test_the_manuals_index_has_every_page():
    index = ROOT / "docs/README.md"
    assert set((ROOT / "docs").rglob("*.md")) == {index, *(file for file, _ in links_of(index))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_example_configs(page, monkeypatch):
    text = page.read_text()
    for example in re.findall(r"```toml\n(.*?)```", text, re.DOTALL):
        if "[project]" not in example:
            for variable in re.findall(r"\$\{(\w+)", example):
                monkeypatch.setenv(variable, variable)
            assert parse_config(tomli.loads(example))

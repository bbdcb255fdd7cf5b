"""The rules of the design that import-linter cannot see."""

import ast
import re
import subprocess
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from infermux import sdk
from infermux.api.http.connection import Connection
from tests.assets import ROOT

CORE = {
    path.relative_to(ROOT / "gateway/infermux").as_posix(): path.read_text()
    for path in (ROOT / "gateway/infermux").rglob("*.py")
}


def mentioning(pattern):
    return [name for name, code in CORE.items() if re.search(pattern, code)]


def test_only_system_asks_which_platform_this_is():
    assert {name.split("/")[0] for name in mentioning(r"sys\.platform|os\.name\b")} == {"system"}


@pytest.mark.slow
def test_the_core_asks_no_engine_for_its_class():
    def family(kind):
        return {kind.__name__}.union(*map(family, kind.__subclasses__()))

    kinds = family(sdk.Engine) | family(sdk.Model) | {"Process"}
    assert {"ServerEngine", "Upstream", "Isolated"} <= kinds
    tested = {
        (name, word)
        for name, code in CORE.items()
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
        for word in re.findall(r"\w+", ast.unparse(node.args[1]))
    }
    assert [pair for pair in tested if pair[1] in kinds] == []


def test_the_core_knows_no_engines_own_format():
    assert mentioning(r"(?i)litertlm|\bpte\b|executorch") == []


def test_only_system_asks_about_the_platform():
    found = mentioning(r"sys\.platform|os\.name|start_new_session|_unix_|Unix[A-Z]|posix_|os\.exec")
    assert found
    assert [name for name in found if not name.startswith("system/")] == []


@pytest.mark.parametrize("name", ["gguf", "httpx", "huggingface-hub", "litestar", "uvicorn"])
def test_a_package_whose_internals_are_used_has_an_upper_bound(name):
    (wanted,) = (r for r in map(Requirement, requires("infermux")) if r.name == name)
    assert "<" in {bound.operator for bound in wanted.specifier}


def test_uvicorn_still_has_what_a_connection_overrides():
    overridden = [name for name in vars(Connection) if not name.startswith("_")]
    assert len(overridden) > 5
    assert [name for name in overridden if name not in vars(HttpToolsProtocol)] == []


LEAKY = """
import asyncio, gc
import aiohttp

def test_leaks():
    async def leak():
        cycle = [aiohttp.ClientSession()]
        cycle.append(cycle)
    gc.disable()
    asyncio.run(leak())

def test_innocent():
    gc.collect()
"""


@pytest.mark.slow
def test_a_leak_fails_the_test_that_caused_it(tmp_path):
    (tmp_path / "test_leaky.py").write_text(LEAKY)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-c",
        "pyproject.toml",
        "-p",
        "tests.conftest",
        "-rA",
    ]
    command += ["-p", "no:cacheprovider", tmp_path / "test_leaky.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    assert "Unclosed client session" in output
    assert re.findall(r"^(?:ERROR|FAILED) \S*::(\w+)", output, re.MULTILINE) == ["test_leaks"]

"""The rules of the design that import-linter cannot see."""

import ast
import re
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from infermux.api.http.connection import Connection
from tests.assets import ROOT


def sources(folder):
    root = ROOT / folder
    return {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*.py")}


CORE, PLUGINS = sources("gateway/infermux"), sources("plugins/infermux_plugins")


def nodes_of(code, *kinds):
    return [node for node in ast.walk(ast.parse(code)) if isinstance(node, kinds)]


def calls_to(code, *names):
    return [call for call in nodes_of(code, ast.Call) if ast.unparse(call.func) in names]


def imported_names(code):
    plain = [alias.name for node in nodes_of(code, ast.Import) for alias in node.names]
    return plain + [
        f"{node.module}.{alias.name}"
        for node in nodes_of(code, ast.ImportFrom)
        for alias in node.names
    ]


def asks_about_the_platform(code):
    signs = r"\bsys\.(platform|getwindows)|\bos\.(name|uname|fork|exec)\b|\bos\.exec[lv]|sysconfig"
    signs += r"|start_new_session|_unix_|Unix[A-Z]|posix_"
    return bool(re.search(signs, " ".join([code, *imported_names(code)])))


def _engine_and_model_classes():
    """Read from the source, since a class that no test has imported must count too."""
    classes = [node for code in (CORE | PLUGINS).values() for node in nodes_of(code, ast.ClassDef)]
    family = {"Engine", "Model"}
    while more := {c.name for c in classes if family & set(map(ast.unparse, c.bases))} - family:
        family |= more
    return family | {"Process", "Sleeper", "Discoverer", "Installable", "TokenCounter"}


ENGINE_CLASSES = _engine_and_model_classes()
ENGINE_LIKE = re.compile(r"(engine|model|backend|worker|decoder|loaded|opener)s?(\[.*\])?\)?$")


def asks_for_an_engines_class(code):
    tested = [call.args[1] for call in calls_to(code, "isinstance", "issubclass")]
    tested += [pattern.cls for pattern in nodes_of(code, ast.MatchClass)]
    by_class = ENGINE_CLASSES & {
        word for node in tested for word in re.findall(r"\w+", ast.unparse(node))
    }
    asked = [call.args[0] for call in calls_to(code, "type") if call.args]
    asked += [node.value for node in nodes_of(code, ast.Attribute) if node.attr == "__class__"]
    return bool(by_class) or any(ENGINE_LIKE.search(ast.unparse(node)) for node in asked)


def probes_an_engine(code):
    calls = calls_to(code, "getattr", "hasattr", "vars", "dir")
    return any(ENGINE_LIKE.search(ast.unparse(call.args[0])) for call in calls if call.args)


def reads_an_errors_text(code):
    """Whether it searches or cuts up the cause, the remedy or the message of one of our errors."""
    text = re.compile(r"\b(error|problem|refusal|reason|failure)\.(cause|remedy|message)$")
    searched = [
        node.comparators[0]
        for node in nodes_of(code, ast.Compare)
        if isinstance(node.ops[0], ast.In | ast.NotIn)
    ]
    verbs = "startswith", "endswith", "partition", "rpartition", "split", "find", "removeprefix"
    searched += [node.value for node in nodes_of(code, ast.Attribute) if node.attr in verbs]
    for call in nodes_of(code, ast.Call):
        if ast.unparse(call.func).endswith((".search", ".match", ".fullmatch")):
            searched += call.args
    return any(text.search(ast.unparse(node)) for node in searched)


def knows_an_engines_internals(code):
    libraries = "openvino", "llama_cpp", "vllm", "torch", "transformers", "litert_lm", "onnxruntime"
    imports_one = any(name.startswith(libraries) for name in imported_names(code))
    return imports_one or bool(re.search(r"(?i)litertlm|\bpte\b|executorch", code))


# Each rule, with the only files that may break it, and faults that it must notice.
RULES = {
    asks_about_the_platform: (
        ("system/",),
        [
            "sys.platform == 'win32'",
            "from sys import platform",
            "from os import name",
            "os.uname()",
        ],
    ),
    asks_for_an_engines_class: (
        # An error names a model's class, and version 1 of the stored keys hashed an engine's.
        ("registry/", "core/model.py", "fleet/measurements.py"),
        [
            "isinstance(one, VllmEngine | str)",
            "type(self._engine).__name__ == 'Isolated'",
            "model.__class__ is other",
            "match one:\n case Upstream(): pass",
        ],
    ),
    probes_an_engine: (
        ("registry/",),
        ["getattr(self._backend, 'steps', 0)", "hasattr(models[one], 'x')", "vars(type(engine))"],
    ),
    reads_an_errors_text: (
        (),
        ["'install' in error.remedy", "error.cause.partition(':')", "SIGN.search(error.message)"],
    ),
    knows_an_engines_internals: (
        (),
        ["from openvino import Core", "import llama_cpp", "name.endswith('.litertlm')"],
    ),
}
EACH_RULE = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)


@EACH_RULE
def test_a_rule_notices_its_faults(rule):
    assert [fault for fault in RULES[rule][1] if not rule(fault)] == []


@pytest.mark.slow
@EACH_RULE
def test_the_core_keeps_the_rule(rule):
    assert len(CORE) > 300
    bound = {name: code for name, code in CORE.items() if not name.startswith(RULES[rule][0])}
    assert [name for name, code in bound.items() if rule(code)] == []


@pytest.mark.slow
def test_no_plugin_reads_an_errors_text():
    assert [name for name, code in PLUGINS.items() if reads_an_errors_text(code)] == []


def test_a_package_whose_internals_are_used_has_an_upper_bound():
    """pyproject.toml names those internals in a comment beside the package."""
    lines = re.findall(r'(?m)^    "(.+)",  # .+$', (ROOT / "pyproject.toml").read_text())
    wanted = [Requirement(line) for line in lines if not line.startswith("ignore:")]
    assert {"gguf", "huggingface-hub", "uvicorn"} <= {one.name for one in wanted}
    assert [one.name for one in wanted if "<" not in {b.operator for b in one.specifier}] == []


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

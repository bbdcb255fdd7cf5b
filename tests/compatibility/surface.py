"""What the installed version offers to programs, as JSON, and the part that its docs show."""

import dis
import importlib
import inspect
import re
import typing

import click
import msgspec

from infermux import sdk
from infermux.cli import cli
from infermux.config.schema import ConfigFile
from infermux.core.errors import InfermuxError
from infermux.observability.metrics import Metrics
from infermux.registry import Plugins
from infermux.sdk import hookspecs
from infermux.testing import run_gateway

# Each with its public names, where it has no `__all__`.
MODULES = {
    "infermux.sdk": None,
    "infermux.sdk.hookspecs": [
        "hookimpl",
        *(n for n in vars(hookspecs) if n.startswith("infermux_")),
    ],
    "infermux.testing": None,
    "infermux.testing.conformance": ["GREEDY", "SCHEMA", "STORY", "EngineConformance"],
    "infermux.testing.scripted": ["ScriptedEngine", "ScriptedModel", "ScriptedProbe"],
}
# Their values depend on the operating system.
_BY_SYSTEM = ("DETACHED", "LOOPBACK_INTERFACE", "MAPPED_FILES_CAN_CHANGE", "OS", "UNIX_SOCKETS")
_METHODS = ("__init__", "__call__", "__add__", "__aenter__", "__aexit__")


def _shown(value):
    if isinstance(value, frozenset | set):
        return repr(sorted(value))
    if isinstance(value, msgspec.Struct):
        return type(value).__name__
    return "a function" if callable(value) else re.sub(" at 0x[0-9a-f]+", "", repr(value))


def _signature(function):
    """Each parameter as its kind, its name and, if it has one, its default."""
    return [
        [p.kind.name, p.name, *([] if p.default is p.empty else [_shown(p.default)])]
        for p in inspect.signature(function).parameters.values()
    ]


def _function(function):
    inner = inspect.unwrap(function)
    is_async = inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)
    return {"signature": _signature(function), "async": is_async}


def _class(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("infermux")]
    names = {
        name for base in ours for name in (*vars(base), *vars(base).get("__annotations__", ()))
    }
    members = {}
    for name in sorted(n for n in names if not n.startswith("_") or n in _METHODS):
        value = getattr(kind, name, None)
        if not inspect.isfunction(getattr(value, "__func__", value)):
            members[name] = {}
        elif value.__module__.startswith("infermux"):
            members[name] = _function(value)
    for base in ours:
        if inspect.isfunction(init := vars(base).get("__init__")):
            assigned = (i.argval for i in dis.get_instructions(init) if i.opname == "STORE_ATTR")
            members = {name: {} for name in assigned if not name.startswith("_")} | members
    found = {"members": members}
    if issubclass(kind, msgspec.Struct | tuple):
        found["signature"] = _signature(kind)
    return found


def _value(value):
    if inspect.isclass(value):
        return _class(value)
    if typing.get_origin(value):
        choices = (getattr(choice, "__name__", choice) for choice in typing.get_args(value))
        return {"choices": dict.fromkeys(choices, True)}
    if inspect.isfunction(value):
        return _function(value)
    return {} if callable(value) else {"value": _shown(value)}


def python_names():
    found = {}
    for name, listed in MODULES.items():
        module = importlib.import_module(name)
        names = listed or module.__all__
        found |= {f"{name}.{each}": _value(getattr(module, each)) for each in names}
    return found | {f"infermux.sdk.{name}": {} for name in _BY_SYSTEM if hasattr(sdk, name)}


def documented(names, checkout):
    """Cut `python_names()` down to what the checkout's docs and example plugin show."""
    pages = "".join(page.read_text() for page in sorted(checkout.glob("docs/**/*.md")))
    spans = re.findall(r"```python.*?```|```.*?```|`[^`]+`", pages, re.DOTALL)
    code = " ".join(span for span in spans if not re.match(r"```(?!python)", span))
    code += "".join(file.read_text() for file in sorted(checkout.glob("examples/plugin/**/*.py")))
    words, called = set(re.findall(r"\w+", code)), set(re.findall(r"(\w+)\(", code))

    def shown(name, facts):
        kept = {key: value for key, value in facts.items() if key != "signature" or name in called}
        if "members" in kept:
            members = kept["members"].items()
            kept["members"] = {own: shown(own, inner) for own, inner in members if own in words}
            if name in called and "__init__" in facts["members"]:
                kept["members"]["__init__"] = facts["members"]["__init__"]
        return kept

    last = {name: name.rpartition(".")[2] for name in names}
    return {name: shown(last[name], facts) for name, facts in names.items() if last[name] in words}


def commands():
    def parameter(p):
        choices = dict.fromkeys(getattr(p.type, "choices", ()), True)
        flag = getattr(p, "is_flag", False)
        return {"required": p.required, "flag": flag, "many": p.multiple, "choices": choices}

    def described(command):
        arguments = [p for p in command.params if isinstance(p, click.Argument)]
        options = [p for p in command.params if p not in arguments]
        return {
            "arguments": {str(at): {"count": p.nargs} for at, p in enumerate(arguments)},
            "flags": {flag: parameter(p) for p in options for flag in p.opts},
        }

    def tree(command, *words):
        yield " ".join(words), described(command)
        for name, inner in getattr(command, "commands", {}).items():
            yield from tree(inner, *words, name)

    return dict(tree(cli))


def routes():
    """Each with the fields of its request and of its reply, at any depth."""
    with run_gateway({}) as gateway:
        document = gateway.http.get("/schema").json()

    def fields(node, prefix="", above=()):
        if isinstance(node, list):
            return [name for item in node for name in fields(item, prefix, above)]
        if not isinstance(node, dict) or node.get("$ref") in above:
            return []
        if target := node.get("$ref"):
            found = document["components"]["schemas"][target.rpartition("/")[2]]
            return fields(found, prefix, (*above, target))
        named = [
            name
            for key, inner in node.get("properties", {}).items()
            for name in (prefix + key, *fields(inner, f"{prefix}{key}.", above))
        ]
        return named + fields([v for k, v in node.items() if k != "properties"], prefix, above)

    return {
        f"{method.upper()} {path}": {
            "request": dict.fromkeys(fields(operation.get("requestBody")), True),
            "reply": dict.fromkeys(fields(operation["responses"]), True),
        }
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }


def _keys(info, prefix=""):
    """Each key of a table, with its default."""
    if inner := getattr(info, "value_type", None) or getattr(info, "item_type", None):
        return _keys(inner, f"{prefix}*.")
    found = {}
    for field in getattr(info, "fields", ()):
        plain = field.default is not msgspec.NODEFAULT
        default = "required" if field.required else _shown(field.default) if plain else "empty"
        key = prefix + field.encode_name
        found |= _keys(field.type, f"{key}.") or {key: default}
    return found


def config_keys():
    return _keys(msgspec.inspect.type_info(ConfigFile))


def engines():
    return {
        name: {
            "options": _keys(msgspec.inspect.type_info(engine.options)),
            "formats": dict.fromkeys(engine.formats, True),
        }
        for name, engine in Plugins().engines.items()
    }


def metrics():
    collectors = Metrics().registry._collector_to_names
    return {
        metric._name: {"type": metric._type, "labels": list(metric._labelnames)}
        for metric in collectors
        if hasattr(metric, "_labelnames")
    }


def error_codes():
    def descendants(kind):
        return [kind, *(found for child in kind.__subclasses__() for found in descendants(child))]

    return {kind.code: kind.status for kind in descendants(InfermuxError)}


PARTS = {
    part.__name__: part
    for part in (python_names, commands, routes, config_keys, engines, metrics, error_codes)
}


def broken(then, now, where=""):
    """How `now` fails a program that was written for `then`. Additions break nothing."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [
            problem
            for key, value in then.items()
            for problem in (
                broken(value, now[key], f"{where}/{key}")
                if key in now
                else [f"{where}/{key} is gone"]
            )
        ]
    same = _accepts(then, now) if where.endswith("/signature") else then == now
    return [] if same else [f"{where} was {then}, and is {now}"]


def _accepts(then, now):
    """Whether every call that fitted the signature `then` means the same under `now`."""
    before, after = ([p for p in ps if p[0].startswith("POSITIONAL")] for ps in (then, now))
    if [p[1] for p in before] != [p[1] for p in after[: len(before)]]:
        return False
    old, new = ({p[1]: p for p in parameters} for parameters in (then, now))
    kept = all(name in new and p[2:] in ([], new[name][2:]) for name, p in old.items())
    added = (p for name, p in new.items() if name not in old)
    return kept and all(len(p) == 3 or p[0].startswith("VAR") for p in added)

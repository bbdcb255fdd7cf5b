"""Refusing an engine that misspells or mistypes a member of its contract."""

import difflib
import inspect
import typing
from collections.abc import Callable, Set
from typing import Any

import msgspec

from infermux.core.engine import Engine
from infermux.core.errors import InvalidModel
from infermux.core.model import Model
from infermux.core.variant import Capabilities
from infermux.runtime.process.server import ServerEngine

# How alike two names must be, from 0 to 1, for one to count as a misspelling of the other.
_MIN_SIMILARITY = 0.8


def check_engine(engine: Engine) -> None:
    """Raise a `TypeError` that names the engine and the member, if one breaks the contract."""
    base = ServerEngine if isinstance(engine, ServerEngine) else Engine
    declared = {name: getattr(base, name) for name in dir(base) if not name.startswith("_")}
    inherited = [
        name for name in declared if inspect.getattr_static(engine, name) is declared[name]
    ]
    types = typing.get_type_hints(base)

    def refuse(problem: str) -> typing.NoReturn:
        raise TypeError(f"its engine {type(engine).__name__} {problem}")

    for name in dir(engine):
        if not name.startswith("_") and name not in declared and name not in types:
            for meant in difflib.get_close_matches(name, inherited, 1, _MIN_SIMILARITY):
                refuse(f"has `{name}`; did you mean `{meant}`? If not, name it `_{name}`")
    opener = "launch" if base is ServerEngine and "open" in inherited else "open"
    for name in ("name", "inspect", opener):
        if name in inherited:
            refuse(f"has no `{name}`")
    for name, default in declared.items():
        if name in inherited:
            continue
        if name in types:
            problem = _attribute_problem(getattr(engine, name), types[name])
        else:
            problem = _method_problem(name, getattr(engine, name), default)
        if problem:
            refuse(f"has a wrong `{name}`: {problem}")


def checked_model(engine: Engine, model: object) -> Model:
    """Return what the engine's `open` yielded, if that is a `Model`."""
    if not isinstance(model, Model):
        cause = f"The {engine.name} engine's `open` yielded a {type(model).__name__}."
        raise InvalidModel(cause, "It must yield an instance of a subclass of `sdk.Model`.")
    if inspect.isgeneratorfunction(model.generate) or inspect.iscoroutinefunction(model.generate):
        cause = f"{type(model).__name__}.generate is not an async generator."
        raise InvalidModel(cause, "Make it `async def`, and `yield` each event.")
    return model


def checked_capabilities(engine: Engine, found: object) -> Capabilities:
    """Return what the engine's `inspect` returned, if that is well formed."""
    subject = f"The {engine.name} engine's `inspect`"
    if not isinstance(found, Capabilities):
        cause = f"{subject} returned a {type(found).__name__}."
        raise InvalidModel(cause, "It must return `sdk.Capabilities`.")
    for name in ("operations", "modalities", "features", "forward"):
        if not isinstance(value := getattr(found, name), Set):
            cause = f"{subject} gave `{name}` as a {type(value).__name__}."
            raise InvalidModel(cause, "Make it a frozenset.")
    return found


def _attribute_problem(value: object, declared: Any) -> str | None:
    if typing.get_origin(declared) is type:
        (base,) = typing.get_args(declared)
        is_subclass = isinstance(value, type) and issubclass(value, base)
        return None if is_subclass else f"it must be a subclass of {base.__name__}"
    try:
        msgspec.convert(value, declared)
    except msgspec.ValidationError as error:
        return f"{error}, in {value!r}"
    return None


def _method_problem(name: str, method: Any, declared: Callable[..., object]) -> str | None:
    if not inspect.isfunction(declared):
        return None
    parameters = list(inspect.signature(declared).parameters)
    is_async = inspect.iscoroutinefunction(declared)
    keyword = "async def" if is_async else "def"
    expected = f"it must be `{keyword} {name}({', '.join(parameters)})`"
    try:
        inspect.signature(method).bind(*parameters[1:])
    except TypeError:
        return expected
    kinds = inspect.isasyncgenfunction, inspect.iscoroutinefunction, inspect.isgeneratorfunction
    if name == "open" and any(is_kind(method) for is_kind in kinds):
        return "it must be `async def`, decorated with `@contextlib.asynccontextmanager`"
    if name != "open" and inspect.iscoroutinefunction(inspect.unwrap(method)) != is_async:
        return expected
    return None

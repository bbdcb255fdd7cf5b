"""Checks of a plugin's names, routes, operations and tool syntaxes."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, get_args

from infermux.core.dialect import Endpoint, OperationSpec, Resource
from infermux.core.operations import Operation, Task
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.runtime.process.server import ServerModel

_PLAIN_PATH = re.compile(r"(/\w[\w.:-]*)+", re.ASCII)
# No plugin may take these paths: access control has rules for them, and some need no key.
_RESERVED_PATHS = re.compile(
    r"/admin.*|/(ui|health|ready|metrics|schema|upstream|v1/models)(/.*)?"
    r"|/api/(version|tags|ps|show|pull|create|copy|delete|blobs)"
)


def check_new(kind: str, names: Iterable[str], taken: Collection[str]) -> None:
    for name, count in Counter(names).items():
        if not name:
            raise ValueError(f"it has {kind} with no name")
        if name in taken or count > 1:
            owner = "another plugin" if name in taken else "it"
            raise ValueError(f"{owner} already has {kind} named {name!r}")


def check_paths(endpoints: Iterable[Endpoint], resources: Iterable[Resource]) -> None:
    for path in (endpoint.path for endpoint in endpoints):
        if not _PLAIN_PATH.fullmatch(path) or _RESERVED_PATHS.fullmatch(path):
            raise ValueError(f"{path!r} is not a plain path, or is the gateway's own; use another")
    for path in (resource.path for resource in resources):
        is_plain = _PLAIN_PATH.fullmatch(path.replace("/{id}", "/id", 1))
        if not is_plain or _RESERVED_PATHS.fullmatch(path):
            raise ValueError(f"{path!r} is not a plain path with an {{id}}, or is the gateway's")


def check_syntaxes(syntaxes: Sequence[Any]) -> None:
    if not all(isinstance(each, type) and issubclass(each, ToolSyntax) for each in syntaxes):
        raise TypeError("its infermux_tool_syntaxes must return subclasses of sdk.ToolSyntax")
    # Every model's template is matched against the signs, so a bad pattern would break all models.
    for row in (row for syntax in syntaxes for row in syntax.signs):
        if isinstance(row, str) or not [re.compile(sign) for sign in row]:
            raise TypeError('`signs` must be rows of patterns, as in (("<call>",),)')


def check_operations(added: Sequence[OperationSpec], known: Iterable[OperationSpec]) -> None:
    for operation in (each for each in added if each.name not in get_args(Operation)):
        name = operation.name
        if not name.isidentifier() or hasattr(ServerModel, name):
            raise ValueError(f"a model cannot have a method for {name!r}; rename the operation")
        if not issubclass(operation.task, Task):
            raise TypeError(f"the task of {name!r} must be a subclass of sdk.Task")
    tasks = [operation.task for operation in (*known, *added)]
    if len(set(tasks)) < len(tasks):
        raise ValueError("two operations take the same type of task; give each its own")

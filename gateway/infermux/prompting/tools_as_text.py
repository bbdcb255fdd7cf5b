"""Rewrites a request for a server whose template would leave out its tools or its past calls."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import structs

from infermux.core.request import (
    JsonFormat,
    Message,
    Part,
    Request,
    Text,
    ToolChoice,
    ToolResult,
    ToolUse,
    tool_definition,
)
from infermux.prompting.conversation.declarations import tool_prompt
from infermux.prompting.conversation.history import parse_arguments, result_as_text
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.prompting.schemas import relax_schema


def with_tools_as_text(request: Request, syntax: ToolSyntax) -> Request:
    """Return the request with the generic tool prompt in place of `tools`."""
    messages = list(request.messages)
    if declared := [tool_definition(tool) for tool in request.tools if not tool.deferred]:
        leading = len([*itertools.takewhile(lambda message: message.role == "system", messages)])
        messages.insert(leading, Message("system", (Text(tool_prompt(declared, syntax)),)))
    merged = _merge_roles(messages)
    return structs.replace(request, messages=merged, tools=(), tool_choice=ToolChoice())


def with_calls_as_text(request: Request, syntax: ToolSyntax, *, keeps_tool_role: bool) -> Request:
    """Return the request with its past calls written as text, in the model's syntax.

    Their results become the user's text, unless the template can show a `tool` message.
    """
    keeps_role = keeps_tool_role or syntax.calls_in_text
    messages = tuple(_calls_as_text(request.messages, syntax, keeps_role))
    if messages == request.messages:
        return request
    return structs.replace(request, messages=_merge_roles(messages))


def _merge_roles(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Merge adjacent messages of one role, which many templates without tools refuse."""
    return tuple(
        Message(role, tuple(part for message in group for part in message.parts))
        for role, group in itertools.groupby(messages, lambda message: message.role)
    )


def _calls_as_text(
    messages: tuple[Message, ...], syntax: ToolSyntax, keeps_role: bool
) -> Iterator[Message]:
    names: dict[str, str] = {}
    for message in messages:
        parts: list[Part] = []
        calls = []
        for part in message.parts:
            if isinstance(part, ToolUse):
                names[part.id] = part.name
                calls.append((part.name, parse_arguments(part.arguments)))
            elif isinstance(part, ToolResult) and not keeps_role:
                text = "\n".join(one.text for one in part.parts if isinstance(one, Text))
                parts += [one for one in part.parts if not isinstance(one, Text)]
                parts.append(Text(result_as_text(text, names.get(part.call_id, ""))))
            else:
                parts.append(part)
        parts += [Text(syntax.write_all(calls))] if calls else []
        role = "user" if message.role == "tool" and not keeps_role else message.role
        yield Message(role, tuple(parts), message.name)


def call_format(request: Request) -> JsonFormat | None:
    """Return a format that constrains the reply to a tool call, or to `response_format`.

    The call needs no markers: `Hermes` parses a reply that is only a call's JSON as that call.
    """
    choice, wanted = request.tool_choice, request.response_format
    tools = [tool for tool in request.tools if choice.name in (None, tool.name)]
    forced = choice.mode == "required"
    if choice.mode == "none" or not tools or not (forced or wanted):
        return wanted
    schemas = [tool.parameters if tool.strict else relax_schema(tool.parameters) for tool in tools]
    schemas = [{"type": "object"} | schema for schema in schemas]
    options: list[dict[str, Any]] = [
        {
            "type": "object",
            "properties": {"name": {"const": tool.name}, "arguments": {"$ref": f"#/$defs/s{n}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for n, tool in enumerate(tools)
    ]
    if wanted and not forced:
        options.append({"$ref": f"#/$defs/s{len(schemas)}"})
        schemas.append(wanted.schema)
    moved = {f"s{n}": _rebase_refs(schema, f"#/$defs/s{n}") for n, schema in enumerate(schemas)}
    strict = any(tool.strict for tool in tools) or bool(wanted and wanted.strict)
    return JsonFormat({"anyOf": options, "$defs": moved}, strict=strict)


def _rebase_refs(node: Any, root: str) -> Any:
    """Return a copy of a schema, with its local `$ref`s rebased onto `root`."""
    if isinstance(node, list):
        return [_rebase_refs(item, root) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _rebase_refs(value, root) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = root + reference[1:]
    return moved

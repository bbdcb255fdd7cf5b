"""The generic tool prompt, for a server whose own template would leave tools out."""

import itertools
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from infermux.core.errors import InvalidRequest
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
from infermux.prompting.conversation.history import result_as_text
from infermux.prompting.prompt import parsed_arguments
from infermux.prompting.schemas import relaxed
from infermux.prompting.tool_syntaxes.tool_call_tag import Hermes


def tools_as_text(request: Request) -> Request:
    """The same request with no tools, calls or results, and a reply that `Hermes` can read.

    It blocks.
    """
    messages = list(_as_text(request.messages))
    if declared := [tool_definition(tool) for tool in request.tools if not tool.deferred]:
        leading = len([*itertools.takewhile(lambda message: message.role == "system", messages)])
        messages.insert(leading, Message("system", (Text(tool_prompt(declared, Hermes())),)))
    if messages == list(request.messages) and not request.tools:
        return request
    # Many such templates refuse two turns of one role.
    merged = tuple(
        Message(role, tuple(part for message in group for part in message.parts))
        for role, group in itertools.groupby(messages, lambda message: message.role)
    )
    return structs.replace(
        request,
        messages=merged,
        tools=(),
        tool_choice=ToolChoice(),
        response_format=_format(request),
    )


def _as_text(messages: tuple[Message, ...]) -> Iterator[Message]:
    names: dict[str, str] = {}
    for message in messages:
        parts: list[Part] = []
        for part in message.parts:
            if isinstance(part, ToolUse):
                names[part.id] = part.name
                parts.append(Text(Hermes().write(part.name, parsed_arguments(part.arguments))))
            elif isinstance(part, ToolResult):
                text = "\n".join(one.text for one in part.parts if isinstance(one, Text))
                parts += [one for one in part.parts if not isinstance(one, Text)]
                parts.append(Text(result_as_text(text, names.get(part.call_id, ""))))
            else:
                parts.append(part)
        yield Message(
            "user" if message.role == "tool" else message.role, tuple(parts), message.name
        )


def _format(request: Request) -> JsonFormat | None:
    """A reply that is nothing but a call's JSON is read as that call, so a schema can force one."""
    choice, wanted = request.tool_choice, request.response_format
    tools = [tool for tool in request.tools if choice.name in (None, tool.name)]
    forced = choice.mode == "required"
    if choice.mode == "none" or not tools:
        return wanted
    if not (forced or wanted):
        if any(tool.strict for tool in tools):
            raise InvalidRequest(
                "This model's template has no tools, so `strict` holds only for a forced call.",
                "Set `tool_choice` to `required`, leave `strict` out, or use the llamacpp engine.",
                param="tools",
            )
        return None
    schemas = [tool.parameters if tool.strict else relaxed(tool.parameters) for tool in tools]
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
    moved = {f"s{n}": _moved(schema, f"#/$defs/s{n}") for n, schema in enumerate(schemas)}
    strict = any(tool.strict for tool in tools) or bool(wanted and wanted.strict)
    return JsonFormat({"anyOf": options, "$defs": moved}, strict=strict)


def _moved(node: Any, root: str) -> Any:
    if isinstance(node, list):
        return [_moved(item, root) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _moved(value, root) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = root + reference[1:]
    return moved

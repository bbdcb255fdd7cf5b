"""MiniMax M3: arguments are elements, nested to any depth, with a token before every tag."""

import re
from collections.abc import Mapping
from typing import ClassVar

from infermux.prompting.parsing.arguments import SchemaView, encode_unquoted, json_object
from infermux.prompting.parsing.calls import object_follows, read_name, read_object
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Malformed, Read, Scanner
from infermux.prompting.parsing.syntax import ToolSyntax
from infermux.prompting.parsing.values import MAX_DEPTH

_TOKEN = "]<]minimax[>["
_CALLS, _CALLS_END = f"{_TOKEN}<tool_call>", f"{_TOKEN}</tool_call>"
_INVOKE, _INVOKE_END = f'{_TOKEN}<invoke name="', f"{_TOKEN}</invoke>"
_TAG = re.compile(r"[^<>\n]*")
# The name and the JSON text of each child of an element.
_Children = list[tuple[str, str]]


class MiniMaxM3(ToolSyntax):
    name = "minimax-m3"
    signs = ((re.escape(_TOKEN),),)
    thoughts: ClassVar[Mapping[str, str]] = {"<mm:think>": "</mm:think>"}
    thought_end = "</mm:think>"
    openers = (_CALLS, _INVOKE)
    trailers = (_CALLS_END,)
    inner = (_TOKEN,)
    ends = ("[e~[",)

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        if opener == _CALLS:
            yield from s.expect(_INVOKE)
        name = yield from read_name(s)
        yield from s.expect('">')
        if (yield from object_follows(s)):
            arguments = yield from read_object(s)
            yield from self.require_close(s, _INVOKE_END)
        else:
            _, children = yield from _read_element(s, "invoke", self.schema(name), 0)
            arguments = _encode_object(children)
        return [ParsedCall(name, arguments)]

    def opening(self, name: str | None, after: str) -> str:
        lead = "" if after.rstrip().endswith(_INVOKE_END) else f"{_CALLS}\n"
        return lead + _INVOKE + (f'{name}">' if name else "")

    def closing(self) -> str:
        return f"{_INVOKE_END}\n{_CALLS_END}"


def _read_element(
    s: Scanner, tag: str, schema: SchemaView, depth: int
) -> Read[tuple[str, _Children]]:
    """Read an element through its closing tag, and return its text and its children."""
    children: _Children = []
    while depth < MAX_DEPTH:
        start = s.offset
        if not (yield from s.until(f"{_TOKEN}<")):
            break
        text = s.since(start, s.offset - len(_TOKEN) - 1)
        name = yield from s.run(_TAG)
        yield from s.expect(">")
        closes = name == f"/{tag}"
        if text.strip() and (children or not closes or not depth):
            break
        if closes:
            return text, children
        if name.startswith("/"):
            break
        listed = name == "item" and "array" in schema.types()
        inner = schema.item() if listed else schema.member(name)
        inner_text, inner_children = yield from _read_element(s, name, inner, depth + 1)
        children.append((name, _encode_element(inner_text, inner_children, inner)))
    raise Malformed


def _encode_element(text: str, children: _Children, schema: SchemaView) -> str:
    types = schema.types()
    if not children and (text.strip() or "string" in types or not {"array", "object"} & {*types}):
        return encode_unquoted(text, schema)
    if all(name == "item" for name, _ in children) and ("array" in types or "object" not in types):
        return f"[{', '.join(value for _, value in children)}]"
    return _encode_object(children)


def _encode_object(children: _Children) -> str:
    if len(members := dict(children)) < len(set(children)):
        raise Malformed
    return json_object(members)

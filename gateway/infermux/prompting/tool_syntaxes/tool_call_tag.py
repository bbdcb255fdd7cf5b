"""The three families that put a call in `<tool_call>`: Hermes, Qwen's XML and GLM."""

import re

from infermux.prompting.parsing.calls import (
    Header,
    TagReader,
    envelope_opening,
    object_follows,
    read_envelopes,
    read_name,
    read_object,
    spellings,
)
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Malformed, Read, Scanner
from infermux.prompting.parsing.syntax import ToolSyntax

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_RESULT = ("<tool_response>", "</tool_response>")
_KEY = re.compile(r"[^<>\n]*")


def _qwen_header(s: Scanner) -> Read[Header]:
    key = yield from s.run(_KEY)
    if not (yield from s.take(">")):
        raise Malformed
    return Header(key)


def _glm_header(s: Scanner) -> Read[Header]:
    key = yield from s.run(_KEY)
    yield from s.expect("</arg_key>")
    yield from s.expect("<arg_value>")
    return Header(key)


_QWEN = TagReader("<parameter=", _qwen_header, "</parameter>", padded=True, call_end="</function>")
_GLM = TagReader("<arg_key>", _glm_header, "</arg_value>", call_end=_CLOSE)


class Hermes(ToolSyntax):
    """`<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`. It reads Qwen's XML too."""

    name = "hermes"
    signs: tuple[tuple[str, ...], ...] = ((_OPEN, r'"name\\?":', r"(?s)\A(?!.*<tool_calls>)"),)
    openers: tuple[str, ...] = (_OPEN,)
    json_closer = _CLOSE
    inner: tuple[str, ...] = (_CLOSE, *_RESULT)
    ends: tuple[str, ...] = ("<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<|eot_id|>")

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        first = yield from s.expect("{", "[", "<function=")
        if first == "<function=":
            return [(yield from self._read_function(s, (yield from read_name(s))))]
        calls = yield from read_envelopes(s, first)
        # Small models lose count of their braces.
        yield from s.accept("}")
        yield from self.require_close(s, _CLOSE)
        return calls

    def _read_function(self, s: Scanner, name: str, wrapped: bool = True) -> Read[ParsedCall]:
        def finish() -> Read[bool]:
            if not (yield from s.take(*spellings("</function>"))):
                return bool((yield from s.take(*spellings(_CLOSE))))
            return (yield from self.close(s, _CLOSE)) or not wrapped

        yield from s.expect(">")
        if not (yield from object_follows(s)):
            return ParsedCall(name, (yield from _QWEN.read(s, self.schema(name), finish)))
        arguments = yield from read_object(s)
        yield from s.accept(*spellings("</function>"))
        yield from self.require_close(s, _CLOSE)
        return ParsedCall(name, arguments)

    def opening(self, name: str | None, after: str) -> str:
        return f"{_new_line(after)}{_OPEN}\n{envelope_opening(name, 'arguments')}"

    def closing(self) -> str:
        return f"}}\n{_CLOSE}"


class QwenXml(Hermes):
    """`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`."""

    name = "qwen-xml"
    signs = ((_OPEN, "<function=", "<parameter="),)
    openers = (_OPEN, "<function=")
    inner = (*Hermes.inner, "</function>", _QWEN.start, _QWEN.end)

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        if opener == _OPEN:
            return (yield from super().read_calls(s, opener))
        # Qwen3-Coder often leaves out the outer tag.
        if (name := (yield from read_name(s))) not in self.tools:
            raise Malformed
        return [(yield from self._read_function(s, name, wrapped=False))]

    def opening(self, name: str | None, after: str) -> str:
        return f"{_new_line(after)}{_OPEN}\n<function=" + (f"{name}>\n" if name else "")

    def closing(self) -> str:
        return f"\n</function>\n{_CLOSE}"


class Glm(Hermes):
    """`<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`."""

    name = "glm"
    signs = ((_OPEN, "<arg_key>"),)
    thought_end = "</think>"
    inner = (*Hermes.inner, _GLM.start, "</arg_key>", "<arg_value>", _GLM.end)
    stops = ("<|observation|>", "<|user|>")
    ends = ("<|endoftext|>", "<|role_end|>", "</assistant>")

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        if (yield from object_follows(s)):
            return (yield from super().read_calls(s, opener))
        name = yield from read_name(s)
        if not (yield from object_follows(s)):
            read = _GLM.read(s, self.schema(name), lambda: s.take(*spellings(_CLOSE)))
            return [ParsedCall(name, (yield from read))]
        arguments = yield from read_object(s)
        yield from self.require_close(s, _CLOSE)
        return [ParsedCall(name, arguments)]

    def opening(self, name: str | None, after: str) -> str:
        return _OPEN + (f"{name}\n" if name else "")

    def closing(self) -> str:
        return _CLOSE


def _new_line(after: str) -> str:
    return "\n" if after and not after.endswith("\n") else ""

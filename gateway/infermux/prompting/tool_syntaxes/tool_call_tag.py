"""The three families that put a call in `<tool_call>`: Hermes, Qwen's XML and GLM."""

import re

from infermux.prompting.parsing.calls import (
    Header,
    Tagged,
    envelope_opening,
    read_envelopes,
    read_name,
    read_object,
    spellings,
)
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Malformed, Read, Scanner
from infermux.prompting.parsing.syntax import ToolSyntax

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_RESULT = ("<tool_response>", "</tool_response>")
_KEY = re.compile(r"[^<>\n]*")


def _qwen_header(s: Scanner) -> Read[Header]:
    key = yield from s.run(_KEY)
    if not (yield from s.take(">")):
        raise Malformed
    return key, None


def _glm_header(s: Scanner) -> Read[Header]:
    key = yield from s.run(_KEY)
    yield from s.expect("</arg_key>")
    yield from s.expect("<arg_value>")
    return key, None


_QWEN = Tagged("<parameter=", _qwen_header, "</parameter>", padded=True, call_end="</function>")
_GLM = Tagged("<arg_key>", _glm_header, "</arg_value>", call_end=CLOSE)


class Hermes(ToolSyntax):
    """`<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`. It reads Qwen's XML too."""

    name = "hermes"
    signs: tuple[tuple[str, ...], ...] = ((OPEN, r'"name\\?":', r"(?s)\A(?!.*<tool_calls>)"),)
    openers: tuple[str, ...] = (OPEN,)
    inner: tuple[str, ...] = (CLOSE, *_RESULT)
    ends: tuple[str, ...] = ("<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<|eot_id|>")

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        first = yield from s.expect("{", "[", "<function=")
        if first == "<function=":
            return [(yield from self._function(s, (yield from read_name(s))))]
        calls = yield from read_envelopes(s, first)
        # Small models lose count of their braces.
        yield from s.accept("}")
        yield from self.require_close(s, CLOSE)
        return calls

    def _function(self, s: Scanner, name: str, wrapped: bool = True) -> Read[ParsedCall]:
        def finish() -> Read[bool]:
            if not (yield from s.take(*spellings("</function>"))):
                return bool((yield from s.take(*spellings(CLOSE))))
            return (yield from self.close(s, CLOSE)) or not wrapped

        yield from s.expect(">")
        yield from s.space()
        if not (yield from s.peek("{")):
            return ParsedCall(name, (yield from _QWEN.read(s, self.schema(name), finish)))
        arguments = yield from read_object(s)
        yield from s.accept(*spellings("</function>"))
        yield from self.require_close(s, CLOSE)
        return ParsedCall(name, arguments)

    def opening(self, name: str | None, after: str) -> str:
        return f"{_new_line(after)}{OPEN}\n{envelope_opening(name, 'arguments')}"

    def closing(self) -> str:
        return f"}}\n{CLOSE}"


class QwenXml(Hermes):
    """`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`."""

    name = "qwen-xml"
    signs = ((OPEN, "<function=", "<parameter="),)
    openers = (OPEN, "<function=")
    inner = (*Hermes.inner, "</function>", _QWEN.start, _QWEN.end)

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        if opener == OPEN:
            return (yield from super().read_calls(s, opener))
        # Qwen3-Coder often leaves out the outer tag.
        if (name := (yield from read_name(s))) not in self.tools:
            raise Malformed
        return [(yield from self._function(s, name, wrapped=False))]

    def opening(self, name: str | None, after: str) -> str:
        return f"{_new_line(after)}{OPEN}\n<function=" + (f"{name}>\n" if name else "")

    def closing(self) -> str:
        return f"\n</function>\n{CLOSE}"


class Glm(Hermes):
    """`<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`."""

    name = "glm"
    signs = ((OPEN, "<arg_key>"),)
    thought_end = "</think>"
    inner = (*Hermes.inner, _GLM.start, "</arg_key>", "<arg_value>", _GLM.end)
    stops = ("<|observation|>", "<|user|>")
    ends = ("<|endoftext|>", "<|role_end|>", "</assistant>")

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        def finish() -> Read[bool]:
            return bool((yield from s.take(*spellings(CLOSE))))

        yield from s.space()
        if (yield from s.peek("{")):
            return (yield from super().read_calls(s, opener))
        name = yield from read_name(s)
        yield from s.space()
        if not (yield from s.peek("{")):
            return [ParsedCall(name, (yield from _GLM.read(s, self.schema(name), finish)))]
        arguments = yield from read_object(s)
        yield from self.require_close(s, CLOSE)
        return [ParsedCall(name, arguments)]

    def opening(self, name: str | None, after: str) -> str:
        return OPEN + (f"{name}\n" if name else "")

    def closing(self) -> str:
        return CLOSE


def _new_line(after: str) -> str:
    return "\n" if after and not after.endswith("\n") else ""

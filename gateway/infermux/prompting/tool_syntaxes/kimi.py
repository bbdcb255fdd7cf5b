"""Kimi: JSON between special tokens (K2), or elements made of `<|open|>` and `<|close|>` (K3)."""

import re
from collections.abc import Mapping
from typing import ClassVar

from infermux.prompting.parsing.calls import Header, TagReader, read_name, read_object
from infermux.prompting.parsing.reply import ParsedCall
from infermux.prompting.parsing.scanner import Malformed, Read, Scanner
from infermux.prompting.parsing.syntax import ToolSyntax

_SECTION, _SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL, _CALL_END = "<|tool_call_begin|>", "<|tool_call_end|>"
_ARGUMENTS = "<|tool_call_argument_begin|>"
_ELEMENT = '<|open|>call tool="'
_JSON = '<|open|>json type="object"<|sep|>'
_ATTRIBUTE = re.compile(r'[^"<\n]*')
_INDEX = re.compile(r":[0-9]{1,9}\Z")


def _open(element: str) -> str:
    return f"<|open|>{element}<|sep|>"


def _close(element: str) -> str:
    return f"<|close|>{element}<|sep|>"


def _read_attribute(s: Scanner) -> Read[str]:
    text = yield from s.run(_ATTRIBUTE)
    yield from s.expect('"')
    return text.replace("&quot;", '"').replace("&amp;", "&")


def _read_header(s: Scanner) -> Read[Header]:
    key = yield from _read_attribute(s)
    kind = (yield from _read_attribute(s)) if (yield from s.accept('type="')) else None
    yield from s.expect("<|sep|>")
    return Header(key, kind == "string" if kind else None)


_TAGGED = TagReader('<|open|>argument key="', _read_header, _close("argument"))


class Kimi(ToolSyntax):
    name = "kimi"
    signs = ((r"<\|tool_calls_section_begin\|>",), (r"<\|open\|>", r"<\|end_of_msg\|>"))
    counts_calls = True
    thoughts: ClassVar[Mapping[str, str]] = {"<think>": "</think>", _open("think"): _close("think")}
    openers = (_SECTION, _CALL, _open("tools"), _ELEMENT)
    trailers = (_SECTION_END, _close("tools"))
    noise = (_open("response"), _close("response"))
    inner = (_CALL_END, _ARGUMENTS, "<|open|>", "<|close|>", "<|sep|>")
    stops = (_close("message"),)
    ends = ("<|im_end|>", "<|end_of_msg|>")

    def read_calls(self, s: Scanner, opener: str) -> Read[list[ParsedCall]]:
        if opener not in (_CALL, _ELEMENT):
            opener = yield from s.expect(_CALL, _ELEMENT)
        if opener == _ELEMENT:
            return [(yield from self._read_element(s))]
        name = _INDEX.sub("", (yield from read_name(s))).removeprefix("functions.")
        if not name:
            raise Malformed
        yield from s.expect(_ARGUMENTS)
        arguments = yield from read_object(s)
        yield from self.require_close(s, _CALL_END, _SECTION_END)
        return [ParsedCall(name, arguments)]

    def _read_element(self, s: Scanner) -> Read[ParsedCall]:
        name = yield from read_name(s)
        yield from s.expect('"')
        if (yield from s.accept('index="')):
            yield from _read_attribute(s)
        yield from s.expect("<|sep|>")
        if not (yield from s.accept(_JSON)):
            read = _TAGGED.read(s, self.schema(name), lambda: s.take(_close("call")))
            return ParsedCall(name, (yield from read))
        arguments = yield from read_object(s)
        yield from s.accept(_close("json"))
        yield from self.require_close(s, _close("call"))
        return ParsedCall(name, arguments)

    def end_thought(self) -> str:
        return _close("think") + _open("response") if self._uses_elements() else "</think>"

    def opening(self, name: str | None, after: str) -> str:
        if not self._uses_elements():
            lead = "" if after.rstrip().endswith(_CALL_END) else _SECTION
            number = self.prompt.count(_CALL) + after.count(_CALL)
            return f"{lead}{_CALL}functions." + (f"{name}:{number}{_ARGUMENTS}" if name else "")
        if after.endswith(_close("call")):
            lead = ""
        else:
            lead = ("" if _close("response") in after else _close("response")) + _open("tools")
        rest = f'{name}" index="{after.count(_ELEMENT) + 1}"<|sep|>{_JSON}' if name else ""
        return lead + _ELEMENT + rest

    def closing(self) -> str:
        if self._uses_elements():
            return _close("json") + _close("call") + _close("tools")
        return _CALL_END + _SECTION_END

    def _uses_elements(self) -> bool:
        return self.shows(r"<\|open\|>")

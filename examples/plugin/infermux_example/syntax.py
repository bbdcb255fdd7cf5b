"""A tool syntax: `@@call NAME {"key": "value"} @@end`."""

from infermux import sdk


class AtSigns(sdk.ToolSyntax):
    name = "at-signs"
    signs = (("@@call",),)
    openers = ("@@call",)
    inner = ("@@end",)

    def read_calls(self, s: sdk.Scanner, opener: str) -> sdk.Read[list[sdk.ParsedCall]]:
        name = yield from sdk.read_name(s)
        arguments = yield from sdk.read_object(s)
        yield from self.require_close(s, "@@end")
        return [sdk.ParsedCall(name, arguments)]

    def opening(self, name: str | None, after: str) -> str:
        return "@@call " + (f"{name} " if name else "")

    def closing(self) -> str:
        return " @@end"

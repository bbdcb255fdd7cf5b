"""Function, custom and namespace tools as one flat list of functions, and back."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import structs

from infermux.api.dialects.responses import wire
from infermux.core.errors import InvalidRequest
from infermux.core.record import Record
from infermux.core.request import Tool

_FREE_TEXT_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as text."}},
    "required": ["input"],
}


class Origin(NamedTuple):
    """How the client declared a tool that the model sees as a flat function."""

    namespace: str | None
    name: str
    custom: bool = False
    # True for `tool_search`, which the client runs to find more tools.
    is_search: bool = False


class Toolbox:
    def __init__(self, specs: Iterable[wire.ResponsesTool], record: Record) -> None:
        self.tools: list[Tool] = []
        self._origins: dict[str, Origin] = {}
        self._flat: dict[tuple[str | None, str], str] = {}
        self.add(specs, record)

    def add(
        self, specs: Iterable[wire.ResponsesTool], record: Record, *, described: bool = False
    ) -> None:
        for spec in specs:
            grouped = spec.type == "namespace"
            # A namespace's description is given once, with its first tool.
            preface = spec.description if grouped else None
            for member in spec.tools or () if grouped else (spec,):
                if member.type in ("function", "custom"):
                    self._add(member, spec.name if grouped else None, preface, described)
                    preface = None
                elif (member.type, member.execution) == ("tool_search", "client"):
                    self._add(structs.replace(member, name=member.type), None, None, described)
                else:
                    record.leave_out(member.type)

    def _add(
        self, spec: wire.ResponsesTool, namespace: str | None, preface: str | None, described: bool
    ) -> None:
        if spec.name is None:
            raise InvalidRequest("A tool has no `name`.", "Put it beside `type`.", param="tools")
        if (namespace, spec.name) in self._flat:
            return
        flat = default = self.flat_name(namespace, spec.name)
        if flat in self._origins:
            flat = f"{default}_{len(self._origins)}"
        while flat in self._origins:
            flat += "_"
        custom = spec.type == "custom"
        self._flat[namespace, spec.name] = flat
        self._origins[flat] = Origin(namespace, spec.name, custom, spec.type == "tool_search")
        notes = [preface, spec.description]
        if custom and spec.format and spec.format.definition:
            notes.append(
                f"Its input follows this {spec.format.syntax} grammar:\n{spec.format.definition}"
            )
        parameters = _FREE_TEXT_SCHEMA if custom else spec.parameters or {}
        strict = custom or bool(spec.strict)
        description = "\n\n".join(filter(None, notes))
        self.tools.append(Tool(flat, description, parameters, strict, described))

    def flat_name(self, namespace: str | None, name: str) -> str:
        default = f"{namespace.removesuffix('__')}__{name}" if namespace else name
        return self._flat.get((namespace or None, name), default)

    def origin(self, flat: str) -> Origin:
        """Find the tool that a model called. A name without its namespace works if it is unique."""
        if flat in self._origins:
            return self._origins[flat]
        alike = [origin for origin in self._origins.values() if origin.name == flat]
        return alike[0] if len(alike) == 1 else Origin(None, flat)

"""Function, custom and namespace tools as one flat list of functions, and back."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import structs

from infermux.api.dialects.responses import wire
from infermux.core.dialect import parse_body
from infermux.core.domains import DomainFilter
from infermux.core.errors import InvalidRequest
from infermux.core.record import Record
from infermux.core.request import Tool
from infermux.core.web_search import TOOL_DESCRIPTION, TOOL_PARAMETERS, WebSearchTool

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
    def __init__(self, specs: Sequence[wire.ResponsesTool], record: Record) -> None:
        self.tools: list[Tool] = []
        self.web_search: WebSearchTool | None = None
        self._origins: dict[str, Origin] = {}
        self._flat: dict[tuple[str | None, str], str] = {}
        self.add((spec for spec in specs if not _is_web_search(spec)), record)
        # The search comes last, so that the client's own tools keep their names.
        if search := next(filter(_is_web_search, specs), None):
            self._add_web_search(search)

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

    def _add_web_search(self, spec: wire.ResponsesTool) -> None:
        filters = parse_body(spec.filters or {}, wire.SearchFilters)
        domains = DomainFilter.of(filters.allowed_domains, filters.blocked_domains)
        name = self._unused_name("web_search")
        self.web_search = WebSearchTool(name, spec.type, domains=domains)
        self.tools.append(Tool(name, TOOL_DESCRIPTION, TOOL_PARAMETERS))

    def _unused_name(self, wanted: str) -> str:
        def is_taken(name: str) -> bool:
            return name in self._origins or bool(self.web_search and self.web_search.name == name)

        name = f"{wanted}_{len(self._origins)}" if is_taken(wanted) else wanted
        while is_taken(name):
            name += "_"
        return name

    def _add(
        self, spec: wire.ResponsesTool, namespace: str | None, preface: str | None, described: bool
    ) -> None:
        if spec.name is None:
            raise InvalidRequest("A tool has no `name`.", "Put it beside `type`.", param="tools")
        if (namespace, spec.name) in self._flat:
            return
        flat = self._unused_name(self.flat_name(namespace, spec.name))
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

    def chosen_name(self, chosen: wire.ToolChoiceSpec) -> str:
        if self.web_search and _is_web_search(chosen):
            return self.web_search.name
        return self.flat_name(chosen.namespace, chosen.name or chosen.type)

    def origin(self, flat: str) -> Origin:
        """Find the tool that a model called. A name without its namespace works if it is unique."""
        if flat in self._origins:
            return self._origins[flat]
        alike = [origin for origin in self._origins.values() if origin.name == flat]
        return alike[0] if len(alike) == 1 else Origin(None, flat)


def _is_web_search(spec: wire.ResponsesTool | wire.ToolChoiceSpec) -> bool:
    return spec.type.startswith("web_search")

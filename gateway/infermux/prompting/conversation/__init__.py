"""Renders any conversation, with tools, through any chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from infermux.core.errors import InvalidRequest
from infermux.prompting.conversation.dates import ConversationDates
from infermux.prompting.conversation.probes import probe_capabilities
from infermux.prompting.conversation.renderer import TemplateRenderer
from infermux.prompting.conversation.syntax_inference import infer_syntax
from infermux.prompting.conversation.thinking import ThinkingSwitches
from infermux.prompting.parsing.lookup import Syntaxes, detect_syntax, syntax_named

# The tool syntax that a model is asked to use if its template shows none.
_FALLBACK_SYNTAX = "hermes"
# Templates of many families wrap tool results in these tags.
_RESULT_TAGS = frozenset({"<tool_response>", "</tool_response>"})


class Conversation:
    """Probes a template once, and then renders each conversation in the form that it accepts."""

    def __init__(
        self, template_source: str, parser: str | None = None, among: Syntaxes = ()
    ) -> None:
        known = syntax_named(parser, among) if parser else detect_syntax(template_source, among)
        candidate = known or infer_syntax(template_source)
        # An inferred syntax is kept only if it parses the calls that the template writes.
        for found in candidate, None:
            self.syntax = found or syntax_named(_FALLBACK_SYNTAX, among)
            syntax = self.syntax(template=template_source)
            self._renderer = TemplateRenderer(template_source, syntax)
            self._caps = probe_capabilities(self._renderer, has_syntax=found is not None)
            if known or not found or (self._caps.writes_calls and self._caps.declares_tools):
                break
        self._switches = ThinkingSwitches(template_source, self._render_probe)
        self._dates = ConversationDates() if "strftime_now" in template_source else None
        self.native_tools = self._caps.declares_tools
        self.writes_calls = self._caps.writes_calls
        self.keeps_tool_role = self._caps.keeps_tool_role
        self.markers = syntax.markers() | _RESULT_TAGS

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        thinking: bool | None = None,
        effort: str | None = None,
    ) -> str:
        variables = self._switches.apply(variables, thinking, effort)
        if self._dates:
            variables = {"strftime_now": self._dates.day_of(messages).strftime} | variables
        try:
            return self._renderer.render(self._caps, messages, tools, variables)
        except InvalidRequest:
            if not (tools and self._caps.allows_any_schema):
                raise
        # Retry with simplified schemas: the probes cannot try every schema that trips a template.
        caps = self._caps._replace(allows_any_schema=False)
        return self._renderer.render(caps, messages, tools, variables)

    def _render_probe(self, variables: Mapping[str, Any]) -> str:
        messages = [{"role": "user", "content": "?"}]
        return self._renderer.render_probe(self._caps, messages, **variables)

"""Any conversation, with tools, through any chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from infermux.core.errors import InvalidRequest
from infermux.prompting.conversation.clock import Clock
from infermux.prompting.conversation.learning import learn_syntax
from infermux.prompting.conversation.probes import learn
from infermux.prompting.conversation.renderer import Renderer
from infermux.prompting.conversation.switches import ThinkingSwitches
from infermux.prompting.parsing.lookup import Syntaxes, detect_syntax, syntax_named

__all__ = ["Conversation"]
# What a model is asked to write if its template shows no syntax.
_GENERIC = "hermes"
# Templates of many families put results in these.
_RESULT_TAGS = frozenset({"<tool_response>", "</tool_response>"})


class Conversation:
    """Learns once what a template accepts, and then gives it each conversation in that form."""

    def __init__(
        self, template_source: str, parser: str | None = None, among: Syntaxes = ()
    ) -> None:
        known = syntax_named(parser, among) if parser else detect_syntax(template_source, among)
        own = known or learn_syntax(template_source)
        # What was learnt stands only if it reads back the calls that the template writes.
        for found in own, None:
            self.syntax = found or syntax_named(_GENERIC, among)
            syntax = self.syntax(template=template_source)
            self._renderer = Renderer(template_source, syntax)
            self._caps = learn(self._renderer, has_syntax=found is not None)
            if known or not found or (self._caps.writes_calls and self._caps.declares_tools):
                break
        self._switches = ThinkingSwitches(template_source, self._probe)
        self._clock = Clock() if "strftime_now" in template_source else None
        self.native_tools = self._caps.declares_tools
        self.writes_calls = self._caps.writes_calls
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
        if self._clock:
            variables = {"strftime_now": self._clock.day_of(messages).strftime} | variables
        try:
            return self._renderer.render(self._caps, messages, tools, variables)
        except InvalidRequest:
            if not (tools and self._caps.any_schema):
                raise
        # The probes cannot try every schema that might trip a template.
        caps = self._caps._replace(any_schema=False)
        return self._renderer.render(caps, messages, tools, variables)

    def _probe(self, variables: Mapping[str, Any]) -> str:
        return self._renderer.attempt(self._caps, [{"role": "user", "content": "?"}], **variables)

"""Any conversation, with tools, through any chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from infermux.core.errors import InvalidRequest
from infermux.prompting.conversation.clock import Clock
from infermux.prompting.conversation.history import RESULT_TAGS
from infermux.prompting.conversation.probes import learn
from infermux.prompting.conversation.renderer import Renderer
from infermux.prompting.conversation.switches import Switches
from infermux.prompting.parsing.families import detect_family, syntax_of

__all__ = ["Conversation"]


class Conversation:
    """Learns once what a template accepts, and then gives it each conversation in that form."""

    def __init__(self, template_source: str, family: str | None = None) -> None:
        known = family or detect_family(template_source)
        self.family = known or "hermes"
        syntax = syntax_of(self.family)(template=template_source)
        self._renderer = Renderer(template_source, syntax)
        self._habits = learn(self._renderer, has_family=known is not None)
        self._switches = Switches(template_source, self._probe)
        self._clock = Clock() if "strftime_now" in template_source else None
        self.native_tools = self._habits.declares_tools
        self.markers = syntax.markers() | frozenset(RESULT_TAGS)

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
            return self._renderer.render(self._habits, messages, tools, variables)
        except InvalidRequest:
            if not (tools and self._habits.any_schema):
                raise
        # The probes cannot try every schema that might trip a template.
        habits = self._habits._replace(any_schema=False)
        return self._renderer.render(habits, messages, tools, variables)

    def _probe(self, variables: Mapping[str, Any]) -> str:
        return self._renderer.attempt(self._habits, [{"role": "user", "content": "?"}], **variables)

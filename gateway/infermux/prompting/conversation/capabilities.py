"""What a chat template accepts. The defaults describe a template that accepts anything."""

from typing import Literal, NamedTuple


class TemplateCapabilities(NamedTuple):
    # A message's content must be a list of typed parts, not a string.
    needs_content_parts: bool = False
    # A system message at the start is rendered, and stays first.
    allows_system: bool = True
    allows_late_system: bool = True
    allows_repeated_role: bool = True
    # The first message after the system message need not be the user's.
    allows_any_start: bool = True
    allows_empty_turns: bool = True
    allows_user_after_tool: bool = True
    # The message key that holds reasoning. "content" means a content part of type "thinking".
    reasoning_key: str | None = None
    # An assistant's message without `reasoning_key` is refused.
    needs_reasoning: bool = False

    # The template writes the tool definitions into the prompt.
    declares_tools: bool = True
    # If not, tools' schemas are simplified first.
    allows_any_schema: bool = True
    # The tools are written ahead of the last user message, so they move on every turn.
    moves_tools: bool = False
    # The template drops parameters that are named like schema keywords, such as "type".
    hides_keywords: bool = False

    # Past calls and their results are rendered in the model's tool syntax.
    writes_calls: bool = True
    # For a template that writes no calls: whether its model was trained on its `tool` messages.
    keeps_tool_role: bool = False
    needs_arguments_as_text: bool = False
    # A message that has only calls needs None as its content, not "".
    needs_null_content: bool = False
    allows_parallel_calls: bool = True
    # How text that precedes a call gets into the prompt: in the call's message, spliced into the
    # rendered prompt, or as a message of its own.
    call_text: Literal["together", "spliced", "apart"] = "together"
    # Kimi's ids have the tool's name and a number: "counted" through the conversation, or "indexed"
    # within the message.
    call_ids: Literal["plain", "counted", "indexed"] = "plain"

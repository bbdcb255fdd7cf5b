"""What a template accepts. The defaults describe one that takes anything."""

from typing import Literal, NamedTuple


class TemplateCapabilities(NamedTuple):
    # Content must be a list of typed parts.
    content_parts: bool = False
    # A first system message is shown, and stays first.
    system: bool = True
    late_system: bool = True
    # One role may speak twice in a row.
    repeats: bool = True
    # A conversation may begin without the user.
    any_start: bool = True
    empty_turns: bool = True
    user_after_tool: bool = True
    # The key that holds reasoning. "content" stands for a part of type "thinking".
    reasoning: str | None = None
    # An assistant's message without that key is refused.
    needs_reasoning: bool = False

    declares_tools: bool = True
    any_schema: bool = True
    # The tools are written ahead of the last user message, so they move on every turn.
    moves_tools: bool = False
    # Parameters named like a schema's keywords are left out.
    hides_keywords: bool = False

    # Past calls and their results come out in the family's syntax.
    writes_calls: bool = True
    arguments_as_text: bool = False
    null_content: bool = False
    parallel_calls: bool = True
    # How the text that came with a call gets into the prompt, ahead of the call.
    call_text: Literal["together", "spliced", "apart"] = "together"
    # Kimi's ids hold the tool's name and a count, through the conversation or within the message.
    ids: Literal["plain", "counted", "indexed"] = "plain"

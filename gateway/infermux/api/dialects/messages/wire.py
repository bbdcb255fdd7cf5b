"""The JSON that Anthropic's clients send."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from infermux.api.dialects.chat.wire import Name, OutputCap, Stops
from infermux.core.request import Sampling, ThinkingBudget


class TextBlock(Struct, tag="text"):
    text: str


class Base64Source(Struct, tag="base64"):
    data: str


class UrlSource(Struct, tag="url"):
    url: str


class ImageBlock(Struct, tag="image"):
    source: Base64Source | UrlSource


class DocumentSource(Struct):
    type: str
    data: str = ""
    content: Any = None
    url: str = ""


class DocumentBlock(Struct, tag="document"):
    source: DocumentSource
    title: str | None = None


class ToolReference(Struct, tag="tool_reference"):
    tool_name: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str = ""


class RedactedThinking(Struct, tag="redacted_thinking"):
    """Encrypted reasoning, which only the provider that wrote it can read."""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Any = None


Content = TextBlock | ImageBlock | DocumentBlock | ToolReference


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Content] | None = None
    is_error: bool | None = None


Block = Content | ThinkingBlock | RedactedThinking | ToolUseBlock | ToolResultBlock


class InputMessage(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Block]


class ToolDefinition(Struct):
    name: Name | None = None
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    # For the web search tool.
    max_uses: Annotated[int, Meta(ge=0)] | None = None
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None


class ToolChoiceParam(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: str
    budget_tokens: ThinkingBudget | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(Sampling, frozen=True, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    model: str | None = None
    system: str | list[TextBlock] | None = None
    max_tokens: OutputCap | None = None
    stream: bool | None = None
    stop_sequences: Stops | None = None
    tools: list[ToolDefinition] | None = None
    tool_choice: ToolChoiceParam | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None


class TokenCount(Struct):
    input_tokens: int

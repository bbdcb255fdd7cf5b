"""The JSON that clients of the Responses API send."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from infermux.api.dialects.chat.wire import (
    AudioPart,
    File,
    Name,
    OutputCap,
    RefusalPart,
    TopLogprobs,
)
from infermux.core.request import Sampling


class InputText(Struct, tag="input_text"):
    text: str


class OutputText(Struct, tag="output_text"):
    text: str


class InputImage(Struct, tag="input_image"):
    image_url: str


class InputVideo(Struct, tag="input_video"):
    video_url: str


class InputFile(File, tag="input_file"):
    pass


Content = InputText | OutputText | RefusalPart | InputImage | AudioPart | InputVideo | InputFile


class MessageItem(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Content] | None = None


class ReasoningText(Struct):
    text: str


class ReasoningItem(Struct, tag="reasoning"):
    content: list[ReasoningText] | None = None
    summary: list[ReasoningText] | None = None


class FunctionCallItem(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str = ""
    namespace: str | None = None


class CustomCallItem(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str = ""
    namespace: str | None = None


class FunctionOutput(Struct, tag="function_call_output"):
    call_id: str
    output: str | list[Content] | None = None


class CustomOutput(FunctionOutput, tag="custom_tool_call_output"):
    pass


class Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class SearchFilters(Struct):
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None


class ResponsesTool(Struct):
    type: str
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: Grammar | None = None
    tools: "list[ResponsesTool] | None" = None
    execution: str | None = None
    # Read only for web search. Other hosted tools have filters of other shapes.
    filters: Any = None


class AdditionalTools(Struct, tag="additional_tools"):
    tools: list[ResponsesTool]
    # True if a tool search's result has already described these tools to the model.
    described: bool = False


Item = (
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | FunctionOutput
    | CustomOutput
    | AdditionalTools
)


class Input(Struct):
    input: list[Item]


class ToolChoiceSpec(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "list[ToolChoiceSpec] | None" = None


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "reply"
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextSettings(Struct):
    format: TextFormat | None = None


class ReasoningSettings(Struct):
    effort: str | None = None
    summary: str | None = None


class ResponsesBody(Sampling, frozen=True, kw_only=True):
    input: str | list[dict[str, Any]] = ""
    model: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool | None = None
    max_output_tokens: OutputCap | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoiceSpec | None = None
    max_tool_calls: Annotated[int, Meta(ge=0)] | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    metadata: Any = None
    include: list[str] | None = None
    top_logprobs: TopLogprobs | None = None

"""The JSON that OpenAI's clients send and read."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from infermux.core.request import Sampling

TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
# Some clients send -1 or 0 for no cap.
OutputCap = Annotated[int, Meta(ge=-1)]
Stop = Annotated[str, Meta(max_length=1024)]
Stops = Annotated[list[Stop], Meta(max_length=64)]
Prompts = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
Name = Annotated[str, Meta(min_length=1)]


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    refusal: str


class Link(Struct):
    url: str


class ImagePart(Struct, tag="image_url"):
    image_url: Link | str


class AudioUrlPart(Struct, tag="audio_url"):
    audio_url: Link | str


class InputAudio(Struct):
    data: str


class AudioPart(Struct, tag="input_audio"):
    input_audio: InputAudio


class VideoPart(Struct, tag="video_url"):
    video_url: Link | str


class File(Struct):
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None

    def __post_init__(self) -> None:
        if self.file_data is None and self.file_url is None:
            raise ValueError("no file is stored here, so send its `file_data` or its `file_url`")

    @property
    def content(self) -> str:
        return self.file_data or self.file_url or ""


class FilePart(Struct, tag="file"):
    file: File


ContentPart = TextPart | RefusalPart | ImagePart | AudioUrlPart | AudioPart | VideoPart | FilePart


class FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class InputToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[InputToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    function_call: FunctionCall | None = None
    audio: Any = None


class Function(Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ToolSpec(Struct):
    type: str = "function"
    function: Function | None = None


class NamedFunction(Struct):
    name: str


class AllowedTools(Struct):
    tools: "list[NamedChoice]"
    mode: Literal["auto", "required"] = "auto"


class NamedChoice(Struct):
    function: NamedFunction | None = None
    allowed_tools: AllowedTools | None = None


class JsonSchema(Struct):
    name: str = "reply"
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    # Where llama.cpp's clients put the schema.
    schema: dict[str, Any] | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class GenerationBody(Sampling, frozen=True, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1)] | None = None
    stop: Stop | Stops | None = None
    max_tokens: OutputCap | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat | None = None
    # llama-server's and vLLM's names for `max_tokens`, the repetition penalty and the schema.
    n_predict: Annotated[int, Meta(ge=-2)] | None = None
    repeat_penalty: Annotated[float, Meta(ge=0, le=100)] | None = None
    json_schema: dict[str, Any] | None = None
    guided_json: dict[str, Any] | None = None


class ChatBody(GenerationBody, frozen=True, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: OutputCap | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: list[ToolSpec] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    enable_thinking: Any = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    modalities: list[Literal["text"]] | None = None


class CompletionBody(GenerationBody, frozen=True, kw_only=True):
    prompt: Prompts
    logprobs: TopLogprobs | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None


class CachedTokens(Struct):
    cached_tokens: int


class ReasoningTokens(Struct):
    reasoning_tokens: int


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens | UnsetType = UNSET


class TokenLogprob(Struct):
    token: str
    logprob: float
    raw: list[int] = field(name="bytes")
    top_logprobs: list["TokenLogprob"] | UnsetType = UNSET


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class TextLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class OutputToolCall(Struct):
    id: str
    function: FunctionCall
    type: str = "function"
    index: int | UnsetType = UNSET


class AssistantMessage(Struct):
    role: str | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[OutputToolCall] | UnsetType = UNSET


class Choice(Struct):
    """Has `message` in a chat reply, `delta` in a chat chunk, and `text` in a plain completion."""

    index: int
    message: AssistantMessage | UnsetType = UNSET
    delta: AssistantMessage | UnsetType = UNSET
    text: str | UnsetType = UNSET
    logprobs: Any = None
    finish_reason: str | None = None
    # The stop string that ended the reply, under vLLM's name. A gateway in front of this reads it.
    stop_reason: str | UnsetType = UNSET


class Completion(Struct):
    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: TokenUsage | UnsetType = UNSET


class ErrorDetail(Struct):
    type: str
    code: str
    message: str
    param: str | None


class ErrorBody(Struct):
    error: ErrorDetail

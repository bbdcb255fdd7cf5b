"""Ollama's bodies and replies. Its clients send null, "" or [] for whatever they leave unset."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from infermux.api.dialects.chat.wire import Stop, Stops, TokenLogprob, ToolSpec, TopLogprobs


class Options(Struct):
    """Counts are floats here, since Ollama accepts 40.0 for 40 and clients send both."""

    num_predict: float | None = None
    temperature: float | None = None
    top_k: float | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: Stop | Stops | None = None
    # No engine is given these two samplers. They are listed under `left_out`.
    typical_p: float | None = None
    mirostat: float | None = None


class Function(Struct):
    name: str = ""
    arguments: dict[str, Any] | str | None = None
    index: int | UnsetType = UNSET


class Call(Struct):
    function: Function
    id: str | None = None


class Message(Struct):
    role: str
    content: str | None = None
    thinking: str | UnsetType | None = UNSET
    images: list[str] | UnsetType | None = UNSET
    tool_calls: list[Call] | UnsetType | None = UNSET
    tool_name: str | UnsetType | None = UNSET
    tool_call_id: str | UnsetType | None = UNSET


class Body(Struct, kw_only=True):
    model: str | None = None
    keep_alive: float | str | None = None


class GenerationBody(Body, kw_only=True):
    stream: bool | None = None
    format: str | dict[str, Any] | None = None
    options: Options | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: list[Message] | None = None
    tools: list[ToolSpec] | None = None


class GenerateBody(GenerationBody, kw_only=True):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    template: str | None = None
    raw: bool | None = None
    images: list[str] | None = None
    context: list[int] | None = None


class EmbedBody(Body, kw_only=True):
    input: str | list[str] | None = None
    truncate: bool | None = None
    dimensions: Annotated[int, Meta(ge=0)] | None = None


class EmbeddingsBody(Body, kw_only=True):
    prompt: str | None = None


class Line(Struct, omit_defaults=True):
    """A whole reply, or one line of a stream. Durations are in nanoseconds."""

    model: str
    created_at: str
    done: bool
    message: Message | None = None
    response: str | None = None
    thinking: str | None = None
    logprobs: list[TokenLogprob] | None = None
    done_reason: str | None = None
    context: list[int] | None = None
    total_duration: int | None = None
    load_duration: int | None = None
    prompt_eval_count: int | None = None
    prompt_eval_duration: int | None = None
    eval_count: int | None = None
    eval_duration: int | None = None


class Embedded(Struct):
    model: str
    embeddings: list[list[float]]
    total_duration: int = 0
    load_duration: int = 0
    prompt_eval_count: int = 0


class Embedding(Struct):
    embedding: list[float]

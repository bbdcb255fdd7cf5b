"""What a client asked for, whichever API it used."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from infermux.core.web_search import WebSearchTool

Modality = Literal["text", "image", "audio"]
Priority = Literal["low", "normal", "high"]
RANKS: Mapping[Priority, int] = MappingProxyType({"low": 0, "normal": 1, "high": 2})
# As a thinking budget, this lets a reply think for all of its tokens.
NO_THINKING_BUDGET = -1
ThinkingBudget = Annotated[int, Meta(ge=NO_THINKING_BUDGET, le=2**31 - 1)]
Role = Literal["system", "user", "assistant", "tool"]
Feature = Literal[
    "completion", "tools", "response_format", "logprobs", "top_logprobs", "logit_bias"
]


class Text(Struct, frozen=True, tag="text"):
    text: str


class Media(Struct, frozen=True, tag="media"):
    """An image or a sound. Engines get bytes, never a URL or a path.

    A client may also send a video or a document, which the gateway turns into text and images.
    """

    modality: Literal["image", "audio", "video", "document"]
    data: bytes = b""
    mime: str = ""
    # A client's URL or base64 text, and the field that held it. No engine ever sees these set.
    link: str | None = None
    base64: str | None = None
    param: str = ""
    name: str = ""
    # Set on an image that the gateway extracted: "video" for a frame, "scan" for a page of a PDF
    # that has no text at all, and "page" for a page without text in a PDF that has some.
    taken_from: Literal["video", "scan", "page"] | None = None
    # The request's salt, so that what an engine caches of this media is private too.
    cache_salt: str = ""

    @property
    def seen_as(self) -> Modality:
        return "audio" if self.modality == "audio" else "image"


class Reasoning(Struct, frozen=True, tag="reasoning"):
    text: str


class ToolUse(Struct, frozen=True, tag="tool_use"):
    """A call that the model made in an earlier turn. `arguments` may not be valid JSON."""

    id: str
    name: str
    arguments: str


class ToolResult(Struct, frozen=True, tag="tool_result"):
    call_id: str
    parts: tuple[Text | Media, ...]


Part = Text | Media | Reasoning | ToolUse | ToolResult


class Message(Struct, frozen=True):
    role: Role
    parts: tuple[Part, ...]
    name: str | None = None


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    # True if a message has already described the tool, so that it need not be declared.
    deferred: bool = False


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    parallel: bool = True


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How tokens are chosen. `None` leaves the value to the variant, then to the model.

    Every engine is given these unchecked, and a server gets them under the same names. A setting
    that only some engines have belongs in extras.py instead.
    """

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    def over(self, defaults: "Sampling") -> "Sampling":
        """Return these settings, with each unset one taken from `defaults`."""
        pairs = zip(Sampling.__struct_fields__, structs.astuple(defaults), strict=False)
        merged = {
            name: default if (own := getattr(self, name)) is None else own
            for name, default in pairs
        }
        return Sampling(**merged)


class JsonFormat(Struct, frozen=True):
    """The reply must be JSON that matches `schema`."""

    schema: dict[str, Any]
    name: str = "reply"
    # True to fail the request, instead of relaxing a keyword that cannot be enforced.
    strict: bool = False


class Infill(Struct, frozen=True):
    """The text around a gap that is to be filled in."""

    prefix: str
    suffix: str
    # The name and text of each other file that gives context.
    files: tuple[tuple[str, str], ...] = ()


class ReplyProgress(Struct):
    """How much an engine has generated so far, including a tool call that has no event yet."""

    tokens: int = 0
    characters: int = 0


class Request(Struct, frozen=True, kw_only=True):
    """One generation. The gateway turns `n` choices into `n` requests."""

    model: str = ""
    messages: tuple[Message, ...] = ()
    # The start of the reply, which the model continues and does not repeat.
    prefill: str = ""
    # A raw completion, as text or token ids. It replaces `messages` and skips the chat template.
    prompt: str | tuple[int, ...] | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    sampling: Sampling = Sampling()
    logit_bias: dict[int, float] = {}
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    # None asks for no logprobs, 0 for the chosen token's, and N for N alternatives as well.
    logprobs: int | None = None
    response_format: JsonFormat | None = None
    # Whether the model should think first, and how hard. None leaves it to the model.
    thinking: bool | None = None
    reasoning_effort: str | None = None
    template_kwargs: dict[str, Any] = {}
    # Fields that the API does not know. An engine gets only those it lists as `forward`.
    extra: dict[str, Any] = {}
    # HTTP headers to pass on, for an engine that is a server.
    relay: dict[str, str] = {}
    # If set, `prompt` is the start of the gap. Engines get the whole prompt as token ids instead.
    infill: Infill | None = None
    # More tokens that end the reply, each with its text.
    stop_tokens: dict[int, str] = {}
    # One of the variant's `adapters`.
    adapter: str | None = None
    priority: Priority = "normal"
    # Nothing that is cached may be shared by requests that differ in this.
    cache_salt: str = ""
    # For `count_tokens`: true if the count must be right even far beyond the window.
    exact_count: bool = False
    # Which of "max_tokens", "stop" and "seed" the client turned off, so that no default applies.
    turned_off: frozenset[str] = frozenset()
    # The most tokens that the reply may think for. `thinking_limit` gives the limit to apply.
    thinking_budget: int | None = None
    # Set if the gateway is to run one of `tools` itself. To an engine it is an ordinary tool.
    web_search: WebSearchTool | None = None
    # True for an agent's title or permission check, whose KV cache is the first to be given up.
    is_side_request: bool = False
    # The runtime adds to this as it generates. The gateway reads it if the reply is cut short.
    progress: ReplyProgress | None = None

    def media(self) -> list[Media]:
        """Return every image and sound, in order."""
        found: list[Media] = []
        for message in self.messages:
            for part in message.parts:
                if type(part) is Text:
                    continue
                if isinstance(part, Media):
                    found.append(part)
                elif isinstance(part, ToolResult):
                    found += [inner for inner in part.parts if isinstance(inner, Media)]
        return found

    def modalities(self) -> frozenset[Modality]:
        return frozenset({"text", *(item.seen_as for item in self.media())})

    def features(self) -> frozenset[Feature]:
        """Return the features that an engine must have in order to be given this request."""
        demands: dict[Feature, object] = {
            "completion": self.prompt is not None,
            "tools": self.tools and self.tool_choice.mode != "none",
            "response_format": self.response_format,
            "logprobs": self.logprobs is not None,
            "top_logprobs": self.logprobs,
            "logit_bias": self.logit_bias,
        }
        return frozenset(feature for feature, demanded in demands.items() if demanded)


class Defaults(Sampling, frozen=True, kw_only=True):
    """The config's values for the settings that a request leaves unset."""

    max_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    stop: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    thinking_token_budget: ThinkingBudget | None = None

    def under(self, request: Request) -> Request:
        off, sampling = request.turned_off, request.sampling.over(self)
        budget = request.thinking_budget
        return structs.replace(
            request,
            sampling=structs.replace(sampling, seed=None) if "seed" in off else sampling,
            max_tokens=None if "max_tokens" in off else request.max_tokens or self.max_tokens,
            stop=() if "stop" in off else request.stop or self.stop,
            thinking_budget=self.thinking_token_budget if budget is None else budget,
        )


def tool_definition(tool: Tool) -> dict[str, Any]:
    function: dict[str, Any] = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters or {"type": "object", "properties": {}},
    }
    if tool.strict:
        function["strict"] = True
    return {"type": "function", "function": function}

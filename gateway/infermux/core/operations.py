"""What a model can be asked besides generating text.

Each task has one answer. A streamed answer comes in pieces of the same type, joined in order.
"""

from typing import Any, Literal, get_args

from msgspec import Struct

from infermux.core.request import Media

# The built-in operations. Plugins may add more.
Operation = Literal[
    "generate", "embed", "rerank", "transcribe", "translate", "speak", "generate_image"
]
SpeechFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]


def operations_for(task: str | None) -> frozenset[str]:
    """Return the operations that a server may have, judging only by a variant's `task`."""
    if task is None:
        return frozenset(get_args(Operation))
    return frozenset({task, "translate"} if task == "transcribe" else {task})


class Task(Struct, frozen=True, kw_only=True):
    """What a model is asked to do. The gateway fetches and checks any `Media` in it."""

    model: str = ""
    # HTTP headers to pass on, for an engine that is a server.
    relay: dict[str, str] = {}
    # Fields that the API does not know. An engine gets only those it lists as `forward`.
    extra: dict[str, Any] = {}


class Embed(Task, frozen=True, kw_only=True):
    # Texts or token ids. There is at least one, and none is empty.
    inputs: tuple[str | tuple[int, ...], ...]
    # True to truncate an input to the model's window or to `max_tokens`, instead of refusing it.
    # The gateway does that, unless the engine declares `Capabilities.truncates`.
    truncate: bool = False
    max_tokens: int | None = None
    # These two choose one of the model's prompts. The gateway prepends that prompt to each text,
    # and sets `prefix` to it.
    prompt_name: str | None = None
    input_type: str | None = None
    prefix: str = ""


class Embeddings(Struct, frozen=True):
    """One vector for each input, in order. The gateway shortens and normalises them."""

    vectors: list[list[float]]
    tokens: int = 0
    # How many of the inputs were cut.
    truncated: int = 0


class Rerank(Task, frozen=True, kw_only=True):
    query: str
    documents: tuple[str, ...]
    # As in `Embed`, for the query and a document together. Only the document is cut.
    truncate: bool = False
    max_tokens: int | None = None


class Scores(Struct, frozen=True):
    """Each document's relevance from 0 to 1, in the documents' order."""

    scores: list[float]
    tokens: int = 0
    truncated: int = 0


class Transcribe(Task, frozen=True, kw_only=True):
    audio: Media
    # An ISO 639-1 code, or None to detect it.
    language: str | None = None
    prompt: str | None = None
    temperature: float = 0.0
    # Whether the transcript must have segments, and words.
    timestamps: bool = False
    words: bool = False
    # True if the client is waiting for each piece.
    streamed: bool = False


class Translate(Transcribe, frozen=True, kw_only=True):
    """The transcript is to be in English."""


class Segment(Struct, frozen=True):
    start: float
    end: float
    text: str
    # The server's other fields for this segment, such as `avg_logprob` or `speaker`.
    details: dict[str, Any] = {}


class Transcript(Struct, frozen=True):
    text: str
    language: str | None = None
    segments: list[Segment] = []
    words: list[Segment] = []
    # The other fields of the server's reply, and names for the `x-infermux-left-out` header.
    details: dict[str, Any] = {}
    left_out: tuple[str, ...] = ()


class Speak(Task, frozen=True, kw_only=True):
    text: str
    # The client's name for the voice, if it gave one.
    voice: str | None = None
    format: SpeechFormat = "mp3"
    speed: float = 1.0
    # How to say it. This is a hint.
    instructions: str | None = None


class Speech(Struct, frozen=True):
    """A file in the task's format, or the next bytes of one."""

    data: bytes


class GenerateImage(Task, frozen=True, kw_only=True):
    """None leaves a setting to the model."""

    prompt: str
    negative_prompt: str | None = None
    count: int = 1
    # The width and the height.
    size: tuple[int, int] | None = None
    # The first image's seed. Each later image takes the next number.
    seed: int | None = None
    steps: int | None = None
    guidance: float | None = None
    # True if a prompt that is too long is to be cut, and not refused.
    truncate: bool = False


class Images(Struct, frozen=True):
    """Each is a PNG, JPEG or WebP file."""

    images: list[bytes]


class Tokenize(Task, frozen=True, kw_only=True):
    texts: tuple[str, ...]
    # Whether the first text gets the model's start token, if it takes one.
    add_special: bool = False
    # Whether a text that spells a special token becomes that token.
    parse_special: bool = False
    with_pieces: bool = False


class Tokenized(Struct, frozen=True):
    """For each text its tokens and, if they were asked for, their bytes."""

    ids: list[list[int]]
    pieces: list[list[bytes]] = []


class Detokenize(Task, frozen=True, kw_only=True):
    tokens: tuple[int, ...]


# The names of the model's methods for `Tokenize` and `Detokenize`. Any model may have them.
TOKENIZE, DETOKENIZE = "texts_to_tokens", "tokens_to_text"

"""What a model can be asked besides generating. Each has one answer, and no stream."""

from typing import Literal, Protocol, runtime_checkable

from msgspec import Struct

from infermux.core.request import Media

# The built-in ones. Plugins may add more.
Operation = Literal["generate", "embed", "rerank", "transcribe"]


class Task(Struct, frozen=True, kw_only=True):
    """What a model is asked to do. The gateway fetches and checks any `Media` in it."""

    model: str = ""
    # HTTP headers to pass on, for an engine that is a server.
    relay: dict[str, str] = {}


class Embed(Task, frozen=True, kw_only=True):
    # Texts or token ids. There is at least one, and none is empty.
    inputs: tuple[str | tuple[int, ...], ...]
    # True if the client would have a text that is too long cut. The gateway does that.
    truncate: bool = False


class Embeddings(Struct, frozen=True):
    """One vector for each input, in order. The gateway shortens and normalises them."""

    vectors: list[list[float]]
    tokens: int = 0


class Rerank(Task, frozen=True, kw_only=True):
    query: str
    documents: tuple[str, ...]


class Scores(Struct, frozen=True):
    """Each document's relevance from 0 to 1, in the documents' order."""

    scores: list[float]
    tokens: int = 0


class Transcribe(Task, frozen=True, kw_only=True):
    audio: Media
    # An ISO 639-1 code, or None to detect it.
    language: str | None = None
    prompt: str | None = None
    temperature: float = 0.0
    # Whether the transcript must have segments.
    timestamps: bool = False


class Segment(Struct, frozen=True):
    start: float
    end: float
    text: str


class Transcript(Struct, frozen=True):
    text: str
    language: str | None = None
    segments: list[Segment] = []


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


# The methods of a model that take these two. Any model may have them, whatever it is for.
TOKENIZE, DETOKENIZE = "texts_to_tokens", "tokens_to_text"


@runtime_checkable
class Embedder(Protocol):
    async def embed(self, task: Embed) -> Embeddings: ...


@runtime_checkable
class Reranker(Protocol):
    async def rerank(self, task: Rerank) -> Scores: ...


@runtime_checkable
class Transcriber(Protocol):
    async def transcribe(self, task: Transcribe) -> Transcript: ...

"""What a format of weights is given, and what it gives back."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from infermux.core.request import Modality, Sampling


class Listing(Struct, frozen=True):
    """The files of a repository or a folder, by their paths within it."""

    names: list[str]
    # What to call the place in a message, and what the source has after its colon.
    where: str
    tag: str | None = None
    # GGUFs that hold only a vocabulary. They are not among `names`.
    vocabularies: list[str] = []
    # Their sizes, if those are known, and the folder that has some or all of them.
    sizes: dict[str, int] = {}
    folder: Path | None = None
    # True if no engine would read safetensors as they are.
    converts: bool = False

    def has(self, name: str) -> bool:
        """A local folder's `names` leave out what is in its subfolders."""
        return name in self.names or bool(self.folder and (self.folder / name).is_file())

    def within(self, subfolder: str) -> list[str]:
        """The paths of the files directly in a subfolder."""
        here = (self.folder / subfolder).glob("*") if self.folder else ()
        listed = (name for name in self.names if name.rpartition("/")[0] == subfolder)
        return sorted({*listed, *(f"{subfolder}/{file.name}" for file in here if file.is_file())})


class Selection(Struct, frozen=True):
    """Files of one format. `weights` are the large ones."""

    format: str
    weights: tuple[str, ...]
    side_files: tuple[str, ...] = ()
    projector: str | None = None

    @property
    def large_files(self) -> tuple[str, ...]:
        return (*self.weights, self.projector) if self.projector else self.weights


class Metadata(Struct, frozen=True, kw_only=True):
    """What a model's files say about it, in one shape for every format. 0 is for unknown."""

    architecture: str = ""
    # What the weights are for, and what they take. An engine may manage less.
    operation: str = "generate"
    modalities: frozenset[Modality] = frozenset({"text"})
    # How an embedding model makes one vector from its tokens'.
    pooling: Literal["mean", "cls", "last"] = "last"
    # What it expects before a text, by name. The one named "" is the default.
    prompts: dict[str, str] = {}
    context: int | None = None
    # The most that `context` can be raised to, if it was trained on fewer tokens than it can take.
    positions: int | None = None
    chat_template: str | None = None
    # The sampling that the model's makers recommend.
    sampling: Sampling = Sampling()
    vocabulary_size: int = 0
    hidden_size: int = 0
    layers: int = 0
    heads: int = 0
    # The numbers that the KV cache keeps for a token, in layers of full attention and in those
    # with a sliding `window`.
    kv_full: int = 0
    kv_sliding: int = 0
    window: int = 0
    # The numbers of a sequence's recurrent state.
    state: int = 0
    # With latent attention, `kv_full` for an engine that caches whole heads instead.
    kv_unpacked: int = 0


class TokenizerSpec(Struct, frozen=True, kw_only=True):
    """What `JsonTokenizer` needs of a format. A token is its id, or its text."""

    # A tokenizer.json, if the model has none in its side folder.
    text: str | None = None
    bos: int | str | None = None
    eos: int | str | None = None
    # Other tokens that end a reply.
    ends: tuple[int | None, ...] = ()
    # None leaves it to the tokenizer.
    add_bos: bool | None = None
    # Ids that may be an exporter's defaults, so that only a special token among them is believed.
    doubtful_bos: tuple[int, ...] = ()
    doubtful_ends: tuple[int, ...] = ()

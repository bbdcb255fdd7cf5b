"""The arguments and results of `WeightsFormat`'s methods."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from infermux.core.request import Modality, Sampling


class Listing(Struct, frozen=True):
    """The files of a repository or a folder, by their paths within it."""

    names: list[str]
    # The repository's or folder's name for messages, and the source's tag (after its colon).
    where: str
    tag: str | None = None
    # GGUFs that hold only a vocabulary. They are not among `names`.
    vocabularies: list[str] = []
    # The files' sizes, if known, and the local folder that has some or all of the files.
    sizes: dict[str, int] = {}
    folder: Path | None = None
    # True if safetensors would have to be converted, because no engine reads them as they are.
    converts: bool = False

    def has(self, name: str) -> bool:
        """Whether the file exists. Also looks on disk, since a folder's `names` omit subfolders."""
        return name in self.names or bool(self.folder and (self.folder / name).is_file())

    def within(self, subfolder: str) -> list[str]:
        """List the paths of the files directly in a subfolder."""
        here = (self.folder / subfolder).glob("*") if self.folder else ()
        listed = (name for name in self.names if name.rpartition("/")[0] == subfolder)
        return sorted({*listed, *(f"{subfolder}/{file.name}" for file in here if file.is_file())})


class Selection(Struct, frozen=True):
    """The files that make one model. `weights` are the large ones."""

    format: str
    weights: tuple[str, ...]
    side_files: tuple[str, ...] = ()
    projector: str | None = None
    # Downloaded with the model, which is whole without it.
    mtp_head: str | None = None

    @property
    def large_files(self) -> tuple[str, ...]:
        return (*self.weights, *filter(None, (self.projector, self.mtp_head)))


class Metadata(Struct, frozen=True, kw_only=True):
    """What a model's files say about it, in one shape for every format. 0 means unknown."""

    architecture: str = ""
    # The model's operation and input modalities. An engine may support fewer.
    operation: str = "generate"
    modalities: frozenset[Modality] = frozenset({"text"})
    # How an embedding model combines its tokens' vectors into one.
    pooling: Literal["mean", "cls", "last"] = "last"
    # The prefixes that an embedder expects before a text, by name. "" names the default.
    prompts: dict[str, str] = {}
    context: int | None = None
    # The upper limit for `context`, if the model was trained on fewer tokens than it can take.
    positions: int | None = None
    chat_template: str | None = None
    # The sampling that the model's makers recommend.
    sampling: Sampling = Sampling()
    vocabulary_size: int = 0
    hidden_size: int = 0
    layers: int = 0
    heads: int = 0
    # KV cache elements per token, summed over the full-attention layers and over the layers with a
    # sliding window. `window` is that window's length in tokens.
    kv_full: int = 0
    kv_sliding: int = 0
    window: int = 0
    # Elements of recurrent state per sequence.
    state: int = 0
    # For latent attention (MLA): `kv_full` in an engine that caches full heads instead.
    kv_unpacked: int = 0


class TokenizerSpec(Struct, frozen=True, kw_only=True):
    """What `JsonTokenizer` needs from a format. A token is given by its id or by its text."""

    # The text of a tokenizer.json, if the model has none in its side folder.
    text: str | None = None
    bos: int | str | None = None
    eos: int | str | None = None
    # Other tokens that end a reply.
    ends: tuple[int | None, ...] = ()
    # None leaves it to the tokenizer.
    add_bos: bool | None = None
    # Ids that may be only an exporter's defaults. Each is used only if it is a special token.
    doubtful_bos: tuple[int, ...] = ()
    doubtful_ends: tuple[int, ...] = ()

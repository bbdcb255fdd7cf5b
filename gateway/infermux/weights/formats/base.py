"""The contract between the gateway and a format of weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from infermux.core.engine import Weights
from infermux.weights.formats.names import files_ending, pick_build
from infermux.weights.formats.side_files import folder_tokenizer
from infermux.weights.formats.types import Listing, Metadata, Selection, TokenizerSpec


@dataclass(frozen=True)
class WeightsFormat:
    """A model in one file needs only `name`, `suffix` and `magic`.

    It has no state, and its methods may block.
    """

    # In `Engine.formats` and `Weights.format`.
    name: ClassVar[str] = ""
    # How its files' names end, in lower case and with the dot, and how their content begins.
    suffix: ClassVar[str] = ""
    magic: ClassVar[bytes] = b""
    # What messages call it, if not by its suffix.
    title: ClassVar[str] = ""
    # Of the formats that a source holds and an engine reads, the lowest is used.
    rank: ClassVar[int] = 100
    # True if an engine is given the model's folder, and not its file.
    is_folder: ClassVar[bool] = False
    # True if a file is a graph that was compiled for one runtime.
    is_compiled: ClassVar[bool] = False
    # Files that are often mistaken for it: by suffix, the rest of a sentence that says what one is.
    lookalikes: ClassVar[Mapping[str, str]] = {}

    def recognizes(self, start: bytes) -> bool:
        """Whether a file with these first 64 bytes is of this format, whatever its name."""
        return bool(self.magic) and start.startswith(self.magic)

    def models(self, names: Iterable[str]) -> list[str]:
        """The files that each stand for a whole model."""
        return files_ending(names, self.suffix) if self.suffix else []

    def models_in(self, listing: Listing) -> list[str]:
        """The same, for a format that needs more than their names to tell."""
        return self.models(listing.names)

    def select(self, listing: Listing) -> Selection | None:
        """The fewest files that make one model, or None if there is none in this format."""
        if not (found := self.models_in(listing)):
            return None
        return self.files_of(pick_build(found, listing.tag, listing.where), listing)

    def files_of(self, model: str, listing: Listing) -> Selection:
        """One of `models`, with the files that it needs."""
        return Selection(self.name, (model,))

    def check(self, weights: Weights) -> Weights:
        """Raise `InvalidModel` for damaged files, before any engine is given them."""
        return weights

    def fetch_tools(self) -> None:
        """Fetch any program that running such a model needs, unless it is here."""

    def metadata(self, weights: Weights) -> Metadata:
        return Metadata()

    def side_folder(self, weights: Weights) -> Path:
        """Where the model's tokenizer and settings are."""
        if self.is_folder:
            return weights.path
        near = weights.path.parents[:2]
        return next((folder for folder in near if (folder / "tokenizer.json").is_file()), near[0])

    def tokenizer(self, weights: Weights) -> TokenizerSpec:
        return folder_tokenizer(self.side_folder(weights))

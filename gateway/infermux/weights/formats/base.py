"""The contract between the gateway and a format of weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from infermux.core.variant import Weights
from infermux.weights.formats.names import files_ending, pick_build
from infermux.weights.formats.side_files import folder_tokenizer
from infermux.weights.formats.types import Listing, Metadata, Selection, TokenizerSpec


@dataclass(frozen=True)
class WeightsFormat:
    """A file format for weights. A single-file format needs only `name`, `suffix` and `magic`.

    A format has no state, and its methods may block.
    """

    # The name used in `Engine.formats` and `Weights.format`.
    name: ClassVar[str] = ""
    # The file suffix, in lower case and with the dot, and the bytes that a file starts with.
    suffix: ClassVar[str] = ""
    magic: ClassVar[bytes] = b""
    # The format's name in messages. The default is its suffix.
    title: ClassVar[str] = ""
    # If a source has several formats that an engine reads, the lowest rank is used.
    rank: ClassVar[int] = 100
    # True if an engine is given the model's folder, and not its file.
    is_folder: ClassVar[bool] = False
    # True if a file is a graph that was compiled for one runtime.
    is_compiled: ClassVar[bool] = False
    # Suffixes of files that are often mistaken for this format. Each maps to the rest of a sentence
    # that starts with the file's name and says what the file is.
    lookalikes: ClassVar[Mapping[str, str]] = {}

    def recognizes(self, start: bytes) -> bool:
        """Whether a file with these first 64 bytes is of this format, whatever its name."""
        return bool(self.magic) and start.startswith(self.magic)

    def models(self, names: Iterable[str]) -> list[str]:
        """Return one file name for each model among `names`."""
        return files_ending(names, self.suffix) if self.suffix else []

    def models_in(self, listing: Listing) -> list[str]:
        """Like `models`. Override this if the names alone do not show which files are models."""
        return self.models(listing.names)

    def select(self, listing: Listing) -> Selection | None:
        """Select the fewest files that make one model, or return None if there is none."""
        if not (found := self.models_in(listing)):
            return None
        return self.files_of(pick_build(found, listing.tag, listing.where), listing)

    def files_of(self, model: str, listing: Listing) -> Selection:
        """Select `model`, a name from `models`, and the files that it needs."""
        return Selection(self.name, (model,))

    def check(self, weights: Weights) -> Weights:
        """Raise `InvalidModel` for damaged files, before any engine is given them."""
        return weights

    def fetch_tools(self) -> None:
        """Download any program that is needed to run such a model, and is missing."""

    def metadata(self, weights: Weights) -> Metadata:
        return Metadata()

    def side_folder(self, weights: Weights) -> Path:
        """Return the folder that has the model's tokenizer and settings."""
        if self.is_folder:
            return weights.path
        near = weights.path.parents[:2]
        return next((folder for folder in near if (folder / "tokenizer.json").is_file()), near[0])

    def tokenizer(self, weights: Weights) -> TokenizerSpec:
        return folder_tokenizer(self.side_folder(weights))

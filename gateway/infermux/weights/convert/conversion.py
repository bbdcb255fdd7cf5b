"""How safetensors become a format that an engine reads. Every method here may block."""

import abc
from collections.abc import Sequence
from pathlib import Path

from infermux.core.variant import Weights


class Conversion(abc.ABC):
    """One folder of safetensors, and what is to be made of it."""

    # What the log calls the result's format, and its precision.
    title: str
    precision: str

    @property
    @abc.abstractmethod
    def ending(self) -> str:
        """How the result's name ends in the cache. It must tell different results apart."""

    @abc.abstractmethod
    def check(self) -> None:
        """Raise `InvalidModel` if the conversion is sure to fail. Called before any download."""

    @abc.abstractmethod
    def write(self, shards: Sequence[Path], target: Path) -> None:
        """Make the file or the folder `target`, which the gateway then moves into its cache."""


class Converter(abc.ABC):
    """A plugin's way to make a format other than GGUF, for the engines that read that format."""

    format: str

    @abc.abstractmethod
    def plan(
        self, folder: Path, tag: str | None, name: str, *, gguf_embeds: bool
    ) -> Conversion | None:
        """Return the conversion for a model on its first use, or None to leave it to GGUF's.

        `folder` may hold only the model's JSON files so far. `tag` is the source's, in upper case,
        and `name` is for messages. `gguf_embeds` is true if an engine could embed with a GGUF.
        """

    @abc.abstractmethod
    def export(
        self, weights: Weights, flags: Sequence[object], target: Path, python: Path | None
    ) -> None:
        """Do `infermux convert`, in the environment of `python` if the user named one."""

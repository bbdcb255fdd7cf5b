"""Finding the model among a source's files, in a format that can be used."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from msgspec import structs

from infermux.core.errors import InvalidModel, quote
from infermux.core.installed import installed_plugins
from infermux.core.variant import Weights
from infermux.weights.formats.base import WeightsFormat
from infermux.weights.formats.gguf import VocabularyOnly
from infermux.weights.formats.names import files_ending
from infermux.weights.formats.types import Listing, Selection

# The registered formats, best first. If it is empty, the installed plugins' formats are used.
Formats = Sequence[WeightsFormat]
# Gemma's vocabulary, the largest in use, takes 15 MB.
_MAX_VOCABULARY_BYTES = 64 * 2**20


class OtherFormat(InvalidModel):
    """The source can be used only by an engine that reads one of `formats`."""

    formats: tuple[str, ...] = ()

    @classmethod
    def of(cls, cause: str, remedy: str, formats: Sequence[str]) -> "OtherFormat":
        error = cls(cause, remedy)
        error.formats = tuple(formats)
        return error


class NeedsEngine(OtherFormat):
    """The source could be converted. The remedy names the command that makes that possible."""


def or_installed(known: Formats) -> Formats:
    return known or installed_plugins().formats


def folder_listing(folder: Path) -> Listing:
    """List the files directly in a folder. An unreadable folder gives an empty listing."""
    # os.path.isfile returns False for a link into an unreadable folder, where Path.is_file raises.
    sizes = {file.name: file.stat().st_size for file in filter(os.path.isfile, folder.glob("*"))}
    return Listing(list(sizes), str(folder), sizes=sizes, folder=folder)


class ModelFinder:
    """Finds a model in one of the `readable` formats (by default, any). Its methods block.

    The other `known` formats are used only to explain a failure.
    """

    def __init__(
        self,
        readable: Collection[str] | None = None,
        known: Formats = (),
        *,
        converts: bool = False,
    ) -> None:
        self._converts = converts
        self._known = {each.name: each for each in or_installed(known)}
        self._readable = [name for name in self._known if readable is None or name in readable]

    def select(
        self, names: Collection[str], tag: str | None, where: str, folder: Path | None = None
    ) -> Selection:
        """Select the fewest files of a repository or folder that make one model.

        If `names` maps each file to its size, a GGUF that is only a vocabulary is skipped.
        """
        sizes = dict(names) if isinstance(names, Mapping) else {}
        vocabularies = self._vocabulary_only_ggufs(sizes)
        whole = [name for name in names if name not in vocabularies]
        listing = Listing(whole, where, tag, vocabularies, sizes, folder, self._converts)
        for name in self._readable:
            if selection := self._known[name].select(listing):
                return selection
        untagged = structs.replace(listing, tag=None)
        if tag and any(self._known[name].select(untagged) for name in self._readable):
            builds = ", ".join(files_ending(names, ".onnx"))
            raise InvalidModel(
                f"{where} has no build tagged {quote(tag)}.",
                "Leave the tag out"
                + (f", or take it from one of these: {builds}." if builds else "."),
            )
        raise self._no_model_error(untagged)

    def local(self, path: Path) -> Weights:
        """Find the model in a file or folder. A file's format is detected from its content."""
        if path.is_dir():
            return self._in_folder(path)
        if not path.is_file():
            raise InvalidModel(
                f"There is no file or folder at {path}.",
                'Correct the path, or give a hub id such as "org/name".',
            )
        with path.open("rb") as file:
            start = file.read(64)
        # Try folder formats last, since their files' signatures are the least specific.
        for each in sorted(self._known.values(), key=lambda each: each.is_folder):
            if each.recognizes(start):
                return self._named_file(path, each)
        for each in self._known.values():
            if what := each.lookalikes.get(path.suffix):
                raise InvalidModel(f"{path} {what}", f"Use the model's {each.suffix}.")
        if start.startswith(b"version https://git-lfs"):
            raise InvalidModel(
                f"{path} is a Git LFS pointer, not the model.", "Run `git lfs pull`."
            )
        raise InvalidModel(
            f"{path} is not a {self._titles()} file.",
            "If a download was cut short, fetch it again.",
        )

    def checked(self, folder: Path, selection: Selection, *, immutable: bool) -> Weights:
        reader, files = self._known[selection.format], tuple(folder / n for n in selection.weights)
        for file in files:
            if not file.is_file():
                raise InvalidModel(
                    f"{file} is missing.", "Put every part of the model in one folder."
                )
        weights = Weights(
            format=reader.name,
            path=folder if reader.is_folder else files[0],
            files=files,
            immutable=immutable,
            projector=folder / selection.projector if selection.projector else None,
            reader=reader,
            mtp_head=folder / selection.mtp_head if selection.mtp_head else None,
        )
        try:
            return reader.check(weights)
        except VocabularyOnly as error:
            if beside := self._compiled_models(child.name for child in files[0].parent.glob("*")):
                raise InvalidModel(error.cause, f"The model is {beside[0]}.") from None
            raise

    def _in_folder(self, folder: Path) -> Weights:
        os.scandir(folder).close()  # Raises if the folder is unreadable.
        listing = folder_listing(folder)
        selection = self.select(listing.sizes, None, str(folder), folder)
        reader = self._known[selection.format]
        if not reader.is_folder and len(models := reader.models_in(listing)) > 1:
            raise InvalidModel(
                f"{folder} holds several {_title(reader)} models: {', '.join(models)}.",
                "Name one of the files.",
            )
        return self.checked(folder, selection, immutable=False)

    def _named_file(self, path: Path, reader: WeightsFormat) -> Weights:
        if reader.name not in self._readable:
            reads = " and ".join(self._readable)
            raise OtherFormat.of(
                f"{path} is in the {reader.name} format, and the engine reads {reads}.",
                "Leave `engine` out, or choose another.",
                [reader.name],
            )
        if not reader.is_folder:
            selection = reader.files_of(path.name, folder_listing(path.parent))
            return self.checked(path.parent, selection, immutable=False)
        weights = ModelFinder([reader.name], [*self._known.values()]).local(path.parent)
        if path not in weights.files:
            raise InvalidModel(
                f"{path} is not part of the model in its folder.",
                f"Give it a folder of its own, and name it {weights.files[0].name}.",
            )
        return weights

    def _no_model_error(self, listing: Listing) -> OtherFormat:
        others = [name for name, each in self._known.items() if each.select(listing)]
        usable = ", ".join(self._readable)
        causes = [f"{listing.where} holds no model in a format that can be used here ({usable})."]
        for name in listing.vocabularies[:1]:
            causes.append(f"{name} is too small to hold weights: it is a vocabulary.")
        for each in self._known.values():
            for suffix, what in each.lookalikes.items():
                causes += [f"{name} {what}" for name in files_ending(listing.names, suffix)[:1]]
        remedy = f"Choose a source with {self._titles()} files. Safetensors need their config.json."
        if others:
            remedy = f"Choose an engine that reads {' or '.join(others)}, which it does hold."
        return OtherFormat.of(" ".join(causes), remedy, others)

    def _vocabulary_only_ggufs(self, sizes: Mapping[str, int]) -> list[str]:
        """List the GGUFs that are far too small to be the same model as a compiled one beside them.

        The hub offers llama.cpp commands for any repository with a GGUF, even one with no tensors.
        """
        largest = max((sizes[name] for name in self._compiled_models(sizes)), default=0)
        limit = min(largest // 10, _MAX_VOCABULARY_BYTES)
        return [name for name in files_ending(sizes, ".gguf") if sizes[name] < limit]

    def _compiled_models(self, names: Iterable[str]) -> list[str]:
        listed = list(names)
        return [n for each in self._known.values() if each.is_compiled for n in each.models(listed)]

    def _titles(self) -> str:
        titles = set(map(_title, self._known.values()))
        *most, last = sorted(titles, key=lambda t: (t[0] == ".", t.lower()))
        return f"{', '.join(most)} or {last}" if most else last


def _title(reader: WeightsFormat) -> str:
    return reader.title or reader.suffix or reader.name

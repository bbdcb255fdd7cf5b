"""What is on disk for a gateway's models, and which of it no config served here uses."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct

from infermux.catalog.entry import CatalogEntry
from infermux.control_plane.gateway import Gateway
from infermux.control_plane.served_configs import other_configs
from infermux.core.errors import ConfigError, InvalidModel
from infermux.core.paths import cache_dir, data_dir
from infermux.weights.convert.gguf_conversion import PROJECTOR_ENDING
from infermux.weights.convert.tools import is_converter
from infermux.weights.disk import remove
from infermux.weights.library import CONVERTED_VERSION, converted_label
from infermux.weights.sources.fetched import delete_fetched, fetched_files
from infermux.weights.sources.revisions import commit_of, commits_in_use
from infermux.weights.sources.source import HubSource, Source, parse_source, short_name


class Stored(Struct, frozen=True):
    path: str
    size: int
    # "yours" is whatever infermux did not fetch or make.
    kind: Literal["fetched", "converted", "yours", "converter", "cache", "engine"]
    used_by: tuple[str, ...] = ()
    # Other names for the same bytes, as when an update has left a repository's file unchanged.
    other_paths: tuple[str, ...] = ()

    @property
    def prunable(self) -> bool:
        return self.kind in ("fetched", "converted", "converter") and not self.used_by

    def delete(self) -> None:
        assert self.prunable
        for path in (*self.other_paths, self.path):
            (delete_fetched if self.kind == "fetched" else remove)(Path(path))


async def stored(gateway: Gateway) -> list[Stored]:
    entries = {entry: (entry.model, gateway.config.base) for entry in gateway.catalog.entries()}
    for other in other_configs(gateway.config.path):
        try:
            theirs = gateway.catalog.apart(other)
        except ConfigError as error:
            remedy = "Correct or delete that config, which has been served here."
            raise ConfigError(
                f"It is not known what another config uses. {error}", remedy
            ) from None
        entries |= {entry: (f"{entry.model} in {other.origin}", other.base) for entry in theirs}
    for entry in entries:
        await entry.resolve_local()
    tools = sorted(path for path in cache_dir("converters").glob("*/"))
    users: dict[Path, list[str]] = {}
    fetched, folder = fetched_files(), cache_dir("converted", CONVERTED_VERSION)
    converted = sorted((*folder.glob("*.gguf"), *folder.glob("*-openvino")))
    for entry, (user, base) in entries.items():
        files = {file.parent if file.parent in converted else file for file in _files(entry)}
        # If the variant's files are unknown or converted, keep all that its sources might need.
        if not entry.variant or any(file.parent == folder for file in files):
            for source in _sources(entry, base):
                files |= {f for f, facts in fetched.items() if _is_from(source, f, facts.repo)}
                if not entry.variant and isinstance(source, HubSource | Path):
                    label = re.escape(converted_label(short_name(source)))
                    files |= {f for f in converted if re.match(f"{label}-[0-9a-f]{{16}}-", f.name)}
        # A server's own command may name a file, by its path or by its repository.
        config = entry.config
        words = f"{config.options} {config.env} {config.source * (not files)}".casefold()
        words = words.replace("--", "/")
        files |= {file for file, facts in fetched.items() if facts.repo.casefold() in words}
        files |= {file for file in (*fetched, *converted) if file.name.casefold() in words}
        # A repository's model is not whole without its projector, even one that is not loaded.
        commits = {(fetched[file].repo, commit_of(file)) for file in fetched.keys() & files}
        projectors = (file for file in fetched if "mmproj" in file.name.lower())
        files |= {file for file in projectors if (fetched[file].repo, commit_of(file)) in commits}
        models = [f.name.rpartition("-")[0] for f in files if f.parent == folder]
        files |= {folder / f"{model}-{PROJECTOR_ENDING}" for model in models} & set(converted)
        files |= {tool for tool in tools if _may_need_tool(entry, tool, files, base)}
        for file in files:
            users.setdefault(file.resolve(), []).append(user)
    kinds = dict.fromkeys(fetched, "fetched") | dict.fromkeys(converted, "converted")
    kinds |= dict.fromkeys(tools, "converter")
    kinds |= dict.fromkeys(sorted(users.keys() - {file.resolve() for file in kinds}), "yours")
    links: dict[tuple[Path, str], list[Path]] = {}
    for file, kind in kinds.items():
        links.setdefault((file.resolve(), kind), []).append(file)
    found = []
    for (real, kind), (*older, file) in links.items():
        names, others = tuple(dict.fromkeys(users.get(real, ()))), tuple(map(str, older))
        found.append(Stored(str(file), _size(file), kind, names, others))  # type: ignore[arg-type]
    for path in sorted(cache_dir().glob("*")):
        if path.name not in ("converted", "converters"):
            found.append(Stored(str(path), _size(path), "cache"))
    engines = sorted(data_dir("engines").glob("*/"))
    return found + [Stored(str(path), _size(path), "engine") for path in engines]


def _may_need_tool(entry: CatalogEntry, tool: Path, files: set[Path], base: Path) -> bool:
    """Whether a variant may need a converter, for unconverted weights, or a tool for speech."""
    if entry.variant:
        is_speech = not entry.variant.capabilities.operations.isdisjoint({"speak", "transcribe"})
        return bool(entry.variant.weights) and is_speech and not is_converter(tool.name)
    folders = (source for source in _sources(entry, base) if isinstance(source, Path))
    waiting = (*files, *(file for folder in folders for file in folder.glob("*.safetensors")))
    return any(file.suffix == ".safetensors" for file in waiting)


def _files(entry: CatalogEntry) -> Iterator[Path]:
    if variant := entry.variant:
        yield from map(Path, variant.adapters)
        for weights in filter(None, (variant.weights, variant.draft)):
            yield from (*weights.files, *filter(None, (weights.projector, weights.mtp_head)))


def _sources(entry: CatalogEntry, base: Path) -> Iterator[Source]:
    for text in filter(None, (entry.config.source, entry.config.draft, entry.config.projector)):
        with contextlib.suppress(InvalidModel):
            yield parse_source(text, base)


def _is_from(source: Source, file: Path, repo: str) -> bool:
    if isinstance(source, Path):
        # The other shards, and a projector, lie beside it.
        return file.is_relative_to(source if source.is_dir() else source.parent)
    if not (isinstance(source, HubSource) and source.repo.casefold() == repo.casefold()):
        return False
    return not (commits := commits_in_use(source)) or commit_of(file) in commits


def _size(path: Path) -> int:
    total = 0
    for file in (f for f in path.rglob("*") if not f.is_symlink()) if path.is_dir() else [path]:
        with contextlib.suppress(OSError):
            total += file.stat().st_size * file.is_file()
    return total

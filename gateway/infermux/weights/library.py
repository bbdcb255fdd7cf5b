"""Getting a source's weights: find them, download them if need be, and convert them."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import structlog
from msgspec import structs

from infermux.core.engine import Weights
from infermux.core.errors import InvalidModel
from infermux.core.paths import cache_dir
from infermux.weights.companions import check_sha256
from infermux.weights.convert.choice import ToGguf, ToIr, conversion_for
from infermux.weights.disk import make_once
from infermux.weights.formats.finder import Formats, ModelFinder
from infermux.weights.formats.folder import has_own_graph
from infermux.weights.formats.types import Selection
from infermux.weights.sources.previews import Preview
from infermux.weights.sources.progress import Tracker
from infermux.weights.sources.source import HubSource, short_name

# Part of the path of every converted model. Raise it when the same input must convert differently.
CONVERTED_VERSION = "v1"

log = structlog.get_logger()


def obtain(
    source: HubSource | Path,
    readable: Iterable[str],
    *,
    fetch: bool,
    progress: Tracker | None = None,
    sha256: str | None = None,
    known: Formats = (),
    judge: Callable[[Preview], object] | None = None,
    gguf_embeds: bool = True,
) -> Weights | None:
    """Weights in one of the `readable` formats. Blocks.

    Without `fetch`, gives None rather than download or convert anything. `judge` sees what
    a download would fetch, even then, and may raise to stop it. `gguf_embeds` is false if the
    engines that read a GGUF can only generate from one.
    """
    readable, progress = set(readable), progress or Tracker()
    converts = bool(readable & {"gguf", "openvino"}) and "safetensors" not in readable
    finder = ModelFinder(
        {*readable, "safetensors"} if converts else readable, known, converts=converts
    )
    tag = source.tag.upper() if isinstance(source, HubSource) and source.tag else None
    name = source.repo if isinstance(source, HubSource) else str(source)

    def conversion_of(folder: Path) -> ToGguf | ToIr:
        return conversion_for(folder, readable, tag, name, gguf_embeds=gguf_embeds)

    def vet(folder: Path) -> None:
        if converts:
            conversion_of(folder).check()

    try:
        if isinstance(source, Path):
            weights: Weights | None = finder.local(source)
        else:
            from infermux.weights.sources import hub

            weights = hub.cached_weights(source, finder)
            if weights is None and (fetch or judge):
                with progress.stage("download"):
                    weights = hub.download(source, finder, vet, progress, judge)
        if weights and sha256:
            check_sha256(weights, sha256)
        if weights and fetch:
            weights.reader.fetch_tools()
        if weights is None or not (converts and weights.format == "safetensors"):
            return weights
        conversion = conversion_of(weights.path)
        target = _converted_path(short_name(source, known), weights, conversion.ending)
        if not target.exists():
            conversion.check()
            if not fetch:
                return None
            log.info(f"converting to {conversion.title}", source=name, weights=conversion.precision)
            progress.check()
            with progress.stage("conversion"):
                make_once(target, functools.partial(conversion.write, weights.files))
        if target.is_dir():
            return structs.replace(finder.local(target), immutable=True)
        return finder.checked(target.parent, Selection("gguf", (target.name,)), immutable=True)
    except OSError as error:
        raise InvalidModel(
            f"{error.filename or name} cannot be read ({error.strerror}).", "Check its permissions."
        ) from None


def converted_label(name: str) -> str:
    """How the name of a converted file begins."""
    return re.sub(r"[^\w.-]", "_", name.partition(":")[0])[:80]


def _converted_path(name: str, weights: Weights, ending: str) -> Path:
    """A path that changes whenever an input does."""
    digest = hashlib.sha256()
    side_files = [file for file in weights.path.iterdir() if file.suffix in (".json", ".jinja")]
    if not ending.endswith(".gguf") or has_own_graph(weights.path):
        side_files += weights.path.glob("[0-9]_*/*")
    # A hub snapshot is named by its commit, and other programs add files to it.
    for file in sorted(weights.files if weights.immutable else (*weights.files, *side_files)):
        stat = file.stat()
        changed = 0 if weights.immutable else stat.st_mtime_ns
        digest.update(repr((str(file), stat.st_size, changed)).encode())
    file_name = f"{converted_label(name)}-{digest.hexdigest()[:16]}-{ending}"
    return cache_dir("converted", CONVERTED_VERSION, file_name)

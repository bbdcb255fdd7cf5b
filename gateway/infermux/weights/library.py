"""Getting a source's weights: find them, download them if need be, and convert them."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import MappingProxyType

import structlog
from msgspec import structs

from infermux.core.errors import InvalidModel
from infermux.core.paths import cache_dir
from infermux.core.units import format_size
from infermux.core.variant import PlannedGguf, Weights
from infermux.weights.companions import check_sha256
from infermux.weights.convert.conversion import Conversion, Converter
from infermux.weights.convert.gguf_conversion import PROJECTOR_ENDING, ToGguf
from infermux.weights.disk import make_once, require_space
from infermux.weights.formats.finder import Formats, ModelFinder, OtherFormat
from infermux.weights.formats.folder import has_plain_layers, operation_in
from infermux.weights.formats.types import Selection
from infermux.weights.sources.previews import Preview
from infermux.weights.sources.progress import ProgressTracker
from infermux.weights.sources.source import HubSource, short_name

# Part of the path of every converted model. Raise it when the same input must convert differently.
CONVERTED_VERSION = "v1"

log = structlog.get_logger()


def obtain(
    source: HubSource | Path,
    readable: Iterable[str],
    *,
    fetch: bool,
    progress: ProgressTracker | None = None,
    sha256: str | None = None,
    known: Formats = (),
    converters: Mapping[str, Converter] = MappingProxyType({}),
    check_preview: Callable[[Preview], object] | None = None,
    gguf_embeds: bool = True,
    check_runnable: Callable[[PlannedGguf], object] = id,
    converts_projector: bool = True,
) -> Weights | None:
    """Return weights in one of the `readable` formats. Blocks.

    Without `fetch`, return None rather than download or convert anything.

    `check_preview` is called with what a download would fetch, even without `fetch`.
    `check_runnable` is called with the GGUF that a conversion would make, before the weights are
    fetched. Either may raise to stop. `gguf_embeds` is false if no engine could embed with a GGUF.
    """
    readable, progress = set(readable), progress or ProgressTracker()
    converts = bool(readable & {"gguf", *converters}) and "safetensors" not in readable
    gguf_embeds = gguf_embeds and "gguf" in readable
    finder = ModelFinder(
        {*readable, "safetensors"} if converts else readable, known, converts=converts
    )
    tag = source.tag.upper() if isinstance(source, HubSource) and source.tag else None
    name = source.repo if isinstance(source, HubSource) else str(source)

    download_bytes: int | None = None

    @functools.cache
    def conversion_of(folder: Path) -> Conversion:
        for converter in (each for each in converters.values() if each.format in readable):
            if conversion := converter.plan(folder, tag, name, gguf_embeds=gguf_embeds):
                return conversion
        if "gguf" not in readable:
            raise OtherFormat.of(
                f"{name} holds safetensors, which this engine does not read.",
                f"Export it with `infermux convert --to {min(readable & converters.keys())}`, "
                "or leave `engine` out.",
                ["safetensors"],
            )
        precision = tag or ("Q8_0" if operation_in(folder) == "generate" else "F16")
        return ToGguf(folder, precision, name, check_runnable, progress, converts_projector)

    @functools.cache
    def check_conversion(folder: Path, weights_bytes: int) -> None:
        """Log the disk space that the conversion takes, and fail now if it would fail later."""
        (conversion := conversion_of(folder)).check()
        if fetch and isinstance(conversion, ToGguf):
            _announce(conversion, weights_bytes, downloads=download_bytes is not None)
            with progress.stage("conversion"):
                conversion.dry_run()

    def on_preview(seen: Preview) -> None:
        nonlocal download_bytes
        download_bytes = sum(seen.files.values())
        if check_preview:
            check_preview(seen)

    def check_side_files(folder: Path) -> None:
        if converts:
            check_conversion(folder, download_bytes or 0)

    try:
        if isinstance(source, Path):
            weights: Weights | None = finder.local(source)
        else:
            from infermux.weights.sources import hub

            weights = hub.cached_weights(source, finder)
            if weights is None and (fetch or check_preview):
                with progress.stage("download"):
                    weights = hub.download(
                        source, finder, check_side_files, progress, on_preview, is_dry_run=not fetch
                    )
        if weights and sha256:
            check_sha256(weights, sha256)
        if weights and fetch:
            weights.reader.fetch_tools()
        if weights is None or not (converts and weights.format == "safetensors"):
            return weights
        conversion = conversion_of(weights.path)
        path_of = functools.partial(_converted_path, short_name(source, known), weights)
        target = path_of(conversion.ending)
        has_projector = isinstance(conversion, ToGguf) and conversion.has_projector
        projector = path_of(PROJECTOR_ENDING) if has_projector else None
        if not (target.exists() and (not projector or projector.exists())):
            size = sum(file.stat().st_size for file in weights.files)
            check_conversion(weights.path, size if download_bytes is None else download_bytes)
            if not fetch:
                return None
            log.info(f"converting to {conversion.title}", source=name, weights=conversion.precision)
            progress.check()
            with progress.stage("conversion"):
                make_once(target, functools.partial(conversion.write, weights.files))
                if projector and isinstance(conversion, ToGguf):
                    _make_projector(conversion, weights, projector)
        if target.is_dir():
            return structs.replace(finder.local(target), immutable=True)
        made = projector.name if projector and projector.exists() else None
        selection = Selection("gguf", (target.name,), projector=made)
        return finder.checked(target.parent, selection, immutable=True)
    except OSError as error:
        raise InvalidModel(
            f"{error.filename or name} cannot be read ({error.strerror}).", "Check its permissions."
        ) from None


def _make_projector(conversion: ToGguf, weights: Weights, target: Path) -> None:
    """Convert the projector. If that fails, the model still serves text."""
    try:
        if conversion.has_projector:
            make_once(target, functools.partial(conversion.write_projector, weights.files))
    except InvalidModel as error:
        log.warning("the model will take only text", source=conversion.name, reason=str(error))


def _announce(conversion: ToGguf, weights_bytes: int, *, downloads: bool) -> None:
    sizes = {
        "weights to download": weights_bytes * downloads,
        "torch and other tools to install, once": conversion.tool_bytes(),
        f"the {conversion.precision} GGUF": conversion.result_bytes(weights_bytes),
        "a temporary file": conversion.scratch_bytes(weights_bytes),
    }
    parts = ", ".join(f"{format_size(size)} for {what}" for what, size in sizes.items() if size)
    total = sum(sizes.values())
    log.info(
        "a model must be converted",
        source=conversion.name,
        disk=f"about {format_size(total)}: {parts}",
    )
    require_space(cache_dir(), total - weights_bytes * downloads)


def converted_label(name: str) -> str:
    """Return how the name of this model's converted files begins."""
    return re.sub(r"[^\w.-]", "_", name.partition(":")[0])[:80]


def _converted_path(name: str, weights: Weights, ending: str) -> Path:
    """Return the result's path in the cache, which changes whenever an input file does."""
    digest = hashlib.sha256()
    side_files = [file for file in weights.path.iterdir() if file.suffix in (".json", ".jinja")]
    if not ending.endswith(".gguf") or has_plain_layers(weights.path):
        side_files += weights.path.glob("[0-9]_*/*")
    # Skip a hub snapshot's side files: its path has the commit, and other programs add files.
    for file in sorted(weights.files if weights.immutable else (*weights.files, *side_files)):
        stat = file.stat()
        changed = 0 if weights.immutable else stat.st_mtime_ns
        digest.update(repr((str(file), stat.st_size, changed)).encode())
    file_name = f"{converted_label(name)}-{digest.hexdigest()[:16]}-{ending}"
    return cache_dir("converted", CONVERTED_VERSION, file_name)

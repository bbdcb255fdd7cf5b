"""Reading a model's metadata through the format of its weights."""

import functools
from pathlib import Path

import msgspec

from infermux.core.errors import InvalidModel
from infermux.core.variant import Weights
from infermux.system.files import edition_of
from infermux.weights.formats.base import WeightsFormat
from infermux.weights.formats.finder import or_installed
from infermux.weights.formats.folder import FolderFormat
from infermux.weights.formats.gguf_header import read_header
from infermux.weights.formats.types import Metadata


def format_of(weights: Weights) -> WeightsFormat:
    """Return the weights' format. Weights that an engine built itself may have only its name."""
    carried: WeightsFormat | None = weights.reader
    if carried and carried.name == weights.format:
        return carried
    return next((each for each in or_installed(()) if each.name == weights.format), FolderFormat())


def read_metadata(weights: Weights) -> Metadata:
    """Read and validate a model's metadata. Blocks for up to a second on a large vocabulary."""
    try:
        # A damaged file can put a value of any type in any field.
        return msgspec.convert(
            msgspec.structs.asdict(format_of(weights).metadata(weights)), Metadata
        )
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise InvalidModel(
            f"{weights.path} has damaged metadata ({error}).", "Fetch the model again."
        ) from None


def side_folder(weights: Weights) -> Path:
    """Return the folder that has the model's tokenizer and settings."""
    return format_of(weights).side_folder(weights)


def file_sizes(weights: Weights) -> dict[str, int]:
    """Return the size of each weights file and projector that still exists, by name. Blocks."""
    files = (*weights.files, *filter(None, [weights.projector]))
    top = weights.path if weights.path.is_dir() else None
    sizes = {}
    for file in filter(Path.is_file, files):
        name = file.relative_to(top).as_posix() if top and top in file.parents else file.name
        sizes[name] = file.stat().st_size
    return sizes


def token_ids(weights: Weights, names: tuple[str, ...]) -> dict[str, int]:
    """Return the id of each special token in `names` that the model has. Blocks."""
    try:
        return _token_ids(weights, names, edition_of(weights.files[0]))
    except (OSError, ValueError, InvalidModel):
        return {}


@functools.lru_cache(maxsize=64)
def _token_ids(weights: Weights, names: tuple[str, ...], edition: object) -> dict[str, int]:
    wanted = set(names)
    if weights.format == "gguf":
        tokens = read_header(weights.path).get("tokenizer.ggml.tokens", ())
        return {token: index for index, token in enumerate(tokens) if token in wanted}
    reader = format_of(weights)
    file = reader.side_folder(weights) / "tokenizer.json"
    text = reader.tokenizer(weights).text or file.read_bytes()
    added = msgspec.json.decode(text, type=_Tokenizer).added_tokens
    return {token.content: token.id for token in added if token.content in wanted}


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Tokenizer(msgspec.Struct):
    added_tokens: list[_AddedToken] = []

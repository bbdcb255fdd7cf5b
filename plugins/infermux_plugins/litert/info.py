"""What LiteRT-LM finds in a bundle's graphs, read in a child process. Reading blocks."""

import sys
from importlib.util import find_spec
from pathlib import Path

import msgspec

from infermux.sdk import EngineFailed, InvalidModel, output_of

_SCRIPT = Path(__file__).with_name("info_script.py")


class BundleInfo(msgspec.Struct, frozen=True):
    # The longest context. Only a dynamic one takes less memory when a shorter one is set.
    context: int
    dynamic: bool
    speculates: bool
    # The most tokens that an image takes, or -1.
    image_tokens: int
    # For each of the bundle's modalities, some of "cpu", "gpu" and "npu", best first.
    backends: dict[str, list[str]]


def read_info(path: Path) -> BundleInfo:
    package = find_spec("litert_lm")
    assert package and package.origin, "the engine is available"
    folder = Path(package.origin).parents[1]
    try:
        printed = output_of([sys.executable, "-P", str(_SCRIPT), str(folder), str(path)], {})
    except EngineFailed as error:
        cause = f"LiteRT-LM cannot read {path}: {error.cause}"
        raise InvalidModel(cause, "Fetch it again, or upgrade litert-lm-api.") from None
    return msgspec.json.decode(printed.splitlines()[-1], type=BundleInfo)

"""What LiteRT-LM finds in a bundle's graphs. A child asks, so that the gateway loads no library."""

import sys
from importlib.util import find_spec
from pathlib import Path

import msgspec

from infermux.sdk import EngineFailed, InvalidModel, output_of

_SCRIPT = """
import json, sys
sys.path.append(sys.argv[1])
import litert_lm
with litert_lm.ModelInfo(sys.argv[2]) as info:
    kinds, takes = litert_lm.LiteRtLmModality, info.input_modalities
    modalities = {"text": (kinds.TEXT, True), "image": (kinds.VISION, takes.vision),
              "audio": (kinds.AUDIO, takes.audio)}
    print(json.dumps({
        "context": info.max_context_tokens,
        "dynamic": info.is_dynamic_context,
        "speculates": bool(info.llm and info.llm.has_speculative_decoding_support()),
        "image_tokens": info.max_vision_token_budget,
        "backends": {name: info.supported_backends_for_modality(kind)
                     for name, (kind, taken) in modalities.items() if taken},
    }))
"""


class Info(msgspec.Struct, frozen=True):
    # The longest that it can be given. Only a dynamic one takes less memory for less.
    context: int
    dynamic: bool
    speculates: bool
    # The most that an image takes, or -1.
    image_tokens: int
    # For each modality that it takes, some of "cpu", "gpu" and "npu", best first.
    backends: dict[str, list[str]]


def read_info(path: Path) -> Info:
    """Blocks."""
    package = find_spec("litert_lm")
    assert package and package.origin, "the engine is available"
    folder = Path(package.origin).parents[1]
    try:
        printed = output_of([sys.executable, "-P", "-c", _SCRIPT, str(folder), str(path)], {})
    except EngineFailed as error:
        cause = f"LiteRT-LM cannot read {path}: {error.cause.partition(' failed: ')[2]}"
        raise InvalidModel(cause, "Fetch it again, or upgrade litert-lm-api.") from None
    return msgspec.json.decode(printed.splitlines()[-1], type=Info)

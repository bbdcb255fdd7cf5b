"""How many tokens an image becomes. OpenVINO doesn't say, so only known models take images."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Takes a height and a width.
Counter = Callable[[int, int], int]


def image_counter(folder: Path) -> Counter | None:
    def read(name: str) -> Any:
        path = folder / name
        return json.loads(path.read_bytes()) if path.is_file() else {}

    if not (folder / "openvino_vision_embeddings_model.xml").is_file():
        return None
    config = read("config.json")
    if config.get("model_type") == "gemma3":
        # With a marker and a blank line on each side.
        return lambda height, width: int(config.get("mm_tokens_per_image", 256)) + 4
    if config.get("model_type") != "gemma4":
        return None
    settings = read("processor_config.json").get("image_processor", {})
    most = (read("preprocessor_config.json") | settings).get("max_soft_tokens", 280)

    def count(height: int, width: int) -> int:
        """The largest grid of the image's shape, between two markers."""
        scale = math.sqrt(most / (height * width))
        return max(math.floor(height * scale), 1) * max(math.floor(width * scale), 1) + 2

    return count

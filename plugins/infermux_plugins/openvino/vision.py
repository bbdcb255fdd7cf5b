"""How many tokens an image becomes. OpenVINO doesn't say, so only known models take images."""

import math
from collections.abc import Callable
from pathlib import Path

from infermux.sdk import read_json

# Takes an image's height and width, and returns its number of tokens.
ImageTokenCounter = Callable[[int, int], int]


def image_counter(folder: Path) -> ImageTokenCounter | None:
    if not (folder / "openvino_vision_embeddings_model.xml").is_file():
        return None
    config = read_json(folder / "config.json")
    if config.get("model_type") == "gemma3":
        # With a marker and a blank line on each side.
        return lambda height, width: int(config.get("mm_tokens_per_image", 256)) + 4
    if config.get("model_type") != "gemma4":
        return None
    settings = read_json(folder / "processor_config.json").get("image_processor", {})
    settings = read_json(folder / "preprocessor_config.json") | settings
    max_tokens = settings.get("max_soft_tokens", 280)

    def count(height: int, width: int) -> int:
        """Count the largest grid with the image's aspect ratio, plus two markers."""
        scale = math.sqrt(max_tokens / (height * width))
        return max(math.floor(height * scale), 1) * max(math.floor(width * scale), 1) + 2

    return count

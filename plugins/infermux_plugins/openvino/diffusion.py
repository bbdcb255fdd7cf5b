"""Image generation, through GenAI's pipeline."""

import io
import random
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openvino_genai as genai
from PIL import Image

from infermux.sdk import (
    ContextLengthExceeded,
    GenerateImage,
    Images,
    InvalidRequest,
    TaskBackend,
    read_json,
)
from infermux_plugins.openvino.support import native_message

# Errors with these words mean that the pipeline refused a setting. Any other error is a fault.
_REFUSALS = {"divisible": "size", "egative prompt": "negative_prompt", "timesteps": "steps"}


class DiffusionBackend(TaskBackend):
    def __init__(self, pipeline: Any, folder: Path) -> None:
        self._pipeline = pipeline
        # In a model with several text encoders, the last takes the most tokens.
        last = max(file.parent for file in folder.glob("tokenizer*/openvino_tokenizer.xml"))
        self._tokenizer = genai.Tokenizer(last)
        self._window: int = pipeline.get_generation_config().max_sequence_length
        if self._window <= 0:
            self._window = read_json(last / "tokenizer_config.json").get("model_max_length", 77)

    def images(self, task: GenerateImage, abandoned: threading.Event) -> Iterator[Images]:
        if not task.truncate:
            self._check_length(task.prompt, "prompt")
            self._check_length(task.negative_prompt or "", "negative_prompt")
        width, height = task.size or (None, None)
        given = {
            "width": width,
            "height": height,
            "negative_prompt": task.negative_prompt,
            "num_inference_steps": task.steps,
            "guidance_scale": task.guidance,
            "callback": lambda *_: abandoned.is_set(),
        }
        settings = {name: value for name, value in given.items() if value is not None}
        first = random.getrandbits(31) if task.seed is None else task.seed
        # One at a time, so that memory does not grow with their number.
        for seed in range(first, first + task.count):
            try:
                made = self._pipeline.generate(task.prompt, rng_seed=seed, **settings)
            except RuntimeError as error:
                for words, param in _REFUSALS.items():
                    if words in str(error):
                        cause = f"This model cannot take that `{param}`: {native_message(error)}."
                        raise InvalidRequest(cause, "Change it.", param=param) from None
                raise
            if abandoned.is_set():
                return
            file = io.BytesIO()
            Image.fromarray(made.data[0]).save(file, "PNG", compress_level=3)
            yield Images([file.getvalue()])

    def _check_length(self, text: str, param: str) -> None:
        """Refuse a text that is too long, which the pipeline would truncate silently."""
        count = self._tokenizer.encode(text, max_length=2**20).input_ids.shape[1]
        if count > self._window:
            raise ContextLengthExceeded(
                f"`{param}` has {count} tokens, and this model reads {self._window}.",
                "Shorten it, or set `truncate = true` for the model.",
                param=param,
            )

    def close(self) -> None:
        self._pipeline = self._tokenizer = None

"""A folder of safetensors to a GGUF: by our converter if it can, since that needs no torch."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from infermux.core.errors import InvalidModel, did_you_mean, quote
from infermux.core.variant import PlannedGguf
from infermux.weights.convert import llama_cpp, tools
from infermux.weights.convert.conversion import Conversion
from infermux.weights.disk import require_space, scratch_beside
from infermux.weights.formats.finder import NeedsEngine, OtherFormat
from infermux.weights.formats.side_files import read_json
from infermux.weights.sources.progress import ProgressTracker, progress_bar

# Roughly the bits that a weight takes. Smaller types than these need an importance matrix.
BITS_PER_WEIGHT = {
    "Q2_K": 3.2,
    "IQ3_S": 3.7,
    "IQ3_M": 3.8,
    "Q3_K_S": 3.7,
    "Q3_K_M": 4.1,
    "Q3_K_L": 4.4,
    "IQ4_XS": 4.5,
    "IQ4_NL": 4.7,
    "Q4_0": 4.7,
    "Q4_1": 5.2,
    "Q4_K_S": 4.8,
    "Q4_K_M": 5.0,
    "Q5_0": 5.6,
    "Q5_1": 6.1,
    "Q5_K_S": 5.6,
    "Q5_K_M": 5.8,
    "Q6_K": 6.6,
    "Q8_0": 8.5,
    "F16": 16,
    "BF16": 16,
    "F32": 32,
}
PROJECTOR_ENDING = "mmproj-F16.gguf"
_ENCODERS = ("vision_config", "audio_config", "vision_encoder", "whisper_config")
_ELSEWHERE = 'use a GGUF of it ("org/name-GGUF:Q4_K_M"), or an engine that reads safetensors.'


@dataclass
class ToGguf(Conversion):
    title = "GGUF"
    folder: Path
    precision: str
    # What messages call the model.
    name: str
    # Raises if no engine could run the result.
    check_runnable: Callable[[PlannedGguf], object] = id
    progress: ProgressTracker = field(default_factory=ProgressTracker)
    wants_projector: bool = True
    # An environment that has what llama.cpp's converter needs, in place of our own.
    python: Path | None = None

    @property
    def ending(self) -> str:
        return f"{self.precision}.gguf"

    @property
    def has_projector(self) -> bool:
        """Until llama.cpp's converter has been fetched, assume that it can make a projector."""
        config = read_json(self.folder / "config.json")
        if not (self.wants_projector and any(map(config.get, _ENCODERS))):
            return False
        return not llama_cpp.converter_is_here() or llama_cpp.support_for(config).projector

    def check(self) -> None:
        if self.precision not in BITS_PER_WEIGHT:
            tag = quote(self.precision)
            cause = f"{self.name} holds safetensors, which cannot be converted to {tag}."
            raise OtherFormat.of(cause, did_you_mean("", BITS_PER_WEIGHT), ["safetensors"])
        if not self._own_converter and llama_cpp.converter_is_here():
            self._check_supported()
        self.check_runnable(self._planned(self._own_converter))
        if self._needs_quantizer and not llama_cpp.find_quantizer():
            cause = f"Making a {self.precision} of {self.name} needs llama.cpp's quantizer."
            error = NeedsEngine.of(cause, "Run `infermux engines install llamacpp`.", [])
            raise error.fixed_by_installing("llamacpp")

    def dry_run(self) -> None:
        """Fetch llama.cpp's converter if it is needed, and try it without the weights."""
        if self._own_converter:
            return
        self._check_supported()
        try:
            architecture = llama_cpp.trial_architecture(self.folder, self.python)
        except InvalidModel as error:
            raise self._unconvertible(f"llama.cpp cannot convert {self.name}. {error}") from None
        self.check_runnable(self._planned(architecture))

    def result_bytes(self, weights_bytes: int) -> int:
        config = read_json(self.folder / "config.json")
        bits = 32 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 16
        return int(weights_bytes * BITS_PER_WEIGHT[self.precision] / bits)

    def scratch_bytes(self, weights_bytes: int) -> int:
        """Return the disk space for the unquantized GGUF, which is deleted afterwards."""
        return weights_bytes if self._needs_quantizer else 0

    def tool_bytes(self) -> int:
        """Return the disk space for tools that are yet to be installed."""
        return 0 if self._own_converter or self.python else tools.converters_bytes_to_fetch()

    def write(self, shards: Sequence[Path], target: Path) -> None:
        size = sum(shard.stat().st_size for shard in shards)
        if not self._own_converter or self._needs_quantizer:
            require_space(target.parent, self.result_bytes(size) + self.scratch_bytes(size))
        if not self._needs_quantizer:
            self._convert(shards, self.precision, target)
            return
        with scratch_beside(target) as scratch:
            self._convert(shards, self._unquantized, whole := scratch / "whole.gguf")
            with self._progress(f"Quantizing to {self.precision}") as advance:
                llama_cpp.quantize(whole, target, self.precision, advance)

    def write_projector(self, shards: Sequence[Path], target: Path) -> None:
        with self._progress("Converting its projector") as advance:
            flags = "--mmproj", "--outtype", "f16"
            llama_cpp.convert(self.folder, shards, target, flags, advance, self.python)

    def _convert(self, shards: Sequence[Path], precision: str, target: Path) -> None:
        from infermux.weights.convert import bert_to_gguf, to_gguf

        if self._own_converter == "bert":
            bert_to_gguf.convert(self.folder, shards, precision, target)
            return
        with self._progress(f"Converting to {precision}") as advance:
            if self._own_converter:
                to_gguf.convert(self.folder, shards, precision, target, advance)
            else:
                flags = "--outtype", precision.lower()
                llama_cpp.convert(self.folder, shards, target, flags, advance, self.python)

    @functools.cached_property
    def _own_converter(self) -> str | None:
        """The architecture that one of our own converters would write, if either takes it."""
        from infermux.weights.convert import bert_to_gguf, to_gguf

        if bert_to_gguf.takes(self.folder, self.precision):
            return "bert"
        try:
            return to_gguf.convertible(self.folder, self.name).architecture
        except to_gguf.UnsupportedModel:
            return None
        except InvalidModel as error:
            raise OtherFormat.of(error.cause, error.remedy, ["safetensors"]) from None

    @property
    def _needs_quantizer(self) -> bool:
        also = ("Q4_0",) if self._own_converter else ()
        return self.precision not in (*llama_cpp.DIRECT_TYPES, *also)

    @property
    def _unquantized(self) -> str:
        """The 16-bit type that holds the model's weights without loss."""
        config = read_json(self.folder / "config.json")
        return "F16" if "float16" in (config.get("dtype"), config.get("torch_dtype")) else "BF16"

    def _planned(self, architecture: str | None) -> PlannedGguf:
        model_type = str(read_json(self.folder / "config.json").get("model_type"))
        return PlannedGguf(
            precision=self.precision,
            model_type=model_type,
            architecture=architecture,
            has_projector=self.has_projector,
        )

    def _check_supported(self) -> None:
        config = read_json(self.folder / "config.json")
        if not llama_cpp.support_for(config).model:
            kind = quote(llama_cpp.class_names(config)[0])
            packed = ", as it is quantized" if config.get("quantization_config") else ""
            raise self._unconvertible(
                f"{self.name} holds safetensors of {kind}, which this llama.cpp's converter does"
                f" not know{packed}."
            )

    def _unconvertible(self, cause: str) -> OtherFormat:
        remedy = f"Run `infermux engines update` for the latest converter, or {_ELSEWHERE}"
        return OtherFormat.of(cause, remedy, ["safetensors"])

    @contextlib.contextmanager
    def _progress(self, label: str) -> Iterator[llama_cpp.Advance]:
        with progress_bar(f"{self.name}: {label}", 100, "%") as bar:

            def advance(share: float) -> None:
                self.progress.check()
                bar.update(max(int(100 * share) - bar.n, 0))

            yield advance
            advance(1)

"""llama.cpp's own converter and quantizer, which run as child processes. All of this blocks."""

import contextlib
import functools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from infermux.core.builds import Installation, installation
from infermux.system.environment import inherited
from infermux.system.files import link
from infermux.system.processes import find_program
from infermux.weights.convert import source_package, tools
from infermux.weights.disk import scratch_beside
from infermux.weights.formats.gguf_header import read_header

CONVERTER_SCRIPT = "convert_hf_to_gguf.py"
# The types that the converter writes itself. The quantizer makes any other from 16 bits.
DIRECT_TYPES = ("Q8_0", "F16", "BF16", "F32")
# A progress callback. It gets the share of the work that is done, and may raise to cancel.
Advance = Callable[[float], object]
_INSTALLED_AS = "llama-server"
_CONVERTER_PARTS = ("conversion", "gguf-py/gguf", "models/templates")
_BUILT_IN_VOCABULARIES = ("models/ggml-vocab-gpt-neox.gguf", "models/ggml-vocab-llama-spm.gguf")
_SIDE_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken")
_INDEX = "model.safetensors.index.json"
_WRITING, _TENSOR_COUNT = re.compile(r"Writing: +(\d+)%"), re.compile(r"\[ *(\d+)/ *(\d+)\]")


class Support(NamedTuple):
    """Whether the converter can make a model's GGUF, and its projector."""

    model: bool
    projector: bool


def copy_converter(checkout: Path, new: Installation) -> None:
    """Copy a checkout's converter into an installation, so that both know the same models."""
    target = new.folder / "converter"
    for part in filter(lambda part: (checkout / part).is_dir(), _CONVERTER_PARTS):
        shutil.copytree(checkout / part, target / part)
    for part in (CONVERTER_SCRIPT, *_BUILT_IN_VOCABULARIES):
        if (checkout / part).is_file():
            (target / part).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(checkout / part, target / part)


def converter_is_here() -> bool:
    return bool(_installed_converter()) or source_package.is_fetched()


def _installed_converter() -> Path | None:
    found = installation(_INSTALLED_AS)
    return found.folder / "converter" if found and (found.folder / "converter").is_dir() else None


def _converter() -> Path:
    """Return the folder of the installed build's converter, or else of the pinned build's."""
    return _installed_converter() or source_package.source_package() / "vendor/llama.cpp"


def find_quantizer() -> Path | None:
    found = installation(_INSTALLED_AS)
    if found and (own := found.program("llama-quantize")).is_file():
        return own
    return Path(on_path).absolute() if (on_path := find_program("llama-quantize")) else None


def class_names(config: dict[str, Any]) -> list[str]:
    """List the class names by which the converter may know a model."""
    inner = (config.get(key) for key in ("text_config", "vision_config"))
    parts = [config, *(part for part in inner if isinstance(part, dict))]
    listed = [part.get("architectures") for part in parts]
    names = [str(one[0]) for one in listed if isinstance(one, list) and one]
    return names or [str(config.get("model_type"))]


def support_for(config: dict[str, Any]) -> Support:
    """Search the converter's source for the model, since importing it would need torch."""
    models, projectors, everything = _registered_names(_converter())
    quantization = config.get("quantization_config")
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    names = [f'"{name}"' for name in class_names(config)]
    unpacks = not method or f'"{method}"' in everything
    return Support(
        unpacks and any(name in models for name in names), any(name in projectors for name in names)
    )


@functools.cache
def _registered_names(folder: Path) -> tuple[str, str, str]:
    """Return the source of the converter's table of models, of projectors, and all its source."""
    files = (folder / CONVERTER_SCRIPT, *folder.glob("conversion/*.py"))
    everything = "".join(file.read_text("utf-8") for file in files)
    maps = re.search(r"(?s)TEXT_MODEL_MAP\b(.*?\n\}).*?MMPROJ_MODEL_MAP\b(.*?\n\})", everything)
    return (maps[1], maps[2], everything) if maps else (everything, everything, everything)


def trial_architecture(folder: Path, python: Path | None = None) -> str:
    """Convert only the config and the tokenizer, which is where most conversions fail."""
    with tempfile.TemporaryDirectory() as scratch:
        convert(folder, (), target := Path(scratch, "trial.gguf"), ["--vocab-only"], int, python)
        return read_header(target).architecture


def convert(
    folder: Path,
    shards: Sequence[Path],
    target: Path,
    flags: Sequence[str],
    advance: Advance,
    python: Path | None = None,
) -> None:
    def on_line(line: str) -> None:
        advance(int(found[1]) / 100 if (found := _WRITING.search(line)) else 0)

    python = python or tools.converters_python()
    with _without_code(folder, shards, target) as (scratch, model):
        # The converter would otherwise fetch code from any repository that a config names.
        env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch), "HF_HUB_CACHE": str(scratch)}
        # The converter renames a projector without this prefix, and treats braces as a pattern.
        output = scratch / "mmproj-converted.gguf"
        command = python, _converter() / CONVERTER_SCRIPT, model, "--outfile", output, *flags
        tools.run(*command, env=inherited() | env, cwd=scratch, on_line=on_line)
        output.replace(target)


def quantize(source: Path, target: Path, precision: str, advance: Advance) -> None:
    def on_line(line: str) -> None:
        advance(int(found[1]) / int(found[2]) if (found := _TENSOR_COUNT.match(line)) else 0)

    # The quantizer loads whatever looks like a backend from its working folder.
    with tempfile.TemporaryDirectory() as empty:
        command = find_quantizer(), source.absolute(), target.absolute(), precision
        tools.run(*command, env=inherited(), cwd=Path(empty), on_line=on_line)


@contextlib.contextmanager
def _without_code(
    folder: Path, shards: Sequence[Path], target: Path
) -> Iterator[tuple[Path, Path]]:
    """Yield a scratch folder, and the model in it without code, which the converter would run."""
    with scratch_beside(target) as scratch:
        (model := scratch / "model").mkdir()
        for file in (*folder.glob("*"), *folder.glob("[0-9]_*/*")):
            if file.suffix in _SIDE_FILES and file.is_file() and (shards or file.name != _INDEX):
                (copy := model / file.relative_to(folder)).parent.mkdir(exist_ok=True)
                copy.write_bytes(_without_auto_map(file))
        for shard in shards:
            (name := model / shard.relative_to(folder)).parent.mkdir(exist_ok=True)
            link(name, shard.resolve())
        yield scratch, model


def _without_auto_map(file: Path) -> bytes:
    """Drop `auto_map` from a config, so that Transformers uses only its built-in classes."""
    data = file.read_bytes()
    if not file.name.endswith("config.json"):
        return data
    with contextlib.suppress(ValueError, RecursionError):
        settings = json.loads(data, object_hook=lambda node: _without_key(node, "auto_map"))
        return json.dumps(settings).encode()
    return b"{}"


def _without_key(node: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in node.items() if name != key}

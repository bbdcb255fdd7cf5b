"""A model's graph, made ready for `PagedDecoder`."""

import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import openvino_genai as genai
from openvino import opset13
from openvino._offline_transformations import paged_attention_transformation

from infermux.sdk import Weights, cache_dir, link
from infermux_plugins.openvino.paged import CACHE_PREFIXES, INPUTS, LOGIT_ROWS

_IR = "openvino_model.xml"
# The operations that may lie between the LM head and the logits, since none mixes tokens.
_ELEMENTWISE_OPS = {"Add", "Convert", "Divide", "Multiply", "Tanh"}


def paged_graph(core: Any, weights: Weights, *, keep: bool) -> Any | None:
    """Return the graph with paged attention, or None if it is unsupported (e.g. a hybrid model)."""
    with _as_ir(weights, keep=keep) as folder:
        graph = core.read_model(folder / _IR)
    try:
        paged_attention_transformation(graph)
    except RuntimeError:
        return None
    head = graph.get_results()[0].input_value(0).node
    while head.get_type_name() in _ELEMENTWISE_OPS:
        head = head.input_value(0).node
    if head.get_type_name() != "MatMul" or len(graph.outputs) > 1:
        return None
    # Compute only the logits that are needed. A whole prompt's are much of a small model's work.
    rows = opset13.parameter([-1], np.int64, name=LOGIT_ROWS)
    rows.output(0).set_names({LOGIT_ROWS})
    head.input(0).replace_source_output(opset13.gather(head.input_value(0), rows, 0).output(0))
    graph.add_parameters([rows])
    graph.validate_nodes_and_infer_types()
    names = {port.any_name for port in graph.inputs if not port.any_name.startswith(CACHE_PREFIXES)}
    return graph if names == INPUTS.keys() else None


@contextlib.contextmanager
def _as_ir(weights: Weights, *, keep: bool) -> Iterator[Path]:
    if weights.format != "gguf":
        yield weights.path
    elif keep:
        yield _cached_ir(weights.path.resolve())
    else:
        with tempfile.TemporaryDirectory() as name:
            _convert(weights.path.resolve(), Path(name))
            yield Path(name)


def _cached_ir(gguf: Path) -> Path:
    """Return a GGUF's IR, which takes seconds to make and so is cached until the file changes."""
    stat, home = gguf.stat(), cache_dir("openvino", "v1", _digest(gguf.as_posix()))
    kept = home / _digest((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, genai.__version__))
    home.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(home.with_suffix(".lock")):
        if not kept.is_dir():
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=home) as name:
                (made := Path(name, "ir")).mkdir()
                _convert(gguf, made)
                made.rename(kept)
    return kept


def _convert(gguf: Path, folder: Path) -> None:
    """Convert with a pipeline, the only GGUF reader. It saves the IR, then fails on device NONE."""
    link(named := folder / "model.gguf", gguf)
    try:
        genai.LLMPipeline(named, "NONE", enable_save_ov_model=True, ATTENTION_BACKEND="SDPA")
    except RuntimeError as error:
        if '"NONE"' not in str(error):
            raise
    for file in (named, *folder.glob("*tokenizer*")):
        file.unlink()


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

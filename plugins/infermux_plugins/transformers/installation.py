"""What the installed libraries can do, from their files. Importing them takes many seconds."""

import re
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

_MODEL_TABLES = re.compile(
    r"^MODEL_FOR_(?:CAUSAL_LM|IMAGE_TEXT_TO_TEXT|MULTIMODAL_LM)_MAPPING_NAMES = .*?^\)",
    re.MULTILINE | re.DOTALL,
)
_BUILDS = {"hip": "rocm", "cuda": "cuda", "xpu": "intel-gpu"}


def _read_source(package: str, file: str) -> str:
    spec = find_spec(package)
    path = Path(spec.origin).parent / file if spec and spec.origin else None
    return path.read_text("utf-8") if path and path.is_file() else ""


def torch_gpu_kind() -> str | None:
    """Return the kind of card that torch was built for."""
    text = _read_source("torch", "version.py")
    built = (k for name, k in _BUILDS.items() if re.search(rf"^{name}\b.*= *['\"]", text, re.M))
    return next(built, None)


def can_generate(model_type: str) -> bool:
    """Return whether Transformers has such a generative model. If in doubt, let a load decide."""
    tables = _MODEL_TABLES.findall(_read_source("transformers", "models/auto/modeling_auto.py"))
    return not tables or any(f'"{model_type}",' in table for table in tables)


def has_optimum() -> bool:
    return any(True for _ in metadata.distributions(name="optimum-intel"))

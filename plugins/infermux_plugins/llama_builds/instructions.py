"""Comparing the vector instructions that a build uses with those that this CPU has."""

import importlib
import re

from infermux.sdk.unstable import BuildReport

# Without one of these, llama.cpp's kernels are several times slower. Maps its names to NumPy's.
_ESSENTIAL_FEATURES = {"AVX": "AVX", "AVX2": "AVX2", "DOTPROD": "ASIMDDP"}
_VECTOR = re.compile(r"S+E\d|AVX\w*|FMA|F16C|AMX\w*|NEON|DOTPROD|MATMUL_INT8|S[VM]E|RISCV_V|VSX")


def from_system_info(text: str) -> BuildReport:
    """Parse llama.cpp's system_info line, as in "CPU : AVX = 1 | AVX2 = 1 |"."""
    backends = tuple(dict.fromkeys(re.findall(r"(\w+) : ", text)))
    features = re.findall(r"(\w+) = 1\b", text.partition("CPU : ")[2])
    used = tuple(filter(_VECTOR.fullmatch, features))
    # NumPy asks the CPU itself, on every operating system.
    present = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    supported = [name for name, alias in _ESSENTIAL_FEATURES.items() if present.get(alias)]
    missing = [name for name in supported if name not in used]
    return BuildReport(
        backends=backends,
        instructions=used,
        missing_instructions=tuple(missing) if "CPU" in backends else (),
    )

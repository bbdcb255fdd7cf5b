"""The environment variables that child processes inherit, which exclude our secrets."""

import os
import re

# What a program needs to start, and to find its cards' drivers. Without SYSTEMROOT, a program on
# Windows cannot even open a socket.
_FOR_DRIVERS = re.compile(
    r"(DY)?LD_LIBRARY_PATH|SYSTEMROOT|HSA_OVERRIDE_GFX_VERSION|OCL_ICD_\w+"
    r"|VK_(ICD_FILENAMES|DRIVER_FILES)|GGML_VK_VISIBLE_DEVICES"
)
_INHERITED = re.compile(
    rf"{_FOR_DRIVERS.pattern}|PATH|HOME|USER|LOGNAME|LANG|LC_\w+|TZ|TMPDIR|XDG_\w+_(HOME|DIR)"
    r"|CUDA_(HOME|PATH)|ROCM_PATH|ONEAPI_ROOT|SSL_CERT_(FILE|DIR)|HF_HOME|HF_HUB_CACHE"
    r"|OMP_WAIT_POLICY|GOMP_SPINCOUNT|DOCKER_(HOST|CONTEXT|CONFIG)|CONTAINER_HOST"
    r"|SYSTEMDRIVE|WINDIR|COMSPEC|PATHEXT|TE?MP|USER(NAME|PROFILE)|HOME(DRIVE|PATH)"
    r"|(LOCAL)?APPDATA|PROGRAM(DATA|FILES|FILES\(X86\)|W6432)|NUMBER_OF_PROCESSORS|PROCESSOR_\w+"
)


def driver_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _FOR_DRIVERS.fullmatch(name)}


def inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}


def for_our_python() -> dict[str, str]:
    """`inherited()` plus the PYTHON variables, so that a child imports what this process does."""
    return inherited() | {k: v for k, v in os.environ.items() if k.startswith("PYTHON")}

"""Runs a decoder in a child process, since only a process can have resource limits. It blocks."""

import contextlib
import json
import subprocess
import sys
import threading
from collections.abc import Callable

import msgspec

from infermux.core.errors import InfermuxError, MediaInvalid, RequestTooLarge
from infermux.core.limits import MediaLimits
from infermux.media.cache import Decoded
from infermux.media.settings import limit_values
from infermux.system.environment import for_our_python
from infermux.system.processes import DETACHED, limit_self

# The memory limit, on top of the file's size. It fits the reference frames of 8K video.
_MEMORY_BYTES = 2**30
_CPU_SECONDS = 60
_EXIT_REFUSED = 3
_ERRORS_BY_CODE = {kind.code: kind for kind in (MediaInvalid, RequestTooLarge)}


def run(arguments: list[str], data: bytes, abandoned: threading.Event) -> tuple[int, bytes]:
    """Run Python with `data` on stdin. Return its exit status and its stdout."""
    with subprocess.Popen(
        [sys.executable, "-P", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # Each of NumPy's threads would count against the memory limit.
        env=for_our_python() | {"OPENBLAS_NUM_THREADS": "1"},
        **DETACHED,
    ) as child:
        assert child.stdin
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(data)
        while True:
            if abandoned.is_set():
                child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                output, _ = child.communicate(timeout=0.1)
                return child.returncode, output


def extract(module: str, data: bytes, limits: MediaLimits, abandoned: threading.Event) -> Decoded:
    """Decode `data` by running `module`, a module of this package that calls `serve`."""
    arguments = ["-m", f"{__package__}.{module}", json.dumps(limit_values(limits))]
    status, output = run(arguments, data, abandoned)
    if status == _EXIT_REFUSED:
        code, cause, remedy = msgspec.msgpack.decode(output)
        raise _ERRORS_BY_CODE[code](cause, remedy)
    if status:
        raise MediaInvalid(
            f"it is damaged, or needs over {_CPU_SECONDS} s or 1 GiB to read.",
            "Save it again, or send a part of it.",
        )
    return msgspec.msgpack.decode(output, type=Decoded)


def serve(decode_file: Callable[[bytes, MediaLimits], Decoded]) -> int:
    """Decode stdin to stdout, and return the exit status. This is the child's side of `extract`."""
    data = sys.stdin.buffer.read()
    limit_self(memory=_MEMORY_BYTES + len(data), cpu_seconds=_CPU_SECONDS)
    try:
        decoded = decode_file(data, MediaLimits(**json.loads(sys.argv[1])))
    except InfermuxError as error:
        sys.stdout.buffer.write(msgspec.msgpack.encode((error.code, error.cause, error.remedy)))
        return _EXIT_REFUSED
    sys.stdout.buffer.write(msgspec.msgpack.encode(decoded))
    return 0

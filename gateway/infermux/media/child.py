"""Running a decoder in a short-lived process, which alone can be given limits. This blocks."""

import contextlib
import json
import subprocess
import sys
import threading
from collections.abc import Callable

import msgspec

from infermux.core.errors import InfermuxError, MediaInvalid, RequestTooLarge
from infermux.core.limits import MediaLimits
from infermux.media.cache import Extracted
from infermux.system.environment import for_our_python
from infermux.system.processes import DETACHED, limit_self

# Beyond the file itself. It is enough for the frames that a decoder of 8K video keeps.
MEMORY = 2**30
CPU_SECONDS = 60
_REFUSED = 3
_ERRORS = {kind.code: kind for kind in (MediaInvalid, RequestTooLarge)}


def run(arguments: list[str], data: bytes, abandoned: threading.Event) -> tuple[int, bytes]:
    """The exit status and the output of a Python with these arguments, and `data` as its input."""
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


def extract(module: str, data: bytes, limits: MediaLimits, abandoned: threading.Event) -> Extracted:
    """By a module of this package whose program calls `serve`."""
    own = {name: +getattr(limits, name) for name in MediaLimits.__struct_fields__}
    arguments = ["-m", f"{__package__}.{module}", json.dumps(own)]
    status, output = run(arguments, data, abandoned)
    if status == _REFUSED:
        code, cause, remedy = msgspec.msgpack.decode(output)
        raise _ERRORS[code](cause, remedy)
    if status:
        raise MediaInvalid(
            f"it is damaged, or needs over {CPU_SECONDS} s or 1 GiB to read.",
            "Save it again, or send a part of it.",
        )
    return msgspec.msgpack.decode(output, type=Extracted)


def serve(read: Callable[[bytes, MediaLimits], Extracted]) -> int:
    data = sys.stdin.buffer.read()
    limit_self(memory=MEMORY + len(data), cpu_seconds=CPU_SECONDS)
    try:
        found = read(data, MediaLimits(**json.loads(sys.argv[1])))
    except InfermuxError as error:
        sys.stdout.buffer.write(msgspec.msgpack.encode((error.code, error.cause, error.remedy)))
        return _REFUSED
    sys.stdout.buffer.write(msgspec.msgpack.encode(found))
    return 0

"""Standard streams whose writes never raise, for a server whose log may be on a full disk."""

import io
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _LossyFile(io.FileIO):
    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            written: int | None = super().write(data)
        except OSError:
            written = None
        return memoryview(data).nbytes if written is None else written


def ignore_failed_writes() -> None:
    """Make stdout and stderr drop what cannot be written, and resume once there is room."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        # Skip a stream that a test has replaced, and a Windows console, which is not a file.
        is_original = stream is getattr(sys, f"__{name}__")
        if is_original and not (sys.platform == "win32" and stream.isatty()):
            raw = io.BufferedWriter(_LossyFile(stream.fileno(), "w", closefd=False))
            lossy = io.TextIOWrapper(raw, stream.encoding, stream.errors, line_buffering=True)
            setattr(sys, name, lossy)

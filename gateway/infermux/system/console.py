"""Making the standard streams carry any text, and colours."""

import io
import sys


def prepare() -> None:
    """On Windows a pipe or a file gets a code page, and an old console shows escape codes."""
    if sys.platform == "win32":
        import colorama

        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
        colorama.just_fix_windows_console()

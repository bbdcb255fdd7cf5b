"""Sets up the standard streams."""

import io
import sys


def prepare() -> None:
    """On Windows, use UTF-8 in place of the code page, and enable colours in old consoles."""
    if sys.platform == "win32":
        import colorama

        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
        colorama.just_fix_windows_console()

"""The tests that do not run on Windows, or under Wine, each by a part of its id."""

import os
from pathlib import Path

TESTS = Path(__file__).parent.parent
# These need a compiler, or Linux's programs.
SUITES = ("dashboard", "deploy", "engines", "gpu", "heavy")
MODULES = {
    "installing/test_installing.py": "its packages are shell scripts",
    "plugins/test_phone.py": "the stand-in phone is this machine's own shell",
}
ON_WINDOWS = {
    "it needs a Unix socket, a named pipe of Unix's, or a file's mode": (
        "test_a_server_gets_a_private_place",
    ),
    "it needs a signal, or a limit, that Windows lacks": ("test_surplus_connections_are_refused",),
}
UNDER_WINE = {
    "Ctrl+Break kills a thread there, and calls no handler": ("finish[Ctrl+Break]",),
}


def is_ignored(path, system):
    if system != "windows":
        return path.parent == TESTS / "windows" and path.name.startswith("test_")
    return any(path == TESTS / name for name in (*SUITES, *MODULES))


def why(test):
    listed = ON_WINDOWS | (UNDER_WINE if "WINEPREFIX" in os.environ else {})
    return next((why for why, parts in listed.items() if any(p in test for p in parts)), None)

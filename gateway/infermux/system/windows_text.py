"""Windows' rules for paths and batch-file arguments, as pure functions that run on any OS."""

import re
from collections.abc import Sequence
from pathlib import PureWindowsPath

_DEVICE = re.compile(
    r"(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[0-9¹²³]) *(\..*)?", re.IGNORECASE
)


def local_path(url_path: str) -> PureWindowsPath:
    """Convert a file URL's path. Raises `ValueError` unless it names a plain local file.

    This touches no file, because even a look at a network path makes Windows sign in to its host.
    """
    if not (found := re.fullmatch(r"/([A-Za-z]:)[/\\](.*)", url_path, re.DOTALL)):
        raise ValueError("does not begin with a drive, as file:///C:/folder/name does")
    for name in re.split(r"[/\\]", found[2]):
        if re.search(r'[:*?"<>|\x00-\x1f]', name):
            raise ValueError(
                "names an alternate stream, or has a character that no file's name has"
            )
        if _DEVICE.fullmatch(name):
            raise ValueError("names a device")
        if name.endswith((".", " ")) and name not in (".", ".."):
            raise ValueError("has a name that ends in a dot or a space")
    return PureWindowsPath(f"{found[1]}/{found[2]}")


def batch_call(words: Sequence[str]) -> str:
    """Build cmd.exe's arguments for running a .cmd or .bat file.

    Each word goes in quotes that it cannot close. Two percent signs are refused, because they could
    name a variable.
    """
    if re.search(r"[\r\n\0]|%.*%", " ".join(words)):
        raise ValueError("a .cmd or .bat file cannot be given a line break, or two percent signs")
    values = [re.sub(r'(\\*)("|\Z)', lambda m: m[1] * 2 + m[2] * 2, word) for word in words]
    return '/d /v:off /s /c ""' + '" "'.join(values) + '""'

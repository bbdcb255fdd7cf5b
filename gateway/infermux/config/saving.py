"""Saves an edit of a config file without overwriting anyone else's change."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import tomli

from infermux.config.editing import ConfigEdit
from infermux.config.load import Flags, load_config, parse_config, read_text
from infermux.config.schema import Config
from infermux.core.errors import ConfigError
from infermux.system import files

T = TypeVar("T")
_MAX_ATTEMPTS = 5


class _ChangedMeanwhile(Exception):
    """Another program saved the file after we had read it."""


def edit_config(
    path: Path, flags: Flags, check: Callable[[Config], object], change: Callable[[ConfigEdit], T]
) -> T:
    """Apply `change` to the file, and return its result. This call blocks.

    The file is created if missing, and is left alone unless the edited config passes `check`. Text
    editors take no lock, so if one saves the file meanwhile, `change` is applied again.
    """
    real = Path(os.path.realpath(path))
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        with files.locked_folder(real.parent):
            for _ in range(_MAX_ATTEMPTS):
                if (before := _read_if_exists(real)) is not None:
                    load_config(path, flags)
                edit = ConfigEdit("version = 1\n" if before is None else read_text(real))
                result = change(edit)
                edited = tomli.loads(edit.text)
                check(parse_config(edited, str(path), path.absolute().parent, flags))
                with contextlib.suppress(_ChangedMeanwhile):
                    _write_if_unchanged(real, before, edit.text)
                    return result
    except OSError as error:
        cause = f"{path} cannot be changed ({error.strerror})."
        raise ConfigError(cause, "Make it and its folder writable, or edit it by hand.") from None
    raise ConfigError(f"{path} changed each time that it was about to be saved.", "Try again.")


def _read_if_exists(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _write_if_unchanged(path: Path, before: bytes | None, text: str) -> None:
    newline = "\r\n" if before and b"\r" in before else "\n"
    with files.atomic_write(path, private=before is not None) as partial:
        with partial.open("w", encoding="utf-8", newline=newline) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if before is not None and path.exists():
            # The config may hold keys, and a service may read it through its group.
            files.copy_access(path, partial)
        if _read_if_exists(path) != before:
            raise _ChangedMeanwhile

"""Saving an edit of a config file, without overwriting any change that it did not read."""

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
_ATTEMPTS = 5


class _ChangedMeanwhile(Exception):
    """Another program saved the file after we had read it."""


def edit_config(
    path: Path, flags: Flags, check: Callable[[Config], object], change: Callable[[ConfigEdit], T]
) -> T:
    """Apply `change`, and return its result. Blocks.

    The file is made if need be, and is left alone unless the result passes `check`. An editor
    takes no lock, so if the file has been saved meanwhile, `change` is applied again to that.
    """
    real = Path(os.path.realpath(path))
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        with files.locked_folder(real.parent):
            for _ in range(_ATTEMPTS):
                if (before := _content(real)) is not None:
                    load_config(path, flags)
                edit = ConfigEdit("version = 1\n" if before is None else read_text(real))
                result = change(edit)
                check(
                    parse_config(tomli.loads(edit.text), str(path), path.absolute().parent, flags)
                )
                with contextlib.suppress(_ChangedMeanwhile):
                    _replace(real, before, edit.text)
                    return result
    except OSError as error:
        cause = f"{path} cannot be changed ({error.strerror})."
        raise ConfigError(cause, "Make it and its folder writable, or edit it by hand.") from None
    raise ConfigError(f"{path} changed each time that it was about to be saved.", "Try again.")


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _replace(path: Path, before: bytes | None, text: str) -> None:
    newline = "\r\n" if before and b"\r" in before else "\n"
    with files.atomic_write(path, private=before is not None) as partial:
        with partial.open("w", encoding="utf-8", newline=newline) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if before is not None and path.exists():
            # It may hold keys, and a service may read it through its group.
            files.copy_access(path, partial)
        if _content(path) != before:
            raise _ChangedMeanwhile

"""The build of llama.cpp that the binding was written for, and its official archives."""

from importlib import resources
from typing import NamedTuple

import tomli

NUMBER, COMMIT = 12651, "f5e6915c2"
TAG = f"b{NUMBER}"
# The latest build that conda-forge is known to have for every platform.
CONDA_NUMBER = 9222
LIBRARY_ENGINE, SERVER_ENGINE = "llamacpp", "llama-server"
INSTALL = "`infermux engines install llamacpp`"
UPDATE = "`infermux engines update`"


class Asset(NamedTuple):
    """A file of a release."""

    name: str
    sha256: str | None


class Release(NamedTuple):
    tag: str
    assets: tuple[Asset, ...]


def pinned_release() -> Release:
    text = (resources.files(__package__) / "checksums.toml").read_text("utf-8")
    return Release(TAG, tuple(Asset(*pair) for pair in tomli.loads(text).items()))

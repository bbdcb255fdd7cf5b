"""Where infermux keeps things. `INFERMUX_HOME` moves caches, state and engines."""

import os
from pathlib import Path

import platformdirs


def cache_dir(*parts: str) -> Path:
    """A folder for what can be made again. It may not exist yet."""
    home = os.environ.get("INFERMUX_HOME")
    root = (
        Path(home).expanduser() / "cache"
        if home
        else platformdirs.user_cache_path("infermux", appauthor=False)
    )
    return root.absolute().joinpath(*parts)


def state_dir(*parts: str) -> Path:
    """A folder for what the gateway has learned. It may not exist yet."""
    home = os.environ.get("INFERMUX_HOME")
    root = (
        Path(home).expanduser() / "state"
        if home
        else platformdirs.user_state_path("infermux", appauthor=False)
    )
    return root.absolute().joinpath(*parts)


def data_dir(*parts: str) -> Path:
    """A folder for what the user has installed. It may not exist yet."""
    home = os.environ.get("INFERMUX_HOME")
    root = (
        Path(home).expanduser()
        if home
        else platformdirs.user_data_path("infermux", appauthor=False)
    )
    return root.absolute().joinpath(*parts)


def user_config() -> Path:
    return platformdirs.user_config_path("infermux", appauthor=False) / "config.toml"

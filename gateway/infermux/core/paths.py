"""Where infermux keeps things. `INFERMUX_HOME` moves caches, state and engines."""

import os
from collections.abc import Callable
from pathlib import Path

import platformdirs


def cache_dir(*parts: str) -> Path:
    """Return a path for what can be made again. It may not exist yet."""
    return _root("cache", platformdirs.user_cache_path).joinpath(*parts)


def state_dir(*parts: str) -> Path:
    """Return a path for what the gateway has learned. It may not exist yet."""
    return _root("state", platformdirs.user_state_path).joinpath(*parts)


def data_dir(*parts: str) -> Path:
    """Return a path for what the user has installed. It may not exist yet."""
    return _root("", platformdirs.user_data_path).joinpath(*parts)


def _root(subfolder: str, platform_default: Callable[..., Path]) -> Path:
    if home := os.environ.get("INFERMUX_HOME"):
        return Path(home).expanduser().absolute() / subfolder
    return platform_default("infermux", appauthor=False).absolute()


def user_config() -> Path:
    return platformdirs.user_config_path("infermux", appauthor=False) / "config.toml"

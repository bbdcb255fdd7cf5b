"""Creating an environment of conda-forge packages without conda. Each SHA-256 is checked."""

import asyncio
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from infermux.core.errors import ConfigError, DownloadFailed, SourceUnavailable, quote

CHANNEL = "conda-forge"
# The config files that conda and mamba read. Later ones override earlier ones.
_CONDARC_PATHS = (
    *("/etc/conda/.condarc", "/etc/conda/condarc", "~/.config/conda/.condarc"),
    *("~/.config/conda/condarc", "~/.conda/.condarc", "~/.condarc", "~/.mambarc"),
)


def install(specs: Sequence[str], folder: Path, downloads: Path, channel: str | None) -> None:
    """Solve `specs` and install them in `folder`. `channel` is a mirror's URL or path. Blocks."""
    import rattler
    from rattler import exceptions

    async def run() -> None:
        # Use the mirrors, proxies and credentials in pixi's config.
        config = rattler.Config.load_from_default_locations("pixi")
        client = rattler.Client.from_config(config)
        gateway = rattler.Gateway(downloads / "index", client=client)
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve([source], specs, gateway, virtual_packages=machine)
        if unchecked := [record.file_name for record in records if not record.sha256]:
            raise DownloadFailed(f"The channel has no SHA-256 for {unchecked[0]}.", "Use another.")
        await rattler.install(
            records, folder, downloads / "packages", client=client, execute_link_scripts=False
        )

    source = configured_channel() if channel is None else channel
    if channel is not None and "://" not in channel:
        # rattler would treat any other name as a third party's channel.
        if not Path(channel).expanduser().is_dir():
            raise ConfigError(f"There is no folder {quote(channel)}.", "Give a folder or a URL.")
        source = Path(channel).expanduser().resolve().as_uri()
    try:
        asyncio.run(run())
    except exceptions.SolverError as error:
        cause = f"{CHANNEL} has no such build for this machine: {_redacted_message(error)}."
        raise SourceUnavailable(
            cause, "Install the engine another way, and put it on PATH."
        ) from None
    except (exceptions.ConfigError, exceptions.InvalidChannelError) as error:
        cause = f"The channel or pixi's config cannot be used: {_redacted_message(error)}."
        raise ConfigError(cause, "Correct it.") from None
    except (exceptions.GatewayError, exceptions.InstallerError, exceptions.IoError) as error:
        raise DownloadFailed(
            f"The packages could not be fetched and unpacked: {_redacted_message(error)}.",
            f"Check the network and the disk, and run this again. Or give a mirror of {CHANNEL},"
            " or a folder with a copy of it, as --channel.",
        ) from None


def _redacted_message(error: Exception) -> str:
    """Return an error's text without the password or token that a mirror's URL may have."""
    text = re.sub(r"(?<=://)[^/@\s]+@|(?<=/t/)[^/\s]+", "", " ".join(str(error).split()))
    return quote(text, 400)


def configured_channel() -> str:
    """Return conda-forge's mirror from conda's or mamba's settings, or else the channel's name."""
    settings: dict[str, Any] = {}
    for name in filter(None, (*_CONDARC_PATHS, os.environ.get("CONDARC"))):
        settings |= _read_condarc(Path(name).expanduser())
    try:
        if mirrors := (settings.get("mirrored_channels") or {}).get(CHANNEL):
            return str(mirrors[0])
        listed = (c for c in settings.get("channels") or () if re.search(f"/{CHANNEL}/?$", c))
        base = (settings.get("custom_channels") or {}).get(CHANNEL)
        base = base or os.environ.get("CONDA_CHANNEL_ALIAS") or settings.get("channel_alias")
        return f"{base.rstrip('/')}/{CHANNEL}" if base else next(listed, CHANNEL)
    except (AttributeError, LookupError, TypeError):
        cause = "The channels in your .condarc are not as conda reads them."
        raise ConfigError(cause, "Correct them, or give --channel.") from None


def _read_condarc(path: Path) -> dict[str, Any]:
    import yaml

    try:
        return dict(yaml.safe_load(path.read_bytes()) or {}) if os.path.isfile(path) else {}  # noqa: PTH113
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        cause = f"{path} cannot be read: {_redacted_message(error)}."
        raise ConfigError(cause, "Correct it, or give --channel.") from None

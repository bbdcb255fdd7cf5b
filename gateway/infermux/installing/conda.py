"""An environment of conda-forge's packages, made with no conda. Each is checked by its SHA-256."""

import asyncio
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from infermux.core.errors import ConfigError, DownloadFailed, SourceUnavailable, quote

CHANNEL = "conda-forge"
# Where conda and mamba look, with the last word last.
_CONDARC = (
    *("/etc/conda/.condarc", "/etc/conda/condarc", "~/.config/conda/.condarc"),
    *("~/.config/conda/condarc", "~/.conda/.condarc", "~/.condarc", "~/.mambarc"),
)


def install(specs: Sequence[str], folder: Path, downloads: Path, channel: str | None) -> None:
    """Blocks."""
    import rattler
    from rattler import exceptions

    async def run() -> None:
        # pixi's mirrors, proxies and credentials.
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
        # Any other name would be taken for some stranger's channel.
        if not Path(channel).expanduser().is_dir():
            raise ConfigError(f"There is no folder {quote(channel)}.", "Give a folder or a URL.")
        source = Path(channel).expanduser().resolve().as_uri()
    try:
        asyncio.run(run())
    except exceptions.SolverError as error:
        cause = f"{CHANNEL} has no such build for this machine: {_reason(error)}."
        raise SourceUnavailable(
            cause, "Install the engine another way, and put it on PATH."
        ) from None
    except (exceptions.ConfigError, exceptions.InvalidChannelError) as error:
        cause = f"The channel or pixi's config cannot be used: {_reason(error)}."
        raise ConfigError(cause, "Correct it.") from None
    except (exceptions.GatewayError, exceptions.InstallerError, exceptions.IoError) as error:
        raise DownloadFailed(
            f"The packages could not be fetched and unpacked: {_reason(error)}.",
            f"Check the network and the disk, and run this again. Or give a mirror of {CHANNEL},"
            " or a folder with a copy of it, as --channel.",
        ) from None


def _reason(error: Exception) -> str:
    """Without the password or the token that a mirror's address may have."""
    text = re.sub(r"(?<=://)[^/@\s]+@|(?<=/t/)[^/\s]+", "", " ".join(str(error).split()))
    return quote(text, 400)


def configured_channel() -> str:
    """conda-forge, at the mirror that conda's or mamba's settings give it."""
    settings: dict[str, Any] = {}
    for name in filter(None, (*_CONDARC, os.environ.get("CONDARC"))):
        settings |= _condarc(Path(name).expanduser())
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


def _condarc(path: Path) -> dict[str, Any]:
    import yaml

    try:
        return dict(yaml.safe_load(path.read_bytes()) or {}) if os.path.isfile(path) else {}  # noqa: PTH113
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        cause = f"{path} cannot be read: {_reason(error)}."
        raise ConfigError(cause, "Correct it, or give --channel.") from None

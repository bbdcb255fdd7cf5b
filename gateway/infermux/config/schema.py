"""Every config key. docs/reference/configuration.md describes them."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from infermux.core.limits import Count, Limits
from infermux.core.placement import SnapshotBudget
from infermux.core.prices import Money, Price
from infermux.core.request import Defaults, Modality, Priority
from infermux.core.units import Duration, Size, Tokens
from infermux.core.web_search import SearchSettings
from infermux.media.settings import MediaSettings

Slots = Annotated[int, Meta(ge=1, le=4096)]


class Key(Struct, frozen=True, kw_only=True):
    key: str
    name: str = ""
    models: tuple[str, ...] = ("*",)
    requests_per_minute: Count | None = None
    priority: Priority = "normal"
    cache_group: str | None = None
    tokens_per_day: Tokens | None = None
    spend_per_month: Money | None = None
    lend_devices: bool = False

    def __repr__(self) -> str:
        return f"Key({self.name!r})"


class Server(Struct, frozen=True, kw_only=True):
    host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8080
    api_keys: tuple[Key, ...] = ()
    admin_keys: tuple[Key, ...] = ()
    allow_anonymous: bool = False
    public_metrics: bool = False
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    tls_cert: str | None = None
    tls_key: str | None = None
    default_model: str | None = None
    drain_timeout: Duration = Duration(60)
    hold_headers: Duration = Duration(120)
    keep_alive: Duration = Duration(15)
    swap_grace: Duration = Duration(10)
    priority_patience: Duration = Duration(30)
    probe_interval: Duration = Duration(10)


class SnapshotConfig(Struct, frozen=True, kw_only=True):
    enabled: bool = True
    memory: Size = Size(512 * 2**20)
    disk: Size = Size(10 * 2**30)

    @property
    def budget(self) -> SnapshotBudget:
        return (
            SnapshotBudget(int(self.memory), int(self.disk)) if self.enabled else SnapshotBudget()
        )


class PoolConfig(Struct, frozen=True, kw_only=True):
    timeout: Duration = Duration(15)
    cache: Size = Size(50 * 2**30)

    def __post_init__(self) -> None:
        if self.timeout < 2:
            raise ValueError("`timeout` must be at least 2 seconds, to hear a few heartbeats")


class Tracing(Struct, frozen=True, kw_only=True):
    endpoint: Annotated[str, Meta(pattern=r"(?i)^(https?://[^\s/]+\S*)?\Z")] = ""
    headers: dict[str, str] = {}

    def __repr__(self) -> str:
        return "Tracing()"


class DeviceConfig(Struct, frozen=True, kw_only=True):
    enabled: bool = True
    memory: Size | None = None
    assume_present: bool = False


class VariantConfig(Struct, frozen=True, kw_only=True):
    name: str = ""
    engine: str | None = None
    source: str = ""
    devices: tuple[str, ...] = ()
    device_count: Count | None = None
    modalities: tuple[Modality, ...] | None = None
    context: Tokens | None = None
    memory: Size | None = None
    slots: Slots | None = None
    threads: Annotated[int, Meta(ge=1, le=512)] | None = None
    replicas: Count | None = None
    idle_timeout: Duration = Duration(1800)
    pinned: bool = False
    preload: bool = False
    # None acts as false, but lets `infermux check` see that the key is not set.
    spill: bool | None = None
    price: Price = Price()
    projector: str | None = None
    draft: str | None = None
    adapter: str | None = None
    sha256: Annotated[str, Meta(pattern=r"^[0-9A-Fa-f]{64}\Z")] | None = None
    task: str | None = None
    truncate: bool = False
    isolation: Literal["none", "process"] | None = None
    env: dict[str, str | int | float] = {}
    python: str | None = None
    hang_timeout: Duration = Duration(900)
    chat_template: str | None = None
    parser: str | None = None
    defaults: Defaults = Defaults()
    options: dict[str, Any] = {}


class ModelTable(VariantConfig, frozen=True, kw_only=True):
    """A `[models.NAME]` table. Variant keys here define one variant, or defaults for several."""

    aliases: tuple[str, ...] = ()
    variants: tuple[VariantConfig, ...] = ()
    # The model or preset that this table is a preset of.
    base: str | None = field(default=None, name="from")
    system: str | None = None
    open_upstream: bool = False
    # For a copy: the model whose loaded weights it uses, as long as the two would load alike.
    shares_with: str | None = None


class RemoteConfig(Struct, frozen=True, kw_only=True):
    """A `[remotes.NAME]` table: a server, each of whose models becomes a variant."""

    source: str
    engine: str = "remote"
    only: tuple[str, ...] = ("*",)
    prefix: str = ""
    slots: Slots | None = None
    spill: bool | None = None
    price: Price = Price()
    borrow_devices: bool = False
    options: dict[str, Any] = {}


class ConfigFile(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    server: Server = Server()
    limits: Limits = Limits()
    media: MediaSettings = MediaSettings()
    snapshots: SnapshotConfig = SnapshotConfig()
    tracing: Tracing = Tracing()
    search: SearchSettings = SearchSettings()
    pool: PoolConfig = PoolConfig()
    devices: dict[str, DeviceConfig] = {}
    models: dict[str, ModelTable] = {}
    remotes: dict[str, RemoteConfig] = {}


class ModelConfig(Struct, frozen=True, kw_only=True):
    aliases: tuple[str, ...]
    # Load whichever variant a text request would get.
    preload: bool
    # Keyed by where each variant is in the file, for error messages.
    variants: dict[str, VariantConfig]
    # True if the model comes from a remote's list of models, and has no table.
    discovered: bool = False
    system: str | None = None
    open_upstream: bool = False


class Preset(Struct, frozen=True, kw_only=True):
    """Another name for a model's loaded weights, with inherited settings already merged in."""

    model: str
    aliases: tuple[str, ...] = ()
    system: str | None = None
    defaults: Defaults = Defaults()
    adapter: str | None = None


@dataclasses.dataclass(frozen=True)
class FileVersion:
    """Which version of its file a config was read from. Comparing configs ignores it."""

    stamp: tuple[int, ...] | None = dataclasses.field(default=None, compare=False)


class Config(Struct, frozen=True, kw_only=True):
    """A config as the gateway uses it: every variant is named, and templates have been read."""

    # The file's name, for messages.
    origin: str
    # The file to watch, if it came from one.
    path: Path | None = None
    # What the command line set, as tables. A reload keeps these.
    flags: dict[str, dict[str, Any]] = {}
    # Where relative paths start.
    base: Path
    server: Server
    limits: Limits
    media: MediaSettings
    snapshots: SnapshotConfig
    devices: dict[str, DeviceConfig]
    models: dict[str, ModelConfig]
    remotes: dict[str, RemoteConfig]
    presets: dict[str, Preset] = {}
    # True if the file has an empty `[models]` table, and so has no models on purpose.
    emptied: bool = False
    tracing: Tracing = Tracing()
    search: SearchSettings = SearchSettings()
    pool: PoolConfig = PoolConfig()
    file_version: FileVersion = FileVersion()


def local_url(host: str, port: int, *, tls: bool = False) -> str:
    """An address at which this machine reaches a gateway that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host).strip("[]")
    return f"http{'s' * tls}://{f'[{host}]' if ':' in host else host}:{port}"

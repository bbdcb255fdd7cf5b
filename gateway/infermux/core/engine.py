"""The contract between the gateway and an engine plugin."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from types import MappingProxyType, MethodType
from typing import Literal

from msgspec import Struct

from infermux.core.builds import Build, BuildMaker, BuildReport
from infermux.core.device_sharing import DeviceSharing
from infermux.core.devices import CPU, Device
from infermux.core.model import Model
from infermux.core.placement import Placement
from infermux.core.request import Request
from infermux.core.variant import Capabilities, PlannedGguf, Variant

# Where a model runs: on a thread of the gateway, in an isolated child, in a server that the gateway
# starts, or in one that runs elsewhere.
Hosting = Literal["thread", "child", "server", "remote"]


class Engine:
    """A way to run models. A subclass must set `name`, and define `inspect` and `open`.

    A plugin makes one instance, which serves all variants. The gateway calls every method on its
    event loop, so no method may block, unless its docstring says otherwise.
    """

    # What a variant's `engine` is set to in a config. Stored measurements are keyed by it.
    name: str = ""
    # What the engine reads, best first: names of weights formats, such as "gguf", or "url". With
    # none, the engine gets `source` as it was written, and is used only where the config names it.
    formats: tuple[str, ...] = ()
    # True if the engine is to get only what no other can read, unless the config names it.
    last_resort: bool = False
    # Why the engine does not exist on an operating system, by "linux", "darwin" or "windows".
    not_on: Mapping[str, str] = MappingProxyType({})
    # The schema of a variant's `options` table. `Variant.options` is an instance of it.
    options: type[Struct] = Struct
    # The kinds of device that the engine runs on, best first. A remote server has none.
    device_kinds: tuple[str, ...] = (CPU,)
    # Where the engine's models run. The registry makes this "remote" if `device_kinds` is empty.
    hosting: Hosting = "thread"
    # The modules that the engine imports on use, each with its package. `doctor` tries them.
    libraries: Mapping[str, str] = MappingProxyType({})

    async def inspect(self, variant: Variant) -> Capabilities:
        """Say what the engine can do with a variant, and how much memory that takes.

        Called once the weights are on disk, for listings and before each load. It must not load
        the model. Raise `InvalidModel` to pass the variant on to the next engine.
        """
        raise NotImplementedError

    def open(self, variant: Variant, placement: Placement) -> AbstractAsyncContextManager[Model]:
        """Load the variant on entering the context, and unload it on leaving.

        Called once the scheduler has reserved `placement.memory`, which it gives to others as soon
        as the context has ended. Raise `OutOfMemory` to be called again with more room.
        """
        raise NotImplementedError

    def unavailable(self) -> str | None:
        """Return why the engine cannot run here, with the command that fixes it, or None.

        Called often, and by an idle gateway, so it must be quick and import no large library.
        """
        return None

    async def refuses(self, device: Device) -> str | None:
        """Return why the engine cannot use a device, with the command that fixes it, or None.

        Called for each device of the engine's kinds, when the device appears and after an install.
        """
        return None

    async def refuses_gguf(self, variant: Variant, planned: PlannedGguf) -> str | None:
        """Return why the engine could not run a GGUF that is yet to be made, or None.

        Called for an engine that reads GGUF, before safetensors are fetched to be converted.
        `variant` has no weights yet.
        """
        return None

    async def count_tokens(self, variant: Variant, request: Request) -> int | None:
        """Return the prompt's exact length without loading the model, or None if that is unknown.

        Called by the routes that count tokens, and before a load for a prompt that may not fit.
        """
        return None

    async def discover(self, variant: Variant) -> list[str]:
        """List the models of the server at `variant.source`, as values for `options.model`.

        Called for each of the config's `[remotes]`, at start-up and every `probe_interval`.
        """
        raise NotImplementedError

    def builds(self, devices: Sequence[Device]) -> Sequence[Build]:
        """List the builds that suit these devices, best first. If none does, raise with a remedy.

        Called by `infermux engines install`, and by the gateway to suggest that command.
        """
        raise NotImplementedError

    @property
    def build_maker(self) -> BuildMaker | None:
        """What installs the engine, if `builds` is not enough. Its type is in `sdk.unstable`."""
        return None

    @property
    def device_sharing(self) -> DeviceSharing | None:
        """What lets gateways lend each other devices, if it can. Its type is in `sdk.unstable`."""
        return None

    async def describe_build(self) -> BuildReport | None:
        """Describe the build that the engine would run, or return None to report its packages.

        Called for `infermux engines` and `infermux doctor`, only while the engine is available.
        """
        return None

    @property
    def can_count_tokens(self) -> bool:
        return self.count_tokens != MethodType(Engine.count_tokens, self)

    @property
    def can_discover(self) -> bool:
        return self.discover != MethodType(Engine.discover, self)

    @property
    def is_installable(self) -> bool:
        return self.builds != MethodType(Engine.builds, self)

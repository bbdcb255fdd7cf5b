"""What the scheduler grants to one load."""

from msgspec import Struct, structs

from infermux.core.devices import CPU, Device
from infermux.core.offload import Split
from infermux.core.snapshot_room import SnapshotRoom


class SealingKey(Struct, frozen=True):
    """Encrypts the snapshots of requests that have `store: false`. It is never written down."""

    secret: bytes
    # Where those snapshots go. It is deleted when the gateway stops.
    folder: str

    def __repr__(self) -> str:
        return "SealingKey()"


class SnapshotBudget(Struct, frozen=True):
    """The bytes that saved KV caches may take."""

    memory: int = 0
    disk: int = 0
    # Lowers `memory` to the part of the CPU's budget that no model has reserved.
    room: SnapshotRoom | None = None
    sealing_key: SealingKey | None = None


class Placement(Struct, frozen=True, kw_only=True):
    """Where a variant is to be loaded, and how large."""

    devices: tuple[Device, ...]
    # The bytes reserved on each of them.
    memory: tuple[int, ...] = ()
    # Tokens in the pool that all slots share. None when neither config nor engine gave a window.
    context: int | None
    slots: int
    # The CPU threads that the model may use.
    threads: int = 1
    snapshots: SnapshotBudget = SnapshotBudget()
    # Set for a variant with an `Offload`, unless the whole model is on one device.
    split: Split | None = None
    # For each peer that lends some of `devices`, the address on this machine of its device server.
    # That server lists the peer's devices in their order here, where they follow our own.
    peer_addresses: dict[str, str] = {}

    @property
    def local(self) -> "Placement":
        """This placement without any borrowed devices, for a part such as a projector."""
        if not self.peer_addresses:
            return self
        devices = tuple(device for device in self.devices if not device.peer) or (Device(id=CPU),)
        return structs.replace(self, devices=devices, split=None, peer_addresses={})

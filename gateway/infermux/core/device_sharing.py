"""What an engine provides so that gateways can lend each other their devices."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from infermux.core.devices import Device
from infermux.core.model import Model


class DeviceServer(Model):
    """A process that computes on lent devices. Of a model's members, it needs only `died`."""

    # Where it listens, on 127.0.0.1. It serves one connection at a time.
    port: int


class DeviceSharing(Protocol):
    """The engine's protocol for computing on another machine, which the gateways carry.

    An engine that has this must accept a `Placement` with borrowed devices for any variant that has
    an `Offload`.
    """

    # Each request of the protocol is a header of this many bytes, and then a body.
    request_header_bytes: int

    def request_body_bytes(self, header: bytes) -> int:
        """Read a body's length. The lender caches the large bodies that are sent during a load."""

    def sharing_build(self) -> str | None:
        """Name the installed build, or return None if it cannot share. Both ends need the same."""

    def serve_devices(
        self, devices: Sequence[Device], threads: int
    ) -> AbstractAsyncContextManager[DeviceServer]:
        """Run a server for these devices, in this order, within the context."""

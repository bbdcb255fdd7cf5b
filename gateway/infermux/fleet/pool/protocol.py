"""What two gateways say to each other about a loan of devices.

A loan is one WebSocket, and lasts as long as that does. A text message is one of the structs below.
A binary message holds bytes of the engine's own protocol.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta, Struct

from infermux.core.devices import Device

VERSION = 1
OFFER_PATH, LOAN_PATH = "/pool/devices", "/pool/loan"
MAX_MESSAGE_BYTES = 2**18
MAX_BLOCK_BYTES = 2**22
_HEARTBEAT_SECONDS = 0.5
_MAX_DEVICES = 64

Bytes = Annotated[int, Meta(ge=0, le=2**50)]
# When a borrower first wanted its devices, and its id. All gateways order these alike.
Seniority = tuple[float, str]


class OfferedDevice(Struct):
    device: Device
    budget: Bytes
    # What a loan can have once every model that is not pinned has made way.
    capacity: Bytes
    # The part of that which the lender's own models and its other borrowers hold now.
    held: Bytes
    # The builds that can use the device.
    builds: list[str]


class Offer(Struct):
    """The answer at OFFER_PATH."""

    version: int
    gateway: str
    builds: list[str]
    devices: Annotated[list[OfferedDevice], Meta(max_length=_MAX_DEVICES)]


class Ask(Struct, tag=True):
    """The borrower's first message. The server is to list the devices in this order."""

    build: str
    claims: Annotated[dict[str, Bytes], Meta(min_length=1, max_length=_MAX_DEVICES)]
    seniority: Seniority


class Granted(Struct, tag=True):
    """The bytes are reserved, and the server is running."""


class GiveWay(Struct, tag=True):
    """A senior borrower may be waiting for what this one holds. Release it all, and ask again."""


class Ended(Struct, tag=True):
    """The lender has refused the loan, or has had to end it."""

    reason: str


class Recall(Struct, tag=True):
    """The lender needs its devices. The borrower is to finish its replies, and end the loan."""


class Open(Struct, tag=True):
    """Connect to the server. The borrower sends no other `Open` until it has had `Closed`."""


class Close(Struct, tag=True):
    """The engine has closed its connection."""


class Closed(Struct, tag=True):
    """The server has closed its connection."""


class Block(Struct, tag=True):
    """The next bytes are weights. The borrower sends them only if the lender lacks them."""

    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    size: Annotated[int, Meta(gt=0, le=MAX_BLOCK_BYTES)]


class BlockAnswer(Struct, tag=True):
    is_cached: bool


class Heartbeat(Struct, tag=True):
    pass


Message = (
    Ask
    | Granted
    | GiveWay
    | Ended
    | Recall
    | Open
    | Close
    | Closed
    | Block
    | BlockAnswer
    | Heartbeat
)
_DECODER = msgspec.json.Decoder(Message)


class LinkLost(Exception):
    """The other gateway has gone, is silent, or has broken the protocol."""


class Link:
    """One end of a loan's WebSocket. `send` and `receive` raise `LinkLost` once that has closed."""

    def __init__(
        self,
        send: Callable[[str | bytes], Awaitable[None]],
        receive: Callable[[], Awaitable[str | bytes]],
        timeout: float,
    ) -> None:
        self._send, self._receive, self._timeout = send, receive, min(timeout, 2**31)

    async def send(self, message: Message | bytes) -> None:
        if not isinstance(message, bytes):
            await self._send(msgspec.json.encode(message).decode())
            return
        for start in range(0, len(message), MAX_MESSAGE_BYTES):
            await self._send(message[start : start + MAX_MESSAGE_BYTES])

    async def receive(self) -> Message | bytes:
        while True:
            try:
                async with asyncio.timeout(self._timeout):
                    data = await self._receive()
                message: Message | bytes = _DECODER.decode(data) if isinstance(data, str) else data
            except TimeoutError:
                raise LinkLost(f"it was silent for {self._timeout:g} s") from None
            except msgspec.DecodeError:
                raise LinkLost("it sent a message that this release does not know") from None
            if not isinstance(message, Heartbeat):
                return message

    async def beat(self) -> NoReturn:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            await self.send(Heartbeat())


def out_of_turn(message: object) -> LinkLost:
    return LinkLost(f"it sent {type(message).__name__} out of turn")


async def until_first_ends(*work: Coroutine[Any, Any, object]) -> None:
    """Run coroutines side by side until one returns or raises, and then cancel the others."""
    tasks = [asyncio.create_task(one) for one in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()

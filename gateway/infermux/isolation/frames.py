"""Messages between the gateway and its child.

They are pickled, since options and errors are of plugins' own types. Both ends are ours, and the
socket is in a folder that only our user can enter.
"""

import asyncio
import pickle
from typing import Any

_LENGTH_BYTES = 8
# Sent between a reply's events, while the model writes what is not yet one.
PULSE = "pulse"


async def send(writer: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message, protocol=5)
    writer.writelines((len(data).to_bytes(_LENGTH_BYTES), data))
    await writer.drain()


async def receive(reader: asyncio.StreamReader) -> Any:
    size = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
    return pickle.loads(await reader.readexactly(size))

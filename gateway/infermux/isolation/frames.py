"""Messages between the gateway and its child.

They are pickled, since options and errors are of plugins' own types. Both ends are ours, and the
socket is in a folder that only our user can enter.
"""

import asyncio
import pickle
from typing import Any, Literal

_LENGTH_BYTES = 8
# All that the gateway may ask of its child. "choose" names the engine, and comes first.
Call = Literal[
    "choose",
    "inspect",
    "count_tokens",
    "open",
    "generate",
    "run_operation",
    "stream_operation",
    "voices",
    "sleep",
    "wake",
    "died",
    "use_threads",
    "use_idle_time",
    "limit_snapshots",
    "quit",
]


async def send(writer: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message, protocol=5)
    writer.writelines((len(data).to_bytes(_LENGTH_BYTES), data))
    await writer.drain()


async def receive(reader: asyncio.StreamReader) -> Any:
    size = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
    return pickle.loads(await reader.readexactly(size))

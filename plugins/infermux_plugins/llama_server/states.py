"""Carrying llama-server's slots over from one process to the next."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from infermux.sdk import SHORTEST_SNAPSHOT, InfermuxError, ModelSnapshots, ServerModel, Snapshot

_FILE = "slot.bin"
_SECONDS = 120


class _Saved(msgspec.Struct):
    n_saved: int


@contextlib.asynccontextmanager
async def carried_over(
    model: ServerModel, snapshots: ModelSnapshots, slots: int
) -> AsyncIterator[None]:
    """Fill the slots with the model's last ones, and save them again at the end.

    The server matches prompts to slots itself. Either step may fail, and only costs a prefill.
    """
    file = model.workspace.folder / _FILE

    async def act(slot: int, action: str) -> bytes:
        async with asyncio.timeout(_SECONDS):
            url = f"{model.origin}/slots/{slot}?action={action}"
            return await model.call("POST", url, {"filename": _FILE})

    restored = []
    for slot, snapshot in enumerate(snapshots.all()[:slots]):
        with contextlib.suppress(InfermuxError, TimeoutError, OSError):
            if await asyncio.to_thread(_unpack, snapshots, snapshot, file):
                # One that it refuses is replaced as well.
                restored.append(snapshot)
                await act(slot, "restore")
    file.unlink(missing_ok=True)
    try:
        yield
    finally:
        with contextlib.suppress(InfermuxError, TimeoutError, OSError, ValueError):
            for slot in range(slots):
                saved = msgspec.json.decode(await act(slot, "save"), type=_Saved)
                if saved.n_saved >= SHORTEST_SNAPSHOT:
                    await asyncio.to_thread(_pack, snapshots, file)
            for snapshot in restored:
                await asyncio.to_thread(snapshots.discard, snapshot)
            await asyncio.to_thread(snapshots.flush)


def _unpack(snapshots: ModelSnapshots, snapshot: Snapshot, file: Path) -> bool:
    return bool((read := snapshots.read(snapshot)) and file.write_bytes(read[0]))


def _pack(snapshots: ModelSnapshots, file: Path) -> None:
    with file.open("rb") as source:
        # The file is opaque, so its one token is only a name that no other snapshot has.
        snapshots.save([secrets.randbits(63)], 1, file.stat().st_size, source.readinto)

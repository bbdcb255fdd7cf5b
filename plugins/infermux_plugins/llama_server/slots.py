"""Choosing llama-server's slot for each request, and saving the conversation that it displaces.

The server itself compares a slot's tokens with the prompt. So any failure here costs only a
prefill, as long as the slot's `salt` is right.
"""

import asyncio
import contextlib
import itertools
from array import array
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from infermux.sdk import (
    SHORTEST_SNAPSHOT,
    InfermuxError,
    ModelSnapshots,
    Request,
    ServerModel,
    Snapshot,
    adapter_stamp,
    common_prefix,
    request_body,
    tagged,
)
from infermux.sdk.unstable import UNSTORED_SALT, is_unstored
from infermux_plugins.llama_server.slot_files import file_in_memory, file_on_disk

_TIMEOUT_SECONDS = 120
_HEADER_BYTES = 12
_MAX_FILE_TOKENS = 2**21
_PACKED_MARKER, _PACKED_VERSION = -1, 1
_FAILURES = (InfermuxError, TimeoutError, OSError, ValueError, LookupError)
# A template may write a prompt's last tokens differently once another turn follows them.
_UNSTABLE_TAIL_TOKENS = 16
# Saving and restoring a token is about this many times faster than prefilling it.
_RESTORE_SPEEDUP = 32
_TYPICAL_REPLY_TOKENS = 512
# The server keeps a checkpoint this far before a prompt's end.
_CHECKPOINT_DISTANCE_TOKENS = 512


@dataclass(eq=False)
class ServerSlot:
    """What the gateway knows of one of llama-server's slots."""

    number: int
    # The slot's last request, and that request's tokens, which are None until they are needed.
    request: Request | None = None
    tokens: list[int] | None = field(default_factory=list)
    # The tokens that the slot holds in the KV cache.
    size: int = 0
    # Whether those are saved in a snapshot, and whether the request began from a snapshot.
    saved: bool = False
    restored: bool = False
    # Whether the server has prefilled all of that request.
    prefilled: bool = False
    # The adapter that the server has applied to the slot, or "" if that is not known.
    adapter: str | None = ""
    # The cache salt of the slot's contents, or None if that is not known.
    salt: str | None = ""
    busy: bool = False
    last_used: int = 0


class ServerSlots:
    """One server's slots. `rewinds` is false for a recurrent state or a sliding window."""

    def __init__(
        self,
        model: ServerModel,
        tokenize: Callable[[Request], Awaitable[list[int]]],
        snapshots: ModelSnapshots,
        count: int,
        *,
        rewinds: bool,
    ) -> None:
        self._model, self._tokenize, self._snapshots = model, tokenize, snapshots
        self._rewinds = rewinds
        self._stamps = {path: adapter_stamp(path) for path in model.variant.adapters}
        self._slots = [ServerSlot(number) for number in range(count)]
        self._vacancies, self._choosing = asyncio.Semaphore(count), asyncio.Lock()
        self._clock = itertools.count(1)

    @contextlib.asynccontextmanager
    async def slot_for(self, request: Request) -> AsyncIterator[ServerSlot]:
        async with self._vacancies:
            async with self._choosing:
                slot = await self._choose(request)
                slot.saved, slot.prefilled, slot.busy = False, False, True
            try:
                yield slot
            finally:
                slot.busy, slot.restored, slot.last_used = False, False, next(self._clock)

    async def save_all(self) -> None:
        for slot in self._idle():
            await self._save(slot)

    def _idle(self) -> list[ServerSlot]:
        """Return the idle slots: the nearly empty ones first, then the least recently used."""
        idle = (slot for slot in self._slots if not slot.busy)
        return sorted(idle, key=lambda slot: (slot.size >= SHORTEST_SNAPSHOT, slot.last_used))

    async def _choose(self, request: Request) -> ServerSlot:
        idle = self._idle()
        # Most requests are a conversation's next turn, which is recognised without tokenizing.
        for slot in sorted(idle, key=lambda slot: -slot.size):
            if slot.request and (added := _added_tokens(slot.request, request)) is not None:
                await self._make_room(slot, slot.size + added)
                slot.request, slot.tokens, slot.size = request, None, slot.size + added
                return slot
        tokens = self._tagged(await self._tokenize(request), request)
        if len(tokens) >= (self._model.context or 2**31):
            # The server will refuse this prompt as too long.
            return idle[0]
        shared = {slot: self._reusable(await self._tokens(slot), tokens) for slot in idle}
        slot = max(idle, key=shared.__getitem__)
        held, loses = shared[slot], len(slot.tokens or ()) - shared[slot]
        snapshot = await asyncio.to_thread(self._best_snapshot, tokens, held)
        worth_taking = held >= max(SHORTEST_SNAPSHOT, slot.size // _RESTORE_SPEEDUP)
        if snapshot or not (worth_taking or loses < min(held, SHORTEST_SNAPSHOT)):
            slot = idle[0]
        if snapshot or len(slot.tokens or ()) - shared[slot] >= SHORTEST_SNAPSHOT:
            await self._save(slot)
        await self._make_room(slot, max(len(tokens), len(snapshot.tokens) if snapshot else 0))
        slot.request, slot.tokens, slot.size = None, [], 0
        await self._switch_adapter(slot, request)
        if snapshot:
            slot.salt = None
            slot.restored = await self._restore(slot, snapshot)
            slot.salt = request.cache_salt if slot.restored else None
        slot.request, slot.tokens, slot.size = request, tokens, len(tokens)
        return slot

    def _tagged(self, tokens: list[int], request: Request) -> list[int]:
        return tagged(tokens, self._stamps.get(request.adapter or ""), request.cache_salt)

    async def _switch_adapter(self, slot: ServerSlot, request: Request) -> None:
        """Apply the request's adapter. That empties the slot, so it must precede a restore."""
        if self._stamps and slot.adapter != request.adapter:
            slot.adapter = ""
            with contextlib.suppress(*_FAILURES):
                await self._prefill(slot, [0], request)
        else:
            slot.adapter = request.adapter

    async def _prefill(self, slot: ServerSlot, tokens: list[int], request: Request) -> None:
        body = {"prompt": tokens, "id_slot": slot.number, "n_predict": 0}
        adapters = {"lora": request.extra["lora"]} if self._stamps else {}
        await self._ask("completion", body | adapters | {"response_fields": ["stop"]})
        slot.adapter = request.adapter

    def _reusable(self, held: list[int], tokens: list[int]) -> int:
        shared = common_prefix(held, tokens)
        return shared if self._rewinds or len(held) - shared <= _CHECKPOINT_DISTANCE_TOKENS else 0

    async def _tokens(self, slot: ServerSlot) -> list[int]:
        if slot.tokens is None:
            assert slot.request
            slot.tokens = self._tagged(await self._tokenize(slot.request), slot.request)
        return slot.tokens

    def _best_snapshot(self, tokens: list[int], held: int) -> Snapshot | None:
        best, best_shared = None, held + SHORTEST_SNAPSHOT - 1
        # A snapshot much longer than the prompt could crowd out the replies that are running.
        max_tokens = (
            len(tokens) + _TYPICAL_REPLY_TOKENS if any(s.busy for s in self._slots) else 2**31
        )
        for snapshot in self._snapshots.all():
            # An old snapshot's index holds one placeholder token. Its state has the real ones.
            if len(snapshot.tokens) == 1 and (read := self._snapshots.read(snapshot)):
                snapshot.tokens = _tokens_in(read[0])
            shared = common_prefix(snapshot.tokens, tokens)
            if (
                shared > best_shared
                and shared >= snapshot.least
                and len(snapshot.tokens) <= max_tokens
            ):
                best, best_shared = snapshot, shared
        return best

    async def _make_room(self, taker: ServerSlot, size: int) -> None:
        """Save and clear idle slots until `size` tokens fit. The server would not save them."""
        room = (self._model.context or 2**31) - size - min(_TYPICAL_REPLY_TOKENS, size)
        for slot in self._idle():
            crowded = sum(other.size for other in self._slots if other is not taker) > room
            if crowded and slot is not taker and slot.size:
                await self._clear(slot)

    async def _clear(self, slot: ServerSlot) -> None:
        await self._save(slot)
        slot.request, slot.tokens, slot.size = None, [], 0
        with contextlib.suppress(*_FAILURES):
            await self._ask(f"slots/{slot.number}?action=erase", {})

    async def _save(self, slot: ServerSlot) -> None:
        request = slot.request
        if slot.saved or slot.size < SHORTEST_SNAPSHOT or not self._snapshots.enabled:
            return
        if request is None or (slot.adapter, slot.salt) != (request.adapter, request.cache_salt):
            return
        with (
            contextlib.suppress(*_FAILURES),
            self._file(request.cache_salt.startswith(UNSTORED_SALT)) as file,
        ):
            if not self._rewinds and slot.prefilled and (tokens := await self._tokenize(request)):
                # Checkpoints are not saved with a slot, so rewind while the server still has them.
                await self._prefill(slot, tokens[:-_UNSTABLE_TAIL_TOKENS] or tokens, request)
            await self._ask(f"slots/{slot.number}?action=save", {"filename": file.name})
            await asyncio.to_thread(self._pack, file, request)
            slot.saved = True

    def _pack(self, file: Path, request: Request) -> None:
        with file.open("rb") as source:
            tokens = _tokens_in(memoryview(source.read(_HEADER_BYTES + 4 * _MAX_FILE_TOKENS)))
            if len(tokens) >= SHORTEST_SNAPSHOT:
                source.seek(0)
                tokens = self._tagged(tokens, request)
                least = 0 if self._rewinds else len(tokens)
                self._snapshots.save(tokens, least, file.stat().st_size, source.readinto)
                self._snapshots.drop_earlier_turns(tokens)

    async def _restore(self, slot: ServerSlot, snapshot: Snapshot) -> bool:
        def unpack(file: Path) -> bool:
            return bool((read := self._snapshots.read(snapshot)) and file.write_bytes(read[0]))

        with contextlib.suppress(*_FAILURES), self._file(is_unstored(snapshot.tokens)) as file:
            if not await asyncio.to_thread(unpack, file):
                return False
            restore = f"slots/{slot.number}?action=restore", {"filename": file.name}
            with contextlib.suppress(InfermuxError):
                return bool(await self._ask(*restore))
            # Sliding windows have a smaller cache of their own, which idle slots may have filled.
            for other in self._idle():
                await self._clear(other)
            return bool(await self._ask(*restore))
        return False

    def _file(self, unstored: bool) -> contextlib.AbstractContextManager[Path]:
        return (file_in_memory if unstored else file_on_disk)(self._model.workspace.folder)

    async def _ask(self, route: str, body: object) -> Any:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            reply = await self._model.call("POST", f"{self._model.origin}/{route}", body)
        return msgspec.json.decode(reply)


def _added_tokens(old: Request, new: Request) -> int | None:
    """Estimate, generously, the tokens that `new` adds to `old`. None if it doesn't continue it."""
    count = len(old.messages)
    same = (old.adapter, old.tools, old.messages) == (new.adapter, new.tools, new.messages[:count])
    if not (count and same and old.cache_salt == new.cache_salt):
        return None
    rest = structs.replace(new, messages=new.messages[count:], tools=())
    return len(msgspec.json.encode(request_body(rest, "")["messages"])) // 3


def _tokens_in(state: memoryview) -> list[int]:
    """Read the tokens in a slot's file: a magic number, a version, a count, then 32-bit words.

    In b9222 the words are the tokens. Later builds put a marker, a version and a count first.
    """
    end = _HEADER_BYTES + 4 * int.from_bytes(state[8:_HEADER_BYTES], "little")
    words = array("i", state[_HEADER_BYTES:end].tobytes()).tolist() if end <= len(state) else []
    if words[:1] != [_PACKED_MARKER]:
        return words
    return words[3 : 3 + words[2]] if words[1:2] == [_PACKED_VERSION] else []

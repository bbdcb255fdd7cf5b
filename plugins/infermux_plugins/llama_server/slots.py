"""Choosing llama-server's slot for each request, and saving the conversation that it displaces.

The server compares a slot with the prompt itself. So whatever fails here only costs a prefill,
as long as a slot's `salt` is right.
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

_SECONDS = 120
_HEAD, _MOST_TOKENS = 12, 2**21
_PACKED_MARKER, _PACKED_VERSION = -1, 1
_FAILURES = (InfermuxError, TimeoutError, OSError, ValueError, LookupError)
# A template may write a prompt's last tokens differently once another turn follows them.
_UNSETTLED = 16
# A token is saved and restored about this many times sooner than it is prefilled.
_COPY_ADVANTAGE = 32
_USUAL_REPLY = 512
# The server keeps a checkpoint this far before a prompt's end.
_CHECKPOINT_REACH = 512


@dataclass(eq=False)
class Slot:
    number: int
    # Its last request, and that one's tokens once they have been needed.
    request: Request | None = None
    tokens: list[int] | None = field(default_factory=list)
    # What it takes of the cache.
    size: int = 0
    # Whether that is in a snapshot, and whether the request began from one.
    saved: bool = False
    restored: bool = False
    # Whether the server has prefilled all of that request.
    prefilled: bool = False
    # The adapter that the server has for it, or "" if that is not known.
    adapter: str | None = ""
    # That of what the server holds in it, or None if that is not known.
    salt: str | None = ""
    busy: bool = False
    used: int = 0


class Slots:
    """`rewinds` is false for a model with a recurrent state or a sliding window."""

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
        self._slots = [Slot(number) for number in range(count)]
        self._vacancies, self._choosing = asyncio.Semaphore(count), asyncio.Lock()
        self._clock = itertools.count(1)

    @contextlib.asynccontextmanager
    async def slot_for(self, request: Request) -> AsyncIterator[Slot]:
        async with self._vacancies:
            async with self._choosing:
                slot = await self._choose(request)
                slot.saved, slot.prefilled, slot.busy = False, False, True
            try:
                yield slot
            finally:
                slot.busy, slot.restored, slot.used = False, False, next(self._clock)

    async def put_away(self) -> None:
        for slot in self._idle():
            await self._save(slot)

    def _idle(self) -> list[Slot]:
        """Those that have least to lose come first."""
        idle = (slot for slot in self._slots if not slot.busy)
        return sorted(idle, key=lambda slot: (slot.size >= SHORTEST_SNAPSHOT, slot.used))

    async def _choose(self, request: Request) -> Slot:
        idle = self._idle()
        # A conversation's next turn, which is the usual request, is known without its tokens.
        for slot in sorted(idle, key=lambda slot: -slot.size):
            if slot.request and (added := _added(slot.request, request)) is not None:
                await self._make_room(slot, slot.size + added)
                slot.request, slot.tokens, slot.size = request, None, slot.size + added
                return slot
        tokens = self._tagged(await self._tokenize(request), request)
        if len(tokens) >= (self._model.context or 2**31):
            # The server will refuse it.
            return idle[0]
        shared = {slot: self._reusable(await self._tokens(slot), tokens) for slot in idle}
        slot = max(idle, key=shared.__getitem__)
        held, loses = shared[slot], len(slot.tokens or ()) - shared[slot]
        snapshot = await asyncio.to_thread(self._best_snapshot, tokens, held)
        worth_taking = held >= max(SHORTEST_SNAPSHOT, slot.size // _COPY_ADVANTAGE)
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

    async def _switch_adapter(self, slot: Slot, request: Request) -> None:
        """The server empties a slot whose adapter changes, so that must come before a restore."""
        if self._stamps and slot.adapter != request.adapter:
            slot.adapter = ""
            with contextlib.suppress(*_FAILURES):
                await self._prefill(slot, [0], request)
        else:
            slot.adapter = request.adapter

    async def _prefill(self, slot: Slot, tokens: list[int], request: Request) -> None:
        body = {"prompt": tokens, "id_slot": slot.number, "n_predict": 0}
        adapters = {"lora": request.extra["lora"]} if self._stamps else {}
        await self._ask("completion", body | adapters | {"response_fields": ["stop"]})
        slot.adapter = request.adapter

    def _reusable(self, held: list[int], tokens: list[int]) -> int:
        shared = common_prefix(held, tokens)
        return shared if self._rewinds or len(held) - shared <= _CHECKPOINT_REACH else 0

    async def _tokens(self, slot: Slot) -> list[int]:
        if slot.tokens is None:
            assert slot.request
            slot.tokens = self._tagged(await self._tokenize(slot.request), slot.request)
        return slot.tokens

    def _best_snapshot(self, tokens: list[int], held: int) -> Snapshot | None:
        best, most = None, held + SHORTEST_SNAPSHOT - 1
        # One that is much longer than the prompt could crowd out the replies that are running.
        longest = len(tokens) + _USUAL_REPLY if any(s.busy for s in self._slots) else 2**31
        for snapshot in self._snapshots.all():
            # The first release named a snapshot by one made-up token.
            if len(snapshot.tokens) == 1 and (read := self._snapshots.read(snapshot)):
                snapshot.tokens = _tokens_in(read[0])
            shared = common_prefix(snapshot.tokens, tokens)
            if shared > most and shared >= snapshot.least and len(snapshot.tokens) <= longest:
                best, most = snapshot, shared
        return best

    async def _make_room(self, taker: Slot, size: int) -> None:
        """The server would clear idle slots by itself, and save nothing."""
        room = (self._model.context or 2**31) - size - min(_USUAL_REPLY, size)
        for slot in self._idle():
            crowded = sum(other.size for other in self._slots if other is not taker) > room
            if crowded and slot is not taker and slot.size:
                await self._clear(slot)

    async def _clear(self, slot: Slot) -> None:
        await self._save(slot)
        slot.request, slot.tokens, slot.size = None, [], 0
        with contextlib.suppress(*_FAILURES):
            await self._ask(f"slots/{slot.number}?action=erase", {})

    async def _save(self, slot: Slot) -> None:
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
                # The server's checkpoints are not saved, so it goes back while it has them.
                await self._prefill(slot, tokens[:-_UNSETTLED] or tokens, request)
            await self._ask(f"slots/{slot.number}?action=save", {"filename": file.name})
            await asyncio.to_thread(self._pack, file, request)
            slot.saved = True

    def _pack(self, file: Path, request: Request) -> None:
        with file.open("rb") as source:
            tokens = _tokens_in(memoryview(source.read(_HEAD + 4 * _MOST_TOKENS)))
            if len(tokens) >= SHORTEST_SNAPSHOT:
                source.seek(0)
                tokens = self._tagged(tokens, request)
                least = 0 if self._rewinds else len(tokens)
                self._snapshots.save(tokens, least, file.stat().st_size, source.readinto)
                self._snapshots.drop_earlier_turns(tokens)

    async def _restore(self, slot: Slot, snapshot: Snapshot) -> bool:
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
        async with asyncio.timeout(_SECONDS):
            reply = await self._model.call("POST", f"{self._model.origin}/{route}", body)
        return msgspec.json.decode(reply)


def _added(old: Request, new: Request) -> int | None:
    """At most about how many tokens `new` adds to `old`, or None if it does not go on from it."""
    count = len(old.messages)
    same = (old.adapter, old.tools, old.messages) == (new.adapter, new.tools, new.messages[:count])
    if not (count and same and old.cache_salt == new.cache_salt):
        return None
    rest = structs.replace(new, messages=new.messages[count:], tools=())
    return len(msgspec.json.encode(request_body(rest, "")["messages"])) // 3


def _tokens_in(state: memoryview) -> list[int]:
    """A slot's file has a magic number, a version, a count and then so many words of 32 bits.

    In b9222 those are its tokens. Later builds put a marker, a version and a count before them.
    """
    end = _HEAD + 4 * int.from_bytes(state[8:_HEAD], "little")
    words = array("i", state[_HEAD:end].tobytes()).tolist() if end <= len(state) else []
    if words[:1] != [_PACKED_MARKER]:
        return words
    return words[3 : 3 + words[2]] if words[1:2] == [_PACKED_VERSION] else []

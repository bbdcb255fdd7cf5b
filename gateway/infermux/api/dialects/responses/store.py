"""Earlier responses and their conversations, in the state database, for the key that made them."""

import re
import sqlite3
import time
from collections.abc import Collection

import msgspec

from infermux.api.dialects import Json
from infermux.core.database import StateDatabase
from infermux.core.errors import DiskError, InvalidRequest, quote
from infermux.core.record import Caller

KEPT_DAYS = 30
# The rough size of a row and its indexes, besides their text.
_ROW_OVERHEAD_BYTES = 300
# An output item's id holds its response's id, and then its index in the output.
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})[0-9a-f]{4}")
# Selects a response and its ancestors.
_TURNS = """WITH RECURSIVE turns (parent, size, items, depth) AS (
    SELECT parent, size, items, 0 FROM responses WHERE id = ?
    UNION ALL
    SELECT r.parent, r.size, r.items, depth + 1 FROM responses r JOIN turns ON r.id = turns.parent)
"""
_HAS_CHILDREN = "EXISTS (SELECT 1 FROM responses child WHERE child.parent = responses.id)"


def not_stored(id_: str, param: str) -> InvalidRequest:
    return InvalidRequest(
        f"{quote(id_)} is not stored for this key. A response is kept for {KEPT_DAYS} days, while"
        " there is room.",
        "Send the whole conversation in `input`, or raise `limits.stored_responses`.",
        param=param,
    )


class Store:
    def __init__(self) -> None:
        self._database = StateDatabase()

    async def put(
        self, caller: Caller, response: Json, items: list[Json], parent: str | None, budget: int
    ) -> None:
        """Store a response whose conversation is its parent's and then `items`.

        To stay within `budget` bytes, the key's least recently continued conversations are deleted.
        """

        def work(database: sqlite3.Connection) -> None:
            _expire(database)
            texts = msgspec.json.encode(response), msgspec.json.encode(items)
            size, owner = _ROW_OVERHEAD_BYTES + sum(map(len, texts)), caller.identity
            query = f"{_TURNS} SELECT sum(size) FROM turns"
            (earlier,) = database.execute(query, [parent]).fetchone()
            if parent and earlier is None:
                raise DiskError("The response before it has been deleted.")
            if size + (earlier or 0) > budget:
                cause = "Its conversation is larger than a key's share."
                raise DiskError(cause, "Raise `limits.stored_responses`.")
            row = response["id"], owner, parent, time.time(), size, *texts
            database.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            oldest = f"SELECT id FROM responses WHERE owner = ? AND id != ? AND NOT {_HAS_CHILDREN}"
            held = _add_size(database, owner, size)
            while held > budget:
                found = database.execute(f"{oldest} ORDER BY created LIMIT 1", [owner, row[0]])
                _remove(database, found.fetchone()[0])
                held = _add_size(database, owner, 0)

        await self._database.run(work)

    async def expire(self) -> None:
        if self._database.exists():
            await self._database.run(_expire)

    async def response(self, caller: Caller, id_: str) -> Json | None:
        return await self._database.run(lambda database: _response(database, caller, id_))

    async def conversation(self, caller: Caller, id_: str) -> list[Json] | None:
        """Return every item up to the end of a response's output, or None if it is not stored."""

        def work(database: sqlite3.Connection) -> list[Json] | None:
            if _response(database, caller, id_) is None:
                return None
            query = f"{_TURNS} SELECT items FROM turns ORDER BY depth DESC"
            turns = database.execute(query, [id_])
            return [item for (items,) in turns for item in msgspec.json.decode(items)]

        return await self._database.run(work)

    async def output_items(self, caller: Caller, ids: Collection[str]) -> dict[str, Json]:
        """Return the stored output items that have these ids, by id."""

        def work(database: sqlite3.Connection) -> dict[str, Json]:
            numbers = {found[1] for id_ in ids if (found := _ITEM_ID.fullmatch(id_))}
            responses = (_response(database, caller, f"resp_{number}") for number in numbers)
            items = (item for response in responses if response for item in response["output"])
            return {item["id"]: item for item in items if item["id"] in ids}

        return await self._database.run(work)

    async def delete(self, caller: Caller, id_: str) -> bool:
        """Delete a response, and return whether it was stored."""

        def work(database: sqlite3.Connection) -> bool:
            if is_there := _response(database, caller, id_) is not None:
                _remove(database, id_)
            return is_there

        return await self._database.run(work)


def _response(database: sqlite3.Connection, caller: Caller, id_: str) -> Json | None:
    _expire(database)
    query = "SELECT response FROM responses WHERE id = ? AND owner = ? AND response IS NOT NULL"
    row = database.execute(query, [id_, caller.identity]).fetchone()
    return msgspec.json.decode(row[0], type=Json) if row else None


def _expire(database: sqlite3.Connection) -> None:
    query = "SELECT id FROM responses WHERE created < ? AND response IS NOT NULL"
    for (id_,) in database.execute(query, [time.time() - KEPT_DAYS * 86_400]).fetchall():
        _remove(database, id_)


def _remove(database: sqlite3.Connection, id_: str) -> None:
    """Delete a response. Its row and items stay for as long as a later response continues it."""
    database.execute("UPDATE responses SET response = NULL WHERE id = ?", [id_])
    unused = f"FROM responses WHERE id = ? AND response IS NULL AND NOT {_HAS_CHILDREN}"
    while row := database.execute(f"SELECT parent, owner, size {unused}", [id_]).fetchone():
        database.execute("DELETE FROM responses WHERE id = ?", [id_])
        id_, owner, size = row
        _add_size(database, owner, -size)


def _add_size(database: sqlite3.Connection, owner: bytes, size: int) -> int:
    """Add `size` to a key's stored bytes, and return the new total."""
    database.execute(
        "INSERT INTO response_sizes VALUES (?, ?)"
        " ON CONFLICT (owner) DO UPDATE SET size = size + excluded.size",
        [owner, size],
    )
    query = "SELECT size FROM response_sizes WHERE owner = ?"
    return int(database.execute(query, [owner]).fetchone()[0])

"""Earlier responses and their conversations, in the state database, for the key that made them."""

import re
import sqlite3
import time
from collections.abc import Collection
from typing import Any

import msgspec

from infermux.core.database import StateDatabase
from infermux.core.errors import DiskError, InvalidRequest, quote
from infermux.core.record import Caller

Json = dict[str, Any]
KEPT_DAYS = 30
# About what a row and its indexes take besides their text.
_ROW_BYTES = 300
# An output item's id has its response's number, and then its own place.
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})[0-9a-f]{4}")
_TURNS = """WITH RECURSIVE turns (parent, size, items, depth) AS (
    SELECT parent, size, items, 0 FROM responses WHERE id = ?
    UNION ALL
    SELECT r.parent, r.size, r.items, depth + 1 FROM responses r JOIN turns ON r.id = turns.parent)
"""
_HAS_HEIRS = "EXISTS (SELECT 1 FROM responses heir WHERE heir.parent = responses.id)"


def not_stored(name: str, param: str) -> InvalidRequest:
    return InvalidRequest(
        f"{quote(name)} is not stored for this key. A response is kept for {KEPT_DAYS} days, while"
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
        """Keep a response whose conversation is its parent's and then `items`.

        The key's least recently continued conversations make way for it.
        """

        def work(database: sqlite3.Connection) -> None:
            _expire(database)
            texts = msgspec.json.encode(response), msgspec.json.encode(items)
            size, owner = _ROW_BYTES + sum(map(len, texts)), caller.identity
            (earlier,) = database.execute(
                f"{_TURNS} SELECT sum(size) FROM turns", [parent]
            ).fetchone()
            if parent and earlier is None:
                raise DiskError("The response before it has been deleted.")
            if size + (earlier or 0) > budget:
                cause = "Its conversation is larger than a key's share."
                raise DiskError(cause, "Raise `limits.stored_responses`.")
            row = response["id"], owner, parent, time.time(), size, *texts
            database.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            oldest = f"SELECT id FROM responses WHERE owner = ? AND id != ? AND NOT {_HAS_HEIRS}"
            held = _add_size(database, owner, size)
            while held > budget:
                found = database.execute(f"{oldest} ORDER BY created LIMIT 1", [owner, row[0]])
                _remove(database, found.fetchone()[0])
                held = _add_size(database, owner, 0)

        await self._database.run(work)

    async def expire(self) -> None:
        if self._database.exists():
            await self._database.run(_expire)

    async def response(self, caller: Caller, name: str) -> Json | None:
        return await self._database.run(lambda database: _response(database, caller, name))

    async def conversation(self, caller: Caller, name: str) -> list[Json] | None:
        """Every item up to the end of that response's output."""

        def work(database: sqlite3.Connection) -> list[Json] | None:
            if _response(database, caller, name) is None:
                return None
            turns = database.execute(
                f"{_TURNS} SELECT items FROM turns ORDER BY depth DESC", [name]
            )
            return [item for (items,) in turns for item in msgspec.json.decode(items)]

        return await self._database.run(work)

    async def output_items(self, caller: Caller, names: Collection[str]) -> dict[str, Json]:
        """Those of these ids that are stored."""

        def work(database: sqlite3.Connection) -> dict[str, Json]:
            numbers = {found[1] for name in names if (found := _ITEM_ID.fullmatch(name))}
            responses = (_response(database, caller, f"resp_{number}") for number in numbers)
            items = (item for response in responses if response for item in response["output"])
            return {item["id"]: item for item in items if item["id"] in names}

        return await self._database.run(work)

    async def delete(self, caller: Caller, name: str) -> bool:
        """Returns whether it was there."""

        def work(database: sqlite3.Connection) -> bool:
            if is_there := _response(database, caller, name) is not None:
                _remove(database, name)
            return is_there

        return await self._database.run(work)


def _response(database: sqlite3.Connection, caller: Caller, name: str) -> Json | None:
    _expire(database)
    query = "SELECT response FROM responses WHERE id = ? AND owner = ? AND response IS NOT NULL"
    row = database.execute(query, [name, caller.identity]).fetchone()
    return msgspec.json.decode(row[0], type=Json) if row else None


def _expire(database: sqlite3.Connection) -> None:
    query = "SELECT id FROM responses WHERE created < ? AND response IS NOT NULL"
    for (name,) in database.execute(query, [time.time() - KEPT_DAYS * 86_400]).fetchall():
        _remove(database, name)


def _remove(database: sqlite3.Connection, name: str) -> None:
    """Its items stay for as long as a later response's conversation has them."""
    database.execute("UPDATE responses SET response = NULL WHERE id = ?", [name])
    unused = f"FROM responses WHERE id = ? AND response IS NULL AND NOT {_HAS_HEIRS}"
    while row := database.execute(f"SELECT parent, owner, size {unused}", [name]).fetchone():
        database.execute("DELETE FROM responses WHERE id = ?", [name])
        name, owner, size = row
        _add_size(database, owner, -size)


def _add_size(database: sqlite3.Connection, owner: bytes, size: int) -> int:
    """Returns the bytes that the key then has stored."""
    database.execute(
        "INSERT INTO response_sizes VALUES (?, ?)"
        " ON CONFLICT (owner) DO UPDATE SET size = size + excluded.size",
        [owner, size],
    )
    return int(
        database.execute("SELECT size FROM response_sizes WHERE owner = ?", [owner]).fetchone()[0]
    )

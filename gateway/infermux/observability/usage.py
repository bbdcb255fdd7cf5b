"""What each key has used, by day, model and variant. It is kept in the state database."""

import asyncio
import contextlib
import operator
import sqlite3
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from datetime import date
from pathlib import Path
from typing import Literal, NamedTuple

import structlog

from infermux.core.database import StateDatabase
from infermux.core.errors import DiskError
from infermux.core.record import Record

Dimension = Literal["day", "key", "model", "variant"]
_WRITE_INTERVAL_SECONDS = 2

log = structlog.get_logger()


class Amounts(NamedTuple):
    requests: int = 0
    # `cached_tokens` are part of `input_tokens`, and `reasoning_tokens` of `output_tokens`.
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    # The time that the requests spent in an engine.
    seconds: float = 0
    cost: float = 0

    def plus(self, other: "Amounts") -> "Amounts":
        return Amounts(*map(operator.add, self, other))


class _Row(NamedTuple):
    day: str
    # The key's `Caller.account`.
    key: str
    model: str
    variant: str


_ADD = (
    f"INSERT INTO usage VALUES ({', '.join('?' * len(_Row._fields + Amounts._fields))})"
    f" ON CONFLICT ({', '.join(_Row._fields)}) DO UPDATE SET "
    + ", ".join(f"{name} = {name} + excluded.{name}" for name in Amounts._fields)
)


def today() -> date:
    """Days and months are those of the gateway's time zone."""
    return date.today()


class UsageLog:
    """Adds requests up in memory, and writes the sums on a thread every few seconds."""

    def __init__(self) -> None:
        self._database = StateDatabase()
        self._unwritten: defaultdict[_Row, Amounts] = defaultdict(Amounts)
        self._write_error = ""
        # By account and day, and by account and the first day of the month.
        self._tokens = Counter[tuple[str, date]]()
        self._spend: defaultdict[tuple[str, date], float] = defaultdict(float)
        # Set once those two include what earlier runs of the gateway recorded.
        self.restored = asyncio.Event()

    def keep_in(self, folder: Path) -> None:
        """Use a database in this folder, and not the user's own. Call this before `running`."""
        self._database = StateDatabase(folder)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        stopping = asyncio.Event()
        writing = asyncio.create_task(self._write_until(stopping))
        try:
            yield
        finally:
            stopping.set()
            await writing

    def add(self, record: Record, now: float) -> None:
        """Count a request that has ended, if it reached a variant."""
        if record.leased is None:
            return
        usage, day, account = record.total_usage, today(), record.caller.account
        tokens = usage.prompt, usage.cached, usage.completion, usage.reasoning
        row = _Row(day.isoformat(), account, record.model, record.variant)
        amounts = Amounts(1, *tokens, now - record.leased, record.cost)
        self._unwritten[row] = self._unwritten[row].plus(amounts)
        self._count(account, day, usage.prompt + usage.completion, record.cost)

    def tokens_today(self, account: str) -> int:
        return self._tokens[account, today()]

    def spend_this_month(self, account: str) -> float:
        return self._spend.get((account, today().replace(day=1)), 0)

    async def sums(
        self, since: date, by: Sequence[Dimension]
    ) -> list[tuple[tuple[str, ...], Amounts]]:
        """Return the amounts from a day on, for each combination of the values of `by`."""
        groups = ", ".join(by)
        totals = ", ".join(f"sum({name})" for name in Amounts._fields)
        query = f"SELECT {groups}, {totals} FROM usage WHERE day >= ? GROUP BY {groups}"
        if self.restored.is_set():
            await self._write()
        if not self._database.exists():
            return []
        rows = await self._database.run(lambda db: db.execute(query, [str(since)]).fetchall())
        return [(row[: len(by)], Amounts(*row[len(by) :])) for row in rows]

    def _count(self, account: str, day: date, tokens: int, cost: float) -> None:
        self._tokens[account, day] += tokens
        self._spend[account, day.replace(day=1)] += cost

    async def _write_until(self, stopping: asyncio.Event) -> None:
        await self._restore()
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), _WRITE_INTERVAL_SECONDS)
            is_last = stopping.is_set()
            try:
                await self._write()
                self._write_error = ""
            except DiskError as error:
                if str(error) != self._write_error:
                    log.error("usage is kept in memory until it can be saved", reason=str(error))
                self._write_error = str(error)
            if is_last:
                return

    async def _restore(self) -> None:
        try:
            for (day, account), used in await self.sums(today().replace(day=1), ("day", "key")):
                tokens = used.input_tokens + used.output_tokens
                self._count(account, date.fromisoformat(day), tokens, used.cost)
        except DiskError as error:
            log.error("allowances count only from this start", reason=str(error))
        self.restored.set()

    async def _write(self) -> None:
        rows, self._unwritten = self._unwritten, defaultdict(Amounts)

        def write(database: sqlite3.Connection) -> None:
            database.executemany(_ADD, [(*row, *amounts) for row, amounts in rows.items()])

        try:
            if rows:
                # Shielded, so that a report whose client leaves loses no rows.
                await asyncio.shield(self._database.run(write))
        except DiskError:
            for row, amounts in rows.items():
                self._unwritten[row] = self._unwritten[row].plus(amounts)
            raise

"""The SQLite database in the state folder, for what must outlast a restart and be queried."""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from infermux.core.errors import DiskError
from infermux.core.paths import state_dir
from infermux.system.files import make_private

T = TypeVar("T")

# Each entry migrates the database to the next `user_version`. Never change a released entry.
_MIGRATIONS = (
    (
        # A response has only the items of its own turn, and its `parent` has those before.
        # `response` is null once it is deleted, while a later response still needs its items.
        """CREATE TABLE responses (
            id TEXT PRIMARY KEY, owner BLOB NOT NULL, parent TEXT, created REAL NOT NULL,
            size INTEGER NOT NULL, response BLOB, items BLOB NOT NULL)""",
        "CREATE INDEX responses_by_owner ON responses (owner, created, size)",
        "CREATE INDEX responses_by_parent ON responses (parent)",
        "CREATE INDEX responses_by_age ON responses (created) WHERE response IS NOT NULL",
        "CREATE TABLE response_sizes (owner BLOB PRIMARY KEY, size INTEGER NOT NULL)",
    ),
    (
        """CREATE TABLE usage (
            day TEXT, key TEXT, model TEXT, variant TEXT,
            requests INTEGER NOT NULL, input_tokens INTEGER NOT NULL,
            cached_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL,
            reasoning_tokens INTEGER NOT NULL, seconds REAL NOT NULL, cost REAL NOT NULL,
            PRIMARY KEY (day, key, model, variant)) WITHOUT ROWID""",
    ),
)
# Another gateway may share the state folder.
_LOCK_WAIT_SECONDS = 10


class StateDatabase:
    """Opens the file for each transaction, so a damaged file can be replaced without a restart."""

    def __init__(self, folder: Path | None = None) -> None:
        self._path = (folder or state_dir("database")) / "state.sqlite"
        self._thread = ThreadPoolExecutor(1, "infermux-database")

    def exists(self) -> bool:
        return os.path.exists(self._path)  # noqa: PTH110

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Do `work` in one transaction, off the event loop. Any fault raises a `DiskError`."""
        return await asyncio.wrap_future(self._thread.submit(self._transaction, work))

    def _transaction(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            make_private(self._path.parent)
            self._path.touch(0o600)
            opened = sqlite3.connect(self._path, _LOCK_WAIT_SECONDS, isolation_level=None)
            # Closing the last connection empties the write-ahead log, so deleted text is gone.
            with contextlib.closing(opened) as database, database:
                if not _version(database):
                    # The file keeps these two settings.
                    database.execute("PRAGMA auto_vacuum = FULL")
                    database.execute("PRAGMA journal_mode = WAL")
                database.execute("PRAGMA secure_delete = ON")
                database.execute("BEGIN IMMEDIATE")
                self._migrate(database)
                return work(database)
        except (OSError, sqlite3.OperationalError) as error:
            remedy = "Check that its disk has room and can be written."
            raise DiskError(f"{self._path} cannot be used ({error}).", remedy) from None
        except sqlite3.DatabaseError as error:
            remedy = "Restore it from a backup, or delete it to start with an empty one."
            raise DiskError(f"{self._path} is damaged ({error}).", remedy) from None

    def _migrate(self, database: sqlite3.Connection) -> None:
        if (version := _version(database)) > len(_MIGRATIONS):
            raise DiskError(f"{self._path} is of a later release.", "Upgrade infermux.")
        for number, statements in enumerate(_MIGRATIONS[version:], version + 1):
            for statement in (*statements, f"PRAGMA user_version = {number}"):
                database.execute(statement)


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])

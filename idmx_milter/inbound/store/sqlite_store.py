"""The store of a single bridge: records in SQLite, counters in memory."""

import contextlib
import hashlib
import math
import sqlite3
import time
from collections import OrderedDict
from pathlib import Path

from idmx_milter.inbound.store.base import RATE_WINDOW, RETENTION, Record, StoreError
from idmx_milter.runtime.database import open_read_only
from idmx_milter.runtime.recovery import RecoveringDatabase

FILE_NAME = "idempotency.sqlite"
# Rows are appended, and only a short hash goes into the index that is written at random.
MIGRATIONS = (
    """
    CREATE TABLE record (
        name_hash BLOB NOT NULL UNIQUE,
        saved INTEGER NOT NULL,
        sha256 BLOB NOT NULL,
        response BLOB NOT NULL
    );
    CREATE INDEX record_by_age ON record (saved)
    """,
    "ALTER TABLE record RENAME COLUMN response TO packed_response",
)
_EXPIRED = "SELECT rowid FROM record WHERE saved < ? LIMIT 2000"
_BYTES_USED = """
    SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_MAX_COUNTERS = 50_000


def name_hash(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()[:16]


def sqlite_fill(directory: Path, size_limit: int) -> float:
    """For `doctor`, which must neither create nor migrate the file."""
    try:
        if (connection := open_read_only(directory / FILE_NAME, MIGRATIONS)) is None:
            return 0
        with contextlib.closing(connection):
            return _fill(connection, size_limit)
    except sqlite3.Error as error:
        raise StoreError(f"{FILE_NAME}: {error}") from None


def _fill(connection: sqlite3.Connection, size_limit: int) -> float:
    """The pages of expired records are used again, so the file's size would overstate it."""
    used: int = connection.execute(_BYTES_USED).fetchone()[0]
    return used / size_limit


class SqliteStore:
    """Claims need no storing, as no other bridge uses the file; so a crash leaves none."""

    def __init__(self, directory: Path) -> None:
        self._database = RecoveringDatabase(directory / FILE_NAME, MIGRATIONS)
        self._counters: OrderedDict[str, tuple[int, float]] = OrderedDict()  # oldest first

    async def claim(self, name: str) -> Record | None:
        query = "SELECT sha256, packed_response FROM record WHERE name_hash = ?"
        try:
            row = self._database.reader.execute(query, (name_hash(name),)).fetchone()
        except sqlite3.Error as error:
            raise self._failure(error) from None
        return Record.unpack(*row) if row else None

    async def confirm(self, name: str) -> None:
        pass

    async def save(self, name: str, record: Record) -> None:
        row = name_hash(name), int(time.time()), record.sha256, record.packed_response
        await self._write("INSERT OR REPLACE INTO record VALUES (?, ?, ?, ?)", *row)

    async def release(self, name: str) -> None:
        pass

    async def count(self, counter: str, more: int) -> tuple[int, int]:
        now, counters = time.monotonic(), self._counters
        while counters and (
            next(iter(counters.values()))[1] <= now or len(counters) > _MAX_COUNTERS
        ):
            counters.popitem(last=False)
        count, ends = counters.get(counter, (0, now + RATE_WINDOW))
        if more:
            counters[counter] = count + more, ends
        return count + more, min(math.ceil(ends - now), RATE_WINDOW)

    async def fill(self, size_limit: int) -> float:
        try:
            return _fill(self._database.reader, size_limit)
        except sqlite3.Error as error:
            raise self._failure(error) from None

    async def maintain(self) -> None:
        await self._database.watch()
        oldest_kept = int(time.time()) - RETENTION
        try:
            expired = self._database.reader.execute(_EXPIRED, (oldest_kept,)).fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from None
        if expired:
            await self._write(f"DELETE FROM record WHERE rowid IN ({_EXPIRED})", oldest_kept)

    async def aclose(self) -> None:
        await self._database.close()

    async def _write(self, statement: str, *values: object) -> None:
        try:
            await self._database.write(lambda db: db.execute(statement, values).rowcount)
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def _failure(self, error: sqlite3.Error) -> StoreError:
        self._database.suspect(error)
        return StoreError(f"{FILE_NAME}: {error}")

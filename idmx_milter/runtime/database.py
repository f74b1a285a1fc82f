"""Durable SQLite storage: versioned schemas and group commit."""

import asyncio
import contextlib
import sqlite3
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from idmx_milter.runtime.errors import OperatorError

T = TypeVar("T")
Change = Callable[[sqlite3.Connection], Any]
Batch = list[tuple[Change, "asyncio.Future[Any]"]]


class DamagedDatabase(OperatorError):
    pass


def is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def open_durable(path: Path, migrations: Sequence[str]) -> sqlite3.Connection:
    """Opens or creates the database. `migrations[n]` leads from version n to n + 1."""
    try:
        connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("PRAGMA synchronous=FULL")
        connection.execute("PRAGMA journal_size_limit=16777216")
        connection.execute("PRAGMA secure_delete=ON")
        version = _version(connection, path, migrations)
        for number, script in enumerate(migrations[version:], version + 1):
            connection.executescript(
                f"BEGIN IMMEDIATE;{script};PRAGMA user_version={number};COMMIT"
            )
    except sqlite3.Error as error:
        raise (DamagedDatabase if is_damage(error) else OperatorError)(f"{path}: {error}") from None
    return connection


def open_read_only(path: Path, migrations: Sequence[str]) -> sqlite3.Connection | None:
    """A connection that never waits for a lock, or None if nothing is stored yet."""
    if not path.exists():
        return None
    connection = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=0)
    connection.row_factory = sqlite3.Row
    if _version(connection, path, migrations) == 0:
        connection.close()
        return None
    return connection


def open_unattended(path: Path) -> sqlite3.Connection:
    """For a database whose daemon is down or starting. The disk may be full.

    It keeps to SQLite's locks: without them, closing would delete a log that is in use.
    """
    has_log, has_index = (Path(f"{path}-{part}").exists() for part in ("wal", "shm"))
    options = f"mode=ro&readonly_shm={has_index:d}" if has_log else "immutable=1"
    connection = sqlite3.connect(f"{path.as_uri()}?{options}", uri=True)
    connection.row_factory = sqlite3.Row
    return connection


def _version(connection: sqlite3.Connection, path: Path, migrations: Sequence[str]) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > len(migrations):
        raise OperatorError(f"{path}: format {version} is from a later release; install that again")
    return version


class Database:
    """Reads on the event loop; writes in a thread, one fsync for all that wait.

    Changes are committed in the order given. One that raises fails its whole batch.
    """

    def __init__(self, path: Path, migrations: Sequence[str]) -> None:
        self._path = path
        self._migrations = migrations
        self.connect()
        self._loop = asyncio.get_running_loop()
        self._queue: Batch = []
        self._committing = False
        self._pausing = False
        self._log_has_old_pages = False
        self._batches: SimpleQueue[Batch | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._commit_batches, name="commit", daemon=True)
        self._thread.start()

    def connect(self) -> None:
        self._writer = open_durable(self._path, self._migrations)
        self.reader = sqlite3.connect(self._path, isolation_level=None)
        self.reader.row_factory = sqlite3.Row

    def disconnect(self) -> None:
        self.reader.close()
        self._writer.close()

    async def idle(self) -> None:
        """Returns between two commits. None starts until the caller awaits again."""
        self._pausing = True
        try:
            while self._committing:
                await asyncio.sleep(0.005)
        finally:
            self._pausing = False
            self._loop.call_soon(self._start)

    def write(self, change: Callable[[sqlite3.Connection], T]) -> "asyncio.Future[T]":
        """Done once the change is on disk. Raises sqlite3.Error if it is not."""
        if not (self._queue or self._committing):
            self._loop.call_soon(self._start)  # others may join in this round of the loop
        future = self._loop.create_future()
        self._queue.append((change, future))
        return future

    async def empty_log(self) -> bool:
        """The write-ahead log keeps what was deleted. False if a reader is in the way."""
        self._log_has_old_pages = True
        await self.write(lambda _: None)
        return not self._log_has_old_pages

    async def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            await self.write(lambda _: None)
        self._batches.put(None)
        self._thread.join()
        self.disconnect()

    def _start(self) -> None:
        if self._queue and not (self._committing or self._pausing):
            self._batches.put(self._queue)
            self._queue, self._committing = [], True

    def _commit_batches(self) -> None:
        while (batch := self._batches.get()) is not None:
            outcome: list[Any] | Exception
            try:
                self._writer.execute("BEGIN IMMEDIATE")
                with self._writer:
                    outcome = [change(self._writer) for change, _ in batch]
                if self._log_has_old_pages:
                    self._checkpoint()
            except Exception as error:
                outcome = error
            self._loop.call_soon_threadsafe(self._finish, batch, outcome)
            del batch, outcome  # or they would live until the next commit

    def _checkpoint(self) -> None:
        """It waits for no reader, since mail waits for this thread."""
        with (
            contextlib.suppress(sqlite3.Error),
            contextlib.closing(
                sqlite3.connect(f"{self._path.as_uri()}?mode=rw", uri=True, timeout=0)
            ) as impatient,
        ):
            busy, _, _ = impatient.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            self._log_has_old_pages = bool(busy)

    def _finish(self, batch: Batch, outcome: list[Any] | Exception) -> None:
        self._committing = False
        self._start()
        for index, (_, future) in enumerate(batch):
            if future.done():
                continue
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome[index])

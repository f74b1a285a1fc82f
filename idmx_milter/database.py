"""Durable SQLite storage: versioned schemas and group commit."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from idmx_milter.errors import OperatorError

log = logging.getLogger(__name__)

T = TypeVar("T")
Change = Callable[[sqlite3.Connection], Any]

_LAZY_DELAY = 0.25


def open_durable(path: Path, migrations: Sequence[str]) -> sqlite3.Connection:
    """Opens or creates the database. `migrations[n]` leads from version n to n + 1."""
    try:
        connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("PRAGMA synchronous=FULL")
        connection.execute("PRAGMA journal_size_limit=16777216")
        connection.execute("PRAGMA secure_delete=FAST")
        version = _version(connection, path, migrations)
        for number, script in enumerate(migrations[version:], version + 1):
            connection.executescript(
                f"BEGIN IMMEDIATE;{script};PRAGMA user_version={number};COMMIT"
            )
    except sqlite3.Error as error:
        raise OperatorError(f"{path}: {error}") from None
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
        self._writer = open_durable(path, migrations)
        self.reader = sqlite3.connect(path, isolation_level=None)
        self.reader.row_factory = sqlite3.Row
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="commit")
        self._queue: list[tuple[Change, asyncio.Future[Any]]] = []
        self._committing: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def write(self, change: Callable[[sqlite3.Connection], T]) -> "asyncio.Future[T]":
        """Done once the change is on disk. Raises sqlite3.Error if it is not."""
        future = self._enqueue(change)
        self._start()
        return future

    def write_later(self, change: Change) -> "asyncio.Future[Any]":
        """For changes that a crash may lose: they ride with the next commit."""
        future = self._enqueue(change)
        future.add_done_callback(self._log_failure)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LAZY_DELAY, self._start_lazy)
        return future

    async def close(self) -> None:
        self._start()
        if self._committing:
            await self._committing
        self._thread.shutdown()
        self.reader.close()
        self._writer.close()

    def _enqueue(self, change: Change) -> "asyncio.Future[Any]":
        future = asyncio.get_running_loop().create_future()
        self._queue.append((change, future))
        return future

    def _log_failure(self, future: "asyncio.Future[Any]") -> None:
        if not future.cancelled() and (error := future.exception()):
            log.warning("%s: %s", self._path, error)

    def _start_lazy(self) -> None:
        self._timer = None
        self._start()

    def _start(self) -> None:
        if self._queue and self._committing is None:
            self._committing = asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while batch := self._queue:
            self._queue = []
            try:
                results = await loop.run_in_executor(self._thread, self._commit, batch)
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)
        self._committing = None

    def _commit(self, batch: list[tuple[Change, "asyncio.Future[Any]"]]) -> list[Any]:
        self._writer.execute("BEGIN IMMEDIATE")
        with self._writer:
            return [change(self._writer) for change, _ in batch]

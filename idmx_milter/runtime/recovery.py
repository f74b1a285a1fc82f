"""Keeps a daemon working when its database is damaged or deleted."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path

from prometheus_client import Counter

from idmx_milter.runtime.database import DamagedDatabase, Database, is_damage
from idmx_milter.runtime.errors import Fatal, OperatorError
from idmx_milter.runtime.stamps import inode_of
from idmx_milter.runtime.state_directory import own_directory

log = logging.getLogger(__name__)

_REPLACED = Counter("idmx_state_files_replaced", "State files found damaged or missing", ["file"])
_SUFFIXES = ("", "-wal", "-shm")
_CHECKING_SHARE = 0.005  # of the time


def note_path(path: Path) -> Path:
    """It tells `doctor` what happened, until the operator deletes it."""
    return path.with_name(f"{path.name}.replaced")


def damage_in(path: Path) -> str | None:
    """Reads the whole file, past any cache. Blocks."""
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as fresh:
            if fresh.execute("PRAGMA user_version").fetchone()[0] == 0:
                return "it is empty"
            verdict = fresh.execute("PRAGMA quick_check(1)").fetchone()[0]
    except sqlite3.Error as error:
        if is_damage(error):
            return str(error)
        raise
    return None if verdict == "ok" else " ".join(verdict.split())


def _written_at(path: Path) -> list[int]:
    """Not the time of the last change, which SQLite sets when root only reads."""
    times = []
    for suffix in ("", "-wal"):
        with contextlib.suppress(FileNotFoundError):
            times.append(Path(f"{path}{suffix}").stat().st_mtime_ns)
    return times


class RecoveringDatabase(Database):
    """Starts anew when its file is damaged or deleted. For state without which mail can flow."""

    def __init__(self, path: Path, migrations: Sequence[str]) -> None:
        self.generation = 0  # grows whenever the content was lost
        self._path = path
        self._suspected = False
        self._replaced = _REPLACED.labels(path.name)
        own_directory(path.parent)
        try:
            if path.exists() and (found := damage_in(path)):
                raise DamagedDatabase(found)
            super().__init__(path, migrations)
        except DamagedDatabase as damage:
            self._set_aside(str(damage).removeprefix(f"{path}: "))
            super().__init__(path, migrations)

    def connect(self) -> None:
        super().connect()
        self._inode, self._check_at = inode_of(self._path), 0.0
        self._checked: list[int] = []

    async def watch(self) -> None:
        """One round of a chore. Raises Fatal if no new file can be made."""
        if inode_of(self._path) != self._inode:
            await self._start_anew(None)
        elif self._suspected or (self._check_at <= time.monotonic() and self._has_changed()):
            started, written, self._suspected = time.monotonic(), _written_at(self._path), False
            damage = await asyncio.to_thread(damage_in, self._path)
            self._checked = written
            self._check_at = started + max(time.monotonic() - started, 0.01) / _CHECKING_SHARE
            if damage and inode_of(self._path) == self._inode:
                await self._start_anew(damage)

    def _has_changed(self) -> bool:
        return self._checked != _written_at(self._path)

    def suspect(self, error: Exception) -> None:
        """The next check of a large file can be minutes away."""
        self._suspected |= is_damage(error)

    async def _start_anew(self, damage: str | None) -> None:
        own_directory(self._path.parent)
        await self.idle()
        self.disconnect()
        try:
            if damage:
                self._set_aside(damage)
            else:
                for suffix in _SUFFIXES[1:]:
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
                self._report("was deleted or replaced while in use, and its content is lost")
            self.connect()
        except (OperatorError, OSError) as error:
            raise Fatal(str(error)) from None
        self.generation += 1

    def _set_aside(self, damage: str) -> None:
        aside = f"{self._path}.damaged"
        for suffix in _SUFFIXES:
            Path(aside + suffix).unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                Path(f"{self._path}{suffix}").rename(aside + suffix)
        self._report(f"was damaged ({damage}); it is kept as {aside}, and a new one was started")

    def _report(self, event: str) -> None:
        """To the log, the metrics and `doctor`."""
        log.error("%s %s", self._path, event)
        self._replaced.inc()
        with contextlib.suppress(OSError):  # a full disk must not stop the recovery
            note_path(self._path).write_text(f"On {time.strftime('%F %T')}, {self._path} {event}\n")

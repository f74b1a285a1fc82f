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


class Replacements:
    """Tells the log, the metrics and `doctor` whenever one file was replaced."""

    def __init__(self, path: Path, note_directory: Path) -> None:
        self._path = path
        self._note = note_path(note_directory / path.name)
        self._count = _REPLACED.labels(path.name)

    def report(self, event: str) -> None:
        log.error("%s %s", self._path, event)
        self._count.inc()
        with contextlib.suppress(OSError):  # a full disk must not stop the recovery
            self._note.write_text(f"On {time.strftime('%F %T')}, {self._path} {event}\n")


class RestoringDatabase(Database):
    """Outlives the deletion of its file, and of its directory."""

    def __init__(self, path: Path, migrations: Sequence[str]) -> None:
        own_directory(path.parent)
        self.generation = 0  # grows whenever the content may have been lost
        self._replacements = Replacements(path, path.parent)
        super().__init__(path, migrations)
        self._inode = self._current_inode()

    async def watch(self) -> None:
        """One round of a chore."""
        if self._current_inode() != self._inode:
            await self._restore()

    async def _restore(self) -> None:
        """A file that is deleted can still be read by those who have it open."""
        own_directory(self._path.parent)
        await self.idle()
        copy = self._path.with_name(f"{self._path.name}.new")
        copy.unlink(missing_ok=True)
        try:
            with contextlib.closing(sqlite3.connect(copy)) as target:
                self.reader.backup(target)
        except sqlite3.Error:
            copy.unlink(missing_ok=True)
        self.disconnect()
        for suffix in _SUFFIXES:
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        if restored := copy.exists():
            copy.rename(self._path)
        self._start_anew()
        outcome = "it was restored whole" if restored else "a new one was started"
        self._replacements.report(f"was deleted or replaced while in use; {outcome}")

    def _start_anew(self) -> None:
        self.connect()
        self._inode = self._current_inode()
        self.generation += 1

    def _current_inode(self) -> int | None:
        try:
            return self._path.stat().st_ino
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None


class RecoveringDatabase(RestoringDatabase):
    """Also starts anew when it is damaged. For state without which mail can still flow."""

    def __init__(self, path: Path, migrations: Sequence[str]) -> None:
        self._path = path
        self._check_at = 0.0
        self._suspected = False
        self._replacements = Replacements(path, path.parent)
        try:
            if path.exists() and (found := damage_in(path)):
                raise DamagedDatabase(found)
            super().__init__(path, migrations)
        except DamagedDatabase as damage:
            self._set_aside(str(damage).removeprefix(f"{path}: "))
            super().__init__(path, migrations)

    async def watch(self) -> None:
        if self._current_inode() != self._inode:
            await self._restore()
        elif (started := time.monotonic()) >= self._check_at or self._suspected:
            self._suspected = False
            damage = await asyncio.to_thread(damage_in, self._path)
            self._check_at = started + (time.monotonic() - started) / _CHECKING_SHARE
            if damage and self._current_inode() == self._inode:
                await self.idle()
                self.disconnect()
                self._set_aside(damage)
                self._start_anew()

    def suspect(self, error: Exception) -> None:
        """The next check of a large file can be minutes away."""
        self._suspected |= is_damage(error)

    def _start_anew(self) -> None:
        super()._start_anew()
        self._check_at = 0

    def _set_aside(self, damage: str) -> None:
        aside = f"{self._path}.damaged"
        for suffix in _SUFFIXES:
            Path(aside + suffix).unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                Path(f"{self._path}{suffix}").rename(aside + suffix)
        self._replacements.report(
            f"was damaged ({damage}); it is kept as {aside}, and a new one was started"
        )

"""Mends the routes table. Postfix asks it about every address, so it can stop all mail."""

import asyncio
import contextlib
import math
import os
import sqlite3
import time
from typing import NamedTuple

from idmx_milter.config.model import Config
from idmx_milter.discovery import table_file
from idmx_milter.discovery.table import RoutesTable
from idmx_milter.discovery.table_file import DamagedTable
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime import state_directory
from idmx_milter.runtime.database import Database
from idmx_milter.runtime.recovery import Replacements

_TRUSTED_FOR = 60  # a failing disk changes a file without a trace in its inode
_READING_SHARE = 0.05  # of the time, while routes are added one after another
_LONGEST_PAUSE = 0.75


class _Stamp(NamedTuple):
    inode: int
    size: int
    changed_at: int


class TableKeeper:
    def __init__(
        self, config: Config, watcher: SnapshotWatcher, database: Database, table: RoutesTable
    ) -> None:
        self._directory = config.outbound_dir
        self._watcher = watcher
        self._database = database
        self._table = table
        self._path = table.path
        self._replacements = Replacements(table.path, config.outbound_dir)
        self._sound = _Stamp(0, 0, 0)  # when the file was last read
        self._read_from = self._read_by = 0.0
        self._restart_again_at = math.inf
        self.mended_at = 0.0

    async def watch(self) -> None:
        """One round of a chore. While nothing touches the file, it costs one stat."""
        now, stamp = time.monotonic(), self._stamp()
        if now >= self._restart_again_at:
            self._restart_again_at = math.inf
            await asyncio.to_thread(self._restart_readers)
        if stamp == self._sound and now < self._read_by:
            return
        like_our_write = stamp.inode == self._sound.inode and stamp.size >= self._sound.size
        if like_our_write and now < self._read_from:
            return
        async with self._table.lock:
            await self._check()

    async def _check(self) -> None:
        started, stamp = time.monotonic(), self._stamp()
        wanted: set[Domain] = set()
        with contextlib.suppress(sqlite3.Error):  # other mail cannot wait for that file too
            wanted = table_file.stored_domains(self._database.reader)
        try:
            listed = await self._table.domains()
            if lost := wanted - listed:
                wanted |= listed
                raise DamagedTable(f"it has lost {len(lost)} of its domains")
        except DamagedTable as damage:
            await self._rebuild(wanted, damage)
        else:
            now = time.monotonic()
            self._sound, self._read_by = stamp, now + _TRUSTED_FOR
            self._read_from = now + min((now - started) / _READING_SHARE, _LONGEST_PAUSE)

    async def _rebuild(self, domains: set[Domain], damage: DamagedTable) -> None:
        state_directory.own_directory(self._directory)
        postfix = self._watcher.postfix
        try:
            await asyncio.to_thread(table_file.replace, postfix, self._path, domains)
        except OSError as error:
            raise state_directory.beyond_our_rights(self._path, error) from None
        state_directory.settled(self._path)
        self.mended_at = time.time()
        self._replacements.report(f"was damaged ({damage}); it was rebuilt from the stored routes")
        await asyncio.to_thread(self._have_postfix_reopen)
        # Postfix may have cached "no route", which direct delivery must outwait.
        await self._database.write(
            lambda connection: (
                connection.execute("UPDATE routes SET since = ?", [time.time()]).rowcount
            )
        )

    def _have_postfix_reopen(self) -> None:
        """A reload also ends the cached failures, but it takes root."""
        if os.geteuid() == 0:
            self._watcher.postfix.reload()
        else:
            state_directory.ask_root("reload")
            # Until trivial-rewrite has restarted, a new smtpd learns the failure again.
            self._restart_again_at = time.monotonic() + table_file.RESTART_TAKES
            self._restart_readers()

    def _restart_readers(self) -> None:
        table_file.restart_readers(self._watcher.postfix, self._watcher.snapshot.settings)

    def _stamp(self) -> _Stamp:
        try:
            found = self._path.lstat()
        except OSError:
            return _Stamp(0, 0, 0)
        return _Stamp(found.st_ino, found.st_size, found.st_ctime_ns)

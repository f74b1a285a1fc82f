"""Answers from DNS and receivers. It may be deleted at any time: every failure is a miss."""

import contextlib
import json
import logging
import shutil
import sqlite3
from pathlib import Path
from typing import Any

import diskcache

from idmx_milter.runtime.stamps import inode_of

log = logging.getLogger(__name__)

_SIZE_LIMIT = 64 * 1024 * 1024
_FAILURES = (sqlite3.Error, OSError, ValueError, diskcache.Timeout)


class _TextOnly(diskcache.Disk):  # type: ignore[misc]
    """Never unpickles, whatever the file holds."""

    def get(self, key: object, raw: bool) -> object:
        return key

    def fetch(self, mode: int, filename: object, value: object, read: bool) -> object:
        if mode != diskcache.core.MODE_RAW or not isinstance(value, str):
            raise ValueError("the cache holds something other than text")
        return value


class Cache:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._store: Any = None
        self._inode: int | None = None
        self.repair()

    def get(self, key: str) -> Any:
        if self._store is not None:
            try:
                return json.loads(self._store.get(key, "null"))
            except _FAILURES as error:
                self._give_up(error)
        return None

    def set(self, key: str, value: object, lifetime: float) -> None:
        if self._store is not None:
            try:
                self._store.set(key, json.dumps(value), expire=lifetime)
            except _FAILURES as error:
                self._give_up(error)

    def forget(self, key: str) -> None:
        self.set(key, None, 0)

    def clear(self) -> None:
        self.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def repair(self) -> None:
        """Opens the cache if it is closed or was deleted; starts afresh if it is damaged."""
        if self._store is not None and self._inode == self._current_inode():
            return
        self.close()
        for _ in range(2):
            try:
                self._store = diskcache.Cache(
                    str(self._directory),
                    timeout=0.05,
                    disk=_TextOnly,
                    size_limit=_SIZE_LIMIT,
                    disk_min_file_size=_SIZE_LIMIT,
                    sqlite_synchronous=0,
                    sqlite_mmap_size=0,
                    sqlite_cache_size=256,
                )
            except _FAILURES:
                shutil.rmtree(self._directory, ignore_errors=True)
            else:
                self._inode = self._current_inode()
                return

    def close(self) -> None:
        if self._store is not None:
            with contextlib.suppress(*_FAILURES):
                self._store.close()
        self._store = None

    def _give_up(self, error: Exception) -> None:
        log.warning("discarding the discovery cache: %s", error)
        self.clear()

    def _current_inode(self) -> int | None:
        return inode_of(self._directory / "cache.db")

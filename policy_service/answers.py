"""The answer to one transport lookup. It never waits on the network or a lock."""

import contextlib
import logging
import sqlite3
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from idmx_milter.config.model import Config
from idmx_milter.discovery import store
from idmx_milter.outbound.delivery import schema
from idmx_milter.postfix.settings import names
from idmx_milter.protocol.domain import Domain, typed_domain
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.database import open_read_only
from idmx_milter.runtime.errors import OperatorError

log = logging.getLogger(__name__)

NOT_FOUND = "NOTFOUND "
_FAILURES = (sqlite3.Error, OSError, OperatorError)


class _Reader:
    """A database of the milter process, which may not exist yet, or may be replaced."""

    def __init__(self, path: Path, migrations: Sequence[str]) -> None:
        self._path = path
        self._migrations = migrations
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None

    def connection(self) -> sqlite3.Connection | None:
        try:
            inode = self._path.stat().st_ino
        except FileNotFoundError:
            return self._connection  # the milter too goes on with a deleted file, and restores it
        if inode != self._inode or self._connection is None:
            self.close()
            self._connection, self._inode = open_read_only(self._path, self._migrations), inode
        return self._connection

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


class Answers:
    def __init__(self, config: Config) -> None:
        self.rollout = config.outbound.rollout
        self._routes = _Reader(store.store_path(config), store.MIGRATIONS)
        self._ledger = _Reader(schema.ledger_path(config), schema.MIGRATIONS)
        for reader in (self._routes, self._ledger):  # now, so that they outlast a deletion
            with contextlib.suppress(*_FAILURES):
                reader.connection()

    def answer(self, request: bytes) -> str:
        table, _, key = request.partition(b" ")
        if table != names.POLICY_MAP.encode():
            return f"PERM this daemon has only the table '{names.POLICY_MAP}'"
        try:
            domain = typed_domain(key.decode())
        except ValueError:
            return NOT_FOUND
        try:
            return f"OK {names.route_for(domain)}" if self._is_routed(domain) else NOT_FOUND
        except _FAILURES as error:
            log.warning("%s: cannot read the routes or the ledger: %s", domain, error)
            self._routes.close()
            self._ledger.close()
            return f"TEMP {sanitize(str(error))}"

    def _is_routed(self, domain: Domain) -> bool:
        now, routes = time.time(), self._routes.connection()
        route = store.read_route(routes, domain) if routes else None
        if route and route.valid_until > now and self.rollout.sends(domain):
            return True
        if (ledger := self._ledger.connection()) is None:
            return False
        holds = partial(schema.holds_route, ledger)
        if route is None:
            return holds(domain)
        return route.lingers(now, holds, partial(schema.has_committed, ledger))

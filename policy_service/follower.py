"""Keeps the table in step with the milter's feed and, while the milter is gone, with its ledger."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from pathlib import Path

from idmx_milter.config.live import LiveConfig
from idmx_milter.config.model import Config
from idmx_milter.outbound.delivery import schema
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.caches import TtlCache
from idmx_milter.runtime.database import open_unattended
from idmx_milter.runtime.errors import OperatorError
from policy_service.table import Table

log = logging.getLogger(__name__)

_RECONNECT = 0.1
_FIRST_ANSWER = 3
_TELL_AGAIN = 60
_MOST_UNREAD = 64 * 1024


class Follower:
    def __init__(self, config: LiveConfig, feed: Path, table: Table) -> None:
        self.is_ready = asyncio.Event()
        self._config = config
        self._feed = feed
        self._table = table
        self._milter: asyncio.StreamWriter | None = None
        self._told: TtlCache[Domain, bool] = TtlCache()

    def tell_of(self, domain: Domain) -> None:
        """Has the milter look up a domain that has no route."""
        milter = self._milter
        if milter and not (self._told.get(domain) or milter.is_closing()):
            self._told.set(domain, True, _TELL_AGAIN)
            if milter.transport.get_write_buffer_size() < _MOST_UNREAD:
                milter.write(f"{domain}\n".encode())

    async def run(self) -> None:
        gone_since, is_holding = time.monotonic(), False
        while True:
            if await self._follow():
                gone_since, is_holding = time.monotonic(), False
            outbound, gone_for = self._config.current.outbound, time.monotonic() - gone_since
            if is_holding:
                if gone_for >= outbound.schedule.fallback_window:
                    self._table.hold_only([])
            elif gone_for >= outbound.milter_grace or not self.is_ready.is_set():
                await self._hold_committed()
                if self.is_ready.is_set():
                    log.warning("the milter is not running, so new mail goes by SMTP")
                is_holding = True
                self.is_ready.set()
            await asyncio.sleep(_RECONNECT)

    async def _hold_committed(self) -> None:
        committed = await asyncio.to_thread(_committed, self._config.current)
        rewritten = bool(committed) and await asyncio.to_thread(_rewrites, self._config.current)
        self._table.hold_only(committed, whole_domains=rewritten)

    async def _follow(self) -> bool:
        """Returns when the milter has gone, and says whether it was there."""
        try:
            reader, writer = await asyncio.open_unix_connection(str(self._feed))
        except OSError:
            return False
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            domains = set()
            async with asyncio.timeout(_FIRST_ANSWER):
                while line := await _read_line(reader):
                    domains.add(Domain(line[1:]))
            self._table.follow_milter(domains)
            self._milter = writer
            self._told.clear()
            self.is_ready.set()
            while line := await _read_line(reader):
                (domains.add if line[0] == "+" else domains.discard)(Domain(line[1:]))
        was_there, self._milter = self._milter is not None, None
        return was_there


async def _read_line(reader: asyncio.StreamReader) -> str:
    return (await reader.readuntil())[:-1].decode()


def _committed(config: Config) -> list[tuple[Domain, str]]:
    path = schema.ledger_path(config)
    try:
        if not path.exists():
            return []
        with contextlib.closing(open_unattended(path)) as ledger:
            return list(schema.committed(ledger))
    except (sqlite3.Error, OSError, ValueError) as error:
        log.warning("the ledger cannot be read: %s", error)
        return []


def _rewrites(config: Config) -> bool:
    """Whether the ledger may name a recipient otherwise than the queue manager does."""
    try:
        settings = Postfix(config.postfix_dir).settings()
    except OperatorError:
        return True
    return bool(settings.seen_by(settings.service(names.TRANSPORT))["lmtp_generic_maps"])

"""Looks up the domains that aliases lead to, which no milter is shown."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Iterable

from idmx_milter.outbound.message.mail import domain_of
from idmx_milter.postfix.routing.address_tables import forwards_of
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.threads import ask_tables
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.caches import TtlCache

log = logging.getLogger(__name__)

_ASK_AGAIN = 60
_MOST_AT_ONCE = 1000
_SHARE = 0.02  # of the time, so that a flood of addresses costs little
_CREDIT = 0.5 / _SHARE  # half a second of lookups may go ahead without a rest


class AliasPrefetch:
    """The operator's tables name the domains, so a stranger cannot choose them."""

    def __init__(self, look_up: Callable[[Domain], object]) -> None:
        self._look_up = look_up
        self._loop = asyncio.get_running_loop()
        self._seen: TtlCache[str, PostfixSnapshot] = TtlCache()
        self._waiting: set[str] = set()
        self._busy_until = 0.0
        self._worker: asyncio.Task[None] | None = None

    def offer(self, addresses: Iterable[str], postfix: PostfixSnapshot) -> None:
        """For any thread. It never waits."""
        if new := [address for address in addresses if self._seen.get(address) is not postfix]:
            self._loop.call_soon_threadsafe(self._take, new, postfix)

    def _take(self, addresses: list[str], postfix: PostfixSnapshot) -> None:
        self._postfix = postfix
        for address in addresses[: _MOST_AT_ONCE - len(self._waiting)]:
            self._seen.set(address, postfix, _ASK_AGAIN)
            self._waiting.add(address)
        self._worker = self._worker or asyncio.create_task(self._work())

    async def _work(self) -> None:
        try:
            while self._waiting:
                # Time spent beyond a small credit is made up for by resting.
                now = self._loop.time()
                await asyncio.sleep(max(0, self._busy_until - _CREDIT - now))
                started = self._loop.time()
                await self._expand()
                took = self._loop.time() - started
                self._busy_until = max(self._busy_until, started) + took / _SHARE
        finally:
            self._worker = None

    async def _expand(self) -> None:
        addresses, self._waiting, postfix = self._waiting, set(), self._postfix
        try:
            forwards = await ask_tables(lambda: forwards_of(addresses, postfix))
            for domain in set(filter(None, map(domain_of, forwards))) - postfix.local_domains:
                self._look_up(domain)
        except (PostfixError, OSError, sqlite3.Error) as error:
            log.warning("aliases cannot be followed: %s", error)

"""Delivers once for each idempotency key (delivery §4)."""

import contextlib
import logging
from collections.abc import AsyncIterator

from idmx_milter.inbound.store.base import Record, Store, StoreError, Taken

log = logging.getLogger(__name__)


class Idempotency:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._running: set[str] = set()
        self._answered: set[str] = set()  # of those running, the ones that have a record
        self._unsaved: dict[str, Record] = {}

    @contextlib.asynccontextmanager
    async def claim(self, name: str) -> AsyncIterator[Record | None]:
        """Gives the earlier answer, or None and the sole right to deliver. Raises Taken."""
        if name in self._running:
            raise Taken
        self._running.add(name)
        try:
            record = self._unsaved.get(name) or await self._store.claim(name)
            if record is None:
                try:
                    # While records cannot be written, nothing new is delivered.
                    await self.catch_up()
                    yield None
                finally:
                    if name not in self._answered:
                        await self._store.release(name)
                return
        finally:
            self._running.discard(name)
            self._answered.discard(name)
        yield record

    async def confirm(self, name: str) -> None:
        """Call this last before delivering. Raises Taken if the claim was lost meanwhile."""
        await self._store.confirm(name)

    async def remember(self, name: str, record: Record) -> None:
        """Never fails: Postfix has the message, so any answer but this one would double it."""
        self._answered.add(name)
        try:
            await self._store.save(name, record)
        except StoreError as error:
            self._unsaved[name] = record
            log.error("keeping the record of %s in memory until it can be saved: %s", name, error)

    async def catch_up(self) -> None:
        for name, record in list(self._unsaved.items()):
            await self._store.save(name, record)
            self._unsaved.pop(name, None)

"""The ledger: what Postfix's queue cannot hold about a delivery. It holds no bodies."""

import asyncio
import itertools
import sqlite3
import time
from collections.abc import Container, Iterator, Sequence
from weakref import WeakValueDictionary

from idmx_milter.outbound import tallies
from idmx_milter.outbound.delivery import machine, schema
from idmx_milter.outbound.delivery.events import Event
from idmx_milter.outbound.delivery.recognition import is_same_message, new_delivery
from idmx_milter.outbound.delivery.state import Delivery
from idmx_milter.outbound.message.mail import Mail
from idmx_milter.outbound.message.tag import tag_in
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.database import Database

_BATCH = 500
_SAVE = "REPLACE INTO deliveries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"


class Entry:
    """One delivery's place in the ledger. All who work on it share this object."""

    __slots__ = ("__weakref__", "_delivery", "_run_ended", "row", "running", "tag")

    def __init__(self, row: int, delivery: Delivery, tag: str | None = None) -> None:
        self.row = row
        self.tag = tag  # by which `send` finds it
        self.running = False
        self._run_ended: asyncio.Event | None = None
        self._delivery = delivery

    @property
    def delivery(self) -> Delivery:
        return self._delivery

    def apply(self, event: Event) -> None:
        self._delivery = machine.apply(self._delivery, event)

    async def wait_for_run(self) -> None:
        self._run_ended = self._run_ended or asyncio.Event()
        await self._run_ended.wait()

    def end_run(self) -> None:
        if self._run_ended:
            self._run_ended.set()
        self.running, self._run_ended = False, None


class Ledger:
    def __init__(self, database: Database) -> None:
        self._database = database
        last_row = database.reader.execute("SELECT max(id) FROM deliveries").fetchone()[0]
        self._rows = itertools.count((last_row or 0) + 1)
        # An entry lives until its last write has landed, so a row that is read is never stale.
        self._live: WeakValueDictionary[int, Entry] = WeakValueDictionary()
        self._newest: WeakValueDictionary[tuple[bytes, Domain], Entry] = WeakValueDictionary()
        self._unsaved: dict[int, Entry] = {}
        self._has_unsaved = asyncio.Event()
        self._may_hold_old_headers = True

    def entry_for(self, mail: Mail, domain: Domain, names: Sequence[str]) -> Entry:
        """The stored delivery of this message, or a new one."""
        # The milter sees each message once, so there it is always new.
        for handle in mail.identity.handles if mail.queued else ():
            for entry in self._stored_under(handle.fingerprint, domain):
                if is_same_message(entry.delivery, mail.identity, handle, names):
                    return entry
        sender = mail.sender.name if mail.sender else ""
        delivery = new_delivery(mail.identity, sender, domain, mail.queued)
        entry = Entry(next(self._rows), delivery, tag_in(mail.content.head))
        self._live[entry.row] = self._newest[entry.delivery.fingerprint, domain] = entry
        return entry

    def entry_at(self, row: int) -> Entry | None:
        return next(self._entries("id = ?", row), None)

    def _stored_under(self, fingerprint: bytes, domain: Domain) -> Iterator[Entry]:
        if newest := self._newest.get((fingerprint, domain)):
            yield newest
        yield from self._entries(
            "fingerprint = ? AND domain = ? ORDER BY id DESC", fingerprint, domain
        )

    def _entries(self, where: str, *values: object) -> Iterator[Entry]:
        query = f"SELECT * FROM deliveries WHERE {where}"
        for row in self._database.reader.execute(query, values).fetchall():
            if (entry := self._live.get(row["id"])) is None:
                entry = self._live[row["id"]] = Entry(row["id"], schema.decode(row), row["tag"])
            yield entry

    async def save(self, entry: Entry) -> None:
        """Returns once it is on disk. Raises sqlite3.Error if it is not."""
        self._unsaved.pop(entry.row, None)
        try:
            await self._write(_SAVE, [_row_of(entry, time.time())])
        except sqlite3.Error:
            self.save_soon(entry)  # with the disk full, memory must know what has happened
            raise

    def save_soon(self, entry: Entry) -> None:
        """For a change that a crash may lose. Several in a row are written once."""
        self._unsaved[entry.row] = entry
        self._has_unsaved.set()

    async def flush_when_needed(self) -> None:
        """One round of a chore."""
        await self._has_unsaved.wait()
        await self.flush()

    async def flush(self) -> None:
        for _ in range(0, len(self._unsaved), _BATCH):
            rows = list(itertools.islice(self._unsaved, _BATCH))
            entries, now = {row: self._unsaved.pop(row) for row in rows}, time.time()
            try:
                await self._write(_SAVE, [_row_of(entry, now) for entry in entries.values()])
            except BaseException:
                self._unsaved |= entries
                raise
        if not self._unsaved:
            self._has_unsaved.clear()

    async def erase_old_headers(self) -> None:
        """One round of a chore."""
        if self._may_hold_old_headers:
            self._may_hold_old_headers = False
            if not await self._database.empty_log():
                self._may_hold_old_headers = True

    def holds_route(self, domain: Domain) -> bool:
        return schema.holds_route(self._database.reader, domain)

    def held_domains(self) -> set[Domain]:
        return schema.held_domains(self._database.reader)

    def has_committed(self, domain: Domain) -> bool:
        return schema.has_committed(self._database.reader, domain)

    def unfinished(self) -> list[tuple[int, float]]:
        """Each one's row, and when it was saved. The one that is due next comes first."""
        query = "SELECT id, saved_at FROM deliveries WHERE wake_at IS NOT NULL ORDER BY wake_at"
        return self._database.reader.execute(query).fetchall()

    async def purge(self, saved_before: float, still_queued: Container[str]) -> None:
        """Deletes finished entries."""
        after, query = 0, "SELECT id, queue_id FROM deliveries WHERE id > ? ORDER BY id LIMIT ?"
        delete = "DELETE FROM deliveries WHERE id = ? AND wake_at IS NULL AND saved_at < ?"
        while rows := self._database.reader.execute(query, [after, _BATCH]).fetchall():
            gone = [(row, saved_before) for row, queue_id in rows if queue_id not in still_queued]
            await self._write(delete, gone)
            await asyncio.sleep(0)
            after = rows[-1]["id"]

    async def add_counts(self, tally: tallies.Tally) -> None:
        day = int(time.time() // 86_400)
        await self._database.write(lambda connection: tallies.add(connection, day, tally))

    async def forget_counts(self, before_day: int) -> None:
        await self._database.write(lambda connection: tallies.forget(connection, before_day))

    async def _write(self, statement: str, rows: Sequence[tuple[object, ...]]) -> None:
        if rows:
            await self._database.write(lambda db: db.executemany(statement, rows).rowcount)
            self._may_hold_old_headers = True


def _row_of(entry: Entry, now: float) -> tuple[object, ...]:
    delivery = entry.delivery
    return (
        *(entry.row, delivery.fingerprint, delivery.domain, delivery.token),
        *(delivery.queue_id, delivery.holds_route, delivery.due, now),
        *(schema.encode_state(delivery), delivery.head, entry.tag),
    )

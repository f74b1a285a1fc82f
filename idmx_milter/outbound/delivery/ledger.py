"""The ledger: what Postfix's queue cannot hold about a delivery. It holds no bodies."""

import asyncio
import itertools
import sqlite3
import time
from weakref import WeakValueDictionary

from idmx_milter.config.model import Config
from idmx_milter.outbound.delivery import schema
from idmx_milter.outbound.delivery.state import Delivery
from idmx_milter.outbound.message.mail import Mail
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.database import Database

# The milter cannot see the date in Postfix's Received field, only guess it.
_ARRIVAL_SLACK = 60
_RETURN_SOON = 2  # for an answer that Postfix has yet to hear


class Ledger:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.database = Database(schema.ledger_path(config), schema.MIGRATIONS)
        last_row = self.database.reader.execute("SELECT max(id) FROM deliveries").fetchone()[0]
        self._rows = itertools.count((last_row or 0) + 1)
        # All who work on a delivery share one object. It lives until its last write has landed.
        self._live: WeakValueDictionary[tuple[bytes, Domain], Delivery] = WeakValueDictionary()
        self._unsaved: dict[str, Delivery] = {}

    def delivery_of(self, mail: Mail, domain: Domain) -> Delivery:
        """The stored delivery, or a new one."""
        arrived = mail.trace.origin.arrived if mail.trace.origin else 0
        # The milter sees each message once, so there it is always new.
        delivery = self._find(mail.fingerprint, domain, arrived) if mail.queued else None
        if delivery is None:
            slack = 0 if mail.queued else _ARRIVAL_SLACK
            sender = mail.sender.name if mail.sender else ""
            delivery = Delivery(
                mail.fingerprint, domain, sender, (arrived - slack, arrived + slack)
            )
        self._live[mail.fingerprint, domain] = delivery
        return delivery

    def _find(self, fingerprint: bytes, domain: Domain, arrived: float) -> Delivery | None:
        """Short queue IDs are reused, but never within one second."""
        live = self._live.get((fingerprint, domain))
        if live and live.arrived[0] <= arrived <= live.arrived[1]:
            return live
        query = "SELECT * FROM deliveries WHERE fingerprint = ? AND domain = ? ORDER BY id DESC"
        rows = self.database.reader.execute(query, [fingerprint, domain]).fetchall()
        stored = map(schema.decode, rows)
        return next((d for d in stored if d.arrived[0] <= arrived <= d.arrived[1]), None)

    def save(self, delivery: Delivery, lazily: bool = False) -> "asyncio.Future[None]":
        now, outbound = time.time(), self.config.outbound
        if delivery.row is None:
            delivery.row = next(self._rows)
        wake_at = delivery.wake_at(now, _RETURN_SOON, max(outbound.route_settle, _RETURN_SOON))
        row = (
            *(delivery.row, delivery.fingerprint, delivery.domain, delivery.token),
            *(delivery.queue_id, delivery.holds_route, wake_at, now),
            *(schema.encode_state(delivery), delivery.head),
        )

        def change(connection: sqlite3.Connection) -> None:
            connection.execute("REPLACE INTO deliveries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)

        written = (self.database.write_later if lazily else self.database.write)(change)
        written.add_done_callback(lambda _: self._landed(delivery, written))
        return written

    def _landed(self, delivery: Delivery, written: "asyncio.Future[None]") -> None:
        if not written.cancelled() and not written.exception():
            self._unsaved.pop(delivery.token, None)
        elif any(recipient.final for recipient in delivery.recipients.values()):
            # With the disk full, memory must still know what the receiver or SMTP has taken.
            self._unsaved[delivery.token] = delivery

    async def save_leftovers(self) -> None:
        """Writes what a full disk kept in memory."""
        for delivery in list(self._unsaved.values()):
            await self.save(delivery)

    def holds_route(self, domain: Domain) -> bool:
        return schema.holds_route(self.database.reader, domain)

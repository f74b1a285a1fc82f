"""Keeps Postfix's queue and the ledger in step: retries on IDMX's schedule, and tidying."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from idmx_milter.outbound import counts
from idmx_milter.outbound.delivery.engine import Engine
from idmx_milter.outbound.lmtp.session import TOKEN
from idmx_milter.outbound.message.mail import domain_of
from idmx_milter.postfix.instance import Postfix
from idmx_milter.postfix.queue import AT_OUR_TRANSPORT, LOOKUP_FAILED, list_queue, retry_now

log = logging.getLogger(__name__)

_WAKE_BATCH = 60
_AT_ONCE = 3  # runs of postqueue
_PURGE_BATCH = 2000
_KEPT_SHARE = 1 / 5  # of the give-up time, which makes a day
# The queue manager caches a failed transport lookup for 30 seconds, so one retry is not enough.
_TROUBLE_LASTS = 150


@dataclass
class _Listing:
    taken_at: float = field(default_factory=time.time)
    queue_ids: set[str] = field(default_factory=set)
    by_token: dict[str, str] = field(default_factory=dict)
    interrupted: set[str] = field(default_factory=set)
    unresolved: list[tuple[str, str]] = field(default_factory=list)  # queue ID and recipient


class Keeper:
    """Each public method is one round of one chore."""

    def __init__(self, engine: Engine, postfix: Postfix) -> None:
        self._engine = engine
        self._database = engine.ledger.database
        self._postfix = postfix
        self._missing: set[int] = set()
        self._surveyed_at = 0.0
        self._purged_at = 0.0
        self._found_stranded = False

    async def wake(self) -> None:
        """Postfix's backoff is global, so it is asked for each message that is due."""
        query = (
            "SELECT id, fingerprint, domain, queue_id, wake_at, saved_at FROM deliveries"
            " WHERE wake_at <= ? ORDER BY wake_at LIMIT ?"
        )
        longest = self._engine.config.outbound.schedule.longest_delay
        while rows := self._database.reader.execute(query, [time.time(), _WAKE_BATCH]).fetchall():
            now = time.time()
            # Should the message not come, because it is active or on hold, ask ever less often.
            again = [
                (
                    now + min(max(2, (now - row["saved_at"]) / 10), longest),
                    row["id"],
                    row["wake_at"],
                )
                for row in rows
            ]
            await self._write(
                "UPDATE deliveries SET wake_at = ? WHERE id = ? AND wake_at = ?", again
            )
            idle = [
                row
                for row in rows
                if not self._engine.is_running(row["fingerprint"], row["domain"])
            ]
            await self._retry({row["queue_id"] for row in idle if row["queue_id"]})

    async def survey(self) -> None:
        """Reads the queue: for queue IDs, for deleted mail, and for mail that a crash deferred."""
        engine, now = self._engine, time.time()
        schedule = engine.config.outbound.schedule
        troubled_at = max(engine.troubled_at, engine.discovery.watcher.snapshot.policy_changed_at())
        # Soon after trouble, and then ever less often.
        if now - self._surveyed_at < min(schedule.first_retry, self._surveyed_at - troubled_at):
            return
        self._surveyed_at = now
        held = self._count("deliveries WHERE wake_at IS NOT NULL")
        counts.HELD.set(held)
        purging = now - self._purged_at > schedule.give_up * _KEPT_SHARE / 24
        if not (held or purging or self._found_stranded or now - troubled_at < _TROUBLE_LASTS):
            return
        listing = await asyncio.to_thread(self._list)
        listing_took = time.time() - now
        await self._follow(listing)
        routed = {
            q for q, to in listing.unresolved if (d := domain_of(to)) and engine.discovery.route(d)
        }
        self._found_stranded = bool(listing.interrupted or routed)
        await self._retry(listing.interrupted | routed)
        if purging:
            await self._purge(listing)
        await asyncio.sleep(max(2, 10 * listing_took))  # a long queue is read rarely

    def _list(self) -> _Listing:
        listing = _Listing()
        for message in list_queue(self._postfix):
            listing.queue_ids.add(message.queue_id)
            for address, reason in message.recipients:
                if tokens := TOKEN.findall(reason):
                    listing.by_token[tokens[-1]] = message.queue_id  # a receiver's text comes first
                elif message.queue == "deferred" and AT_OUR_TRANSPORT in reason:
                    listing.interrupted.add(message.queue_id)
                elif message.queue == "deferred" and LOOKUP_FAILED in reason:
                    listing.unresolved.append((message.queue_id, address))
        return listing

    async def _follow(self, listing: _Listing) -> None:
        query = "SELECT id, token, queue_id, saved_at FROM deliveries WHERE wake_at IS NOT NULL"
        renamed, missing, gone = [], set(), []
        for row, token, queue_id, saved_at in self._database.reader.execute(query).fetchall():
            current = listing.by_token.get(token, queue_id)
            if saved_at >= listing.taken_at:
                continue
            if current != queue_id:
                renamed.append((current, row, saved_at))
            elif queue_id not in listing.queue_ids:
                missing.add(row)
                if row in self._missing:  # one listing can miss a message that is changing queues
                    gone.append((row, saved_at))
                    log.info(
                        "%s: no longer in the queue; its IDMX delivery ends", queue_id or token
                    )
        self._missing = missing
        unchanged = "WHERE id = ? AND saved_at = ?"
        await self._write(
            f"UPDATE deliveries SET queue_id = ?, wake_at = saved_at {unchanged}", renamed
        )
        await self._write(
            f"UPDATE deliveries SET wake_at = NULL, holds_route = 0 {unchanged}", gone
        )

    async def _purge(self, listing: _Listing) -> None:
        """A finished entry stays for a day, and for as long as its message is queued."""
        now, give_up = time.time(), self._engine.config.outbound.schedule.give_up
        kept_for, self._purged_at = give_up * _KEPT_SHARE, now
        query = (
            "SELECT id, queue_id, wake_at, saved_at FROM deliveries"
            " WHERE id > ? ORDER BY id LIMIT ?"
        )
        after = 0
        while rows := self._database.reader.execute(query, [after, _PURGE_BATCH]).fetchall():
            old = [
                (row, saved_at)
                for row, queue_id, wake_at, saved_at in rows
                if wake_at is None
                and saved_at < now - kept_for
                and queue_id not in listing.queue_ids
            ]
            await self._write("DELETE FROM deliveries WHERE id = ? AND saved_at = ?", old)
            await asyncio.sleep(0)
            after = rows[-1]["id"]
        await self._write("DELETE FROM authenticated WHERE noted_at < ?", [(now - give_up,)])
        await self._write("DELETE FROM counts WHERE day < ?", [(now // 86_400 - counts.KEPT_DAYS,)])

    def _count(self, what: str) -> int:
        return int(self._database.reader.execute(f"SELECT count(*) FROM {what}").fetchone()[0])

    async def _write(self, statement: str, rows: Sequence[tuple[object, ...]]) -> None:
        def change(connection: sqlite3.Connection) -> None:
            connection.executemany(statement, rows)

        if rows:
            await self._database.write(change)

    async def _retry(self, queue_ids: set[str]) -> None:
        if (await self._engine.discovery.watcher.current()).deferred_transports:
            return  # `postqueue -i` would send the mail that the operator has paused

        def retry_each(share: list[str]) -> None:
            for queue_id in share:
                retry_now(self._postfix, queue_id)

        shares = filter(None, (list(queue_ids)[start::_AT_ONCE] for start in range(_AT_ONCE)))
        await asyncio.gather(*(asyncio.to_thread(retry_each, share) for share in shares))

"""Keeps the ledger in step with Postfix's queue, which postsuper and crashes change unannounced."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from idmx_milter.config.live import LiveConfig
from idmx_milter.outbound import counts
from idmx_milter.outbound.delivery import events
from idmx_milter.outbound.delivery.ledger import Ledger, Summary
from idmx_milter.outbound.faults import LocalFaults
from idmx_milter.outbound.lmtp.session import TOKEN
from idmx_milter.outbound.retries import RetryScheduler
from idmx_milter.postfix.queue import AT_OUR_TRANSPORT, LOOKUP_FAILED, can_list, list_queue
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher

log = logging.getLogger(__name__)

_KEPT_SHARE = 1 / 5  # of the give-up time, which makes a day
# The queue manager caches a failed transport lookup for 30 seconds, so one retry is not enough.
_TROUBLE_LASTS = 150


@dataclass
class _Listing:
    taken_at: float = field(default_factory=time.time)
    queue_ids: set[str] = field(default_factory=set)
    deferred: set[str] = field(default_factory=set)
    by_token: dict[str, str] = field(default_factory=dict)
    interrupted: set[str] = field(default_factory=set)
    unresolved: list[tuple[str, str]] = field(default_factory=list)  # queue ID and recipient


class QueueSync:
    def __init__(
        self,
        config: LiveConfig,
        ledger: Ledger,
        watcher: SnapshotWatcher,
        retries: RetryScheduler,
        faults: LocalFaults,
    ) -> None:
        self._config = config
        self._ledger = ledger
        self._watcher = watcher
        self._retries = retries
        self._faults = faults
        self._missing: set[int] = set()
        self._surveyed_at = 0.0
        self._purged_at = 0.0
        self._found_stranded = False

    async def survey(self) -> None:
        """One round of a chore: finds queue IDs, deleted mail, and mail that a crash deferred."""
        now, postfix = time.time(), self._watcher.snapshot
        schedule = self._config.current.outbound.schedule
        troubled_at = self._faults.last_at
        # Soon after trouble, and then ever less often.
        if 0 < now - self._surveyed_at < min(schedule.first_retry, self._surveyed_at - troubled_at):
            return
        self._surveyed_at = now
        counts.HELD.set(held := self._ledger.count_unfinished())
        kept_for = schedule.give_up * _KEPT_SHARE
        purging = abs(now - self._purged_at) > kept_for / 24
        if not can_list(postfix.settings):
            if purging:  # only its age can tell that a message has left
                old = now - schedule.key_lifetime
                for summary in self._ledger.unfinished():
                    if summary.saved_at < old:
                        self._end(summary)
                await self._purge(lambda summary: summary.saved_at < old)
            return
        troubled = abs(now - troubled_at) < _TROUBLE_LASTS
        if not (held or purging or self._found_stranded or troubled):
            return
        started = time.monotonic()
        listing = await asyncio.to_thread(_list, postfix.postfix)
        listing_took = time.monotonic() - started
        await self._follow(listing, troubled)
        if purging:  # a finished entry stays for a day, and for as long as its message is queued
            await self._purge(
                lambda s: s.saved_at < now - kept_for and s.queue_id not in listing.queue_ids
            )
        await asyncio.sleep(max(2, 10 * listing_took))  # a long queue is read rarely

    async def _follow(self, listing: _Listing, troubled: bool) -> None:
        missing, unknown = set(), dict(listing.by_token)
        for summary in self._ledger.unfinished():
            found_as = unknown.pop(summary.token, summary.queue_id)
            if listing.taken_at <= summary.saved_at <= time.time():
                continue
            if found_as != summary.queue_id:
                self._apply(summary, events.FoundInQueue(found_as))
            elif summary.queue_id not in listing.queue_ids:
                missing.add(summary.row)
                if summary.row in self._missing:  # one listing can miss mail that changes queues
                    self._end(summary)
        self._missing = missing
        # Nothing else would wake these: their entries were lost, or never made.
        stranded = listing.interrupted | (listing.deferred & set(unknown.values()))
        stranded |= {  # a damaged routes table fails the lookup for any domain
            queue_id for queue_id, address in listing.unresolved if troubled
        }
        self._found_stranded = bool(stranded)
        await self._retries.retry(stranded)

    def _end(self, summary: Summary) -> None:
        if self._apply(summary, events.LeftQueue()):
            name = summary.queue_id or summary.token
            log.info("%s: no longer in the queue; its IDMX delivery ends", name)

    def _apply(self, summary: Summary, event: events.Event) -> bool:
        if (entry := self._ledger.entry_at(summary.row)) is None or entry.running:
            return False
        entry.apply(event)
        self._ledger.save_soon(entry)
        return True

    async def _purge(self, is_spent: Callable[[Summary], bool]) -> None:
        self._purged_at = time.time()
        await self._ledger.purge(is_spent)
        await self._ledger.forget_counts(int(self._purged_at // 86_400) - counts.KEPT_DAYS)


def _list(postfix: Postfix) -> _Listing:
    listing = _Listing()
    for message in list_queue(postfix):
        listing.queue_ids.add(message.queue_id)
        if deferred := message.queue == "deferred":
            listing.deferred.add(message.queue_id)
        for address, reason in message.recipients:
            if tokens := TOKEN.findall(reason):
                listing.by_token[tokens[-1]] = message.queue_id  # a receiver's text comes first
            elif deferred and AT_OUR_TRANSPORT in reason:
                listing.interrupted.add(message.queue_id)
            elif deferred and LOOKUP_FAILED in reason:
                listing.unresolved.append((message.queue_id, address))
    return listing

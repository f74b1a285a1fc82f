"""Keeps the ledger in step with Postfix's queue, which postsuper and crashes change unannounced.

Mail flows without it, as on a host whose queue we may not list.
"""

import asyncio
import logging
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from idmx_milter.config.live import LiveConfig
from idmx_milter.outbound import counts
from idmx_milter.outbound.delivery import events
from idmx_milter.outbound.delivery.ledger import Ledger
from idmx_milter.outbound.delivery.waker import Alarm, Waker, wait_after
from idmx_milter.outbound.lmtp.session import TOKEN
from idmx_milter.postfix.queue import AT_OUR_TRANSPORT, LOOKUP_FAILED, Postqueue, Queued

log = logging.getLogger(__name__)

_KEPT_SHARE = 1 / 5  # of the give-up time, which makes a day
_LISTED_IN_A_ROUND = 300  # messages for each first retry's time: a long queue is read rarely
_NO_TRANSPORT_TRIED = re.compile("^$|mail transport|deferred transport")


@dataclass
class Listing:
    queue_ids: set[str] = field(default_factory=set)
    by_token: dict[str, str] = field(default_factory=dict)
    deferred: set[str] = field(default_factory=set)
    interrupted: set[str] = field(default_factory=set)  # on the way to us
    elsewhere: set[str] = field(default_factory=set)  # each recipient has a token or another route

    @classmethod
    def of(cls, messages: Iterable[Queued]) -> "Listing":
        listing = cls()
        for message in messages:
            listing.queue_ids.add(queue_id := message.queue_id)
            others = []
            for _, reason in message.recipients:
                if tokens := TOKEN.findall(reason):
                    listing.by_token[tokens[-1]] = queue_id  # a receiver's text comes first
                else:
                    others.append(reason)
            if message.queue == "deferred":
                listing.deferred.add(queue_id)
                if any(AT_OUR_TRANSPORT in reason or LOOKUP_FAILED in reason for reason in others):
                    listing.interrupted.add(queue_id)
                elif not any(map(_NO_TRANSPORT_TRIED.search, others)):
                    listing.elsewhere.add(queue_id)
        return listing


class QueueSurvey:
    def __init__(self, config: LiveConfig, ledger: Ledger, waker: Waker, queue: Postqueue) -> None:
        self._config = config
        self._ledger = ledger
        self._waker = waker
        self._queue = queue
        self._missing: set[Alarm] = set()
        self._surveyed_at = self._purged_at = self._rest = 0.0
        self._failures = 0
        self._alarms_are_set = self._stranded_are_woken = False

    def ledger_was_lost(self) -> None:
        for alarm in list(self._waker.alarms.values()):
            self._waker.wake_once([alarm.queue_id])
            self._waker.forget(alarm.key)
        self._alarms_are_set = False

    async def run(self) -> None:
        """One round of a chore."""
        schedule = self._config.current.outbound.schedule
        if not self._alarms_are_set:
            await self._set_alarms()
            self._surveyed_at, self._rest = time.time(), wait_after(0, schedule)
        now, kept_for = time.time(), schedule.give_up * _KEPT_SHARE
        purging = abs(now - self._purged_at) > kept_for / 24
        wanted = purging or self._waker.alarms or not self._stranded_are_woken
        if not wanted or 0 <= now - self._surveyed_at < self._rest:
            return
        self._failures += 1  # until it has worked
        self._surveyed_at, self._rest = now, wait_after(self._failures, schedule)
        began = time.monotonic()
        if listing := await self._queue.read(Listing.of):
            self._follow(listing, began)
        else:
            self._end_unseen(began - 3 * max(schedule.longest_delay, self._queue.longest_backoff))
        if purging:  # a finished entry stays for a day, and for as long as its message is queued
            before = now - (kept_for if listing else schedule.key_lifetime)
            await self._ledger.purge(before, listing.queue_ids if listing else ())
            await self._ledger.forget_counts(int(now // 86_400) - counts.KEPT_DAYS)
            self._purged_at = now
        queued = len(listing.queue_ids) if listing else 0
        self._rest = schedule.first_retry * (1 + queued / _LISTED_IN_A_ROUND)
        self._failures, self._stranded_are_woken = 0, True

    async def _set_alarms(self) -> None:
        for row, saved_at in self._ledger.unfinished():
            if (entry := self._ledger.entry_at(row)) and not entry.running:
                self._waker.follow(row, entry.delivery)
                if saved_at > time.time() and (alarm := self._waker.alarms.get(row)):
                    self._waker.hurry(alarm)  # it was put off by a clock that ran ahead
            await asyncio.sleep(0)
        self._alarms_are_set = True

    def _follow(self, listing: Listing, began: float) -> None:
        missing, unknown = set(), dict(listing.by_token)
        for alarm in list(self._waker.alarms.values()):
            found_as = unknown.pop(alarm.token, None)
            if alarm.seen_at > began:
                continue
            if found_as:
                if found_as != alarm.queue_id:
                    self._apply(alarm, events.FoundInQueue(found_as))
            elif alarm.queue_id not in listing.queue_ids:
                missing.add(alarm)
                if alarm in self._missing:  # one listing can miss mail that changes queues
                    self._end(alarm, "no longer in the queue")
            elif alarm.unanswered and alarm.queue_id in listing.elsewhere:
                self._end(alarm, "Postfix now takes another route")
        self._missing = missing
        if not self._stranded_are_woken:  # deferred while we were down, or under a lost ledger
            self._waker.wake_once(listing.interrupted | listing.deferred & {*unknown.values()})

    def _end_unseen(self, since: float) -> None:
        """Postfix would have brought these by itself. If it does after all, they carry on."""
        for alarm in [alarm for alarm in self._waker.alarms.values() if alarm.seen_at < since]:
            self._end(alarm, "Postfix no longer brings it")

    def _end(self, alarm: Alarm, reason: str) -> None:
        self._apply(alarm, events.LeftQueue())
        self._waker.forget(alarm.key)
        log.info("%s: %s; its IDMX delivery ends", alarm.queue_id or alarm.token, reason)

    def _apply(self, alarm: Alarm, event: events.Event) -> None:
        if isinstance(alarm.key, int) and (entry := self._ledger.entry_at(alarm.key)):
            entry.apply(event)
            self._ledger.save_soon(entry)
            self._waker.follow(entry.row, entry.delivery)

"""Has Postfix bring each message back on IDMX's schedule. Its own backoff is global.

Each unfinished delivery has one alarm, in memory, so that a full disk cannot make it ring again.
When it rings we call for the message. Only a later time on the delivery's own schedule ends the
calls; until then each waits longer than the last, whatever became of the one before.

Deliveries that failed in one outage stand in a line. Only the first is called on its schedule;
the others when the endpoint answers, or for their last turn.
"""

import asyncio
import contextlib
import heapq
import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from idmx_milter.outbound.delivery.state import Delivery
from idmx_milter.protocol.schedule import Schedule

_BATCH = 60
_FIRST_WAITS = (2, 5)  # Postfix ignores a call while it is still deferring the message
_CALLED_FOR_A_SLOT = 2  # one may be on hold or gone

Key = int | str  # a row of the ledger, or the queue ID of a message that did not get that far


class Queue(Protocol):
    async def may_retry(self) -> bool: ...
    async def retry(self, queue_ids: Collection[str]) -> None: ...


def wait_after(tries: int, schedule: Schedule) -> float:
    """For what should have worked at once."""
    quick = len(_FIRST_WAITS)
    return _FIRST_WAITS[tries] if tries < quick else schedule.delay(tries - quick)


@dataclass(eq=False, slots=True)
class Alarm:
    key: Key
    queue_id: str = ""
    token: str = ""
    required: bool = False
    rings_at: float = math.inf  # never while the delivery runs
    set_at: float = 0
    last_turn: float = 0  # see Delivery.last_turn
    passed_over: bool = False  # it was due, but another tries for it
    hurried: bool = False  # it is due whatever its schedule says
    calls: int = 0
    unanswered: bool = False  # the message has not come since the last call
    seen_at: float = math.inf  # when its last run ended, by the monotonic clock


class _Lines:
    """Each alarm stands in at most one."""

    def __init__(self) -> None:
        self._members: dict[str, OrderedDict[Alarm, None]] = {}
        self.name_of: dict[Alarm, str] = {}

    def members(self, name: str) -> Collection[Alarm]:
        return self._members.get(name, ())

    def first(self, name: str) -> Alarm | None:
        return next(iter(self.members(name)), None)

    def join(self, name: str, alarm: Alarm) -> None:
        self.leave(alarm)
        self._members.setdefault(name, OrderedDict())[alarm] = None
        self.name_of[alarm] = name

    def leave(self, alarm: Alarm) -> None:
        if name := self.name_of.pop(alarm, None):
            del self._members[name][alarm]
            if not self._members[name]:
                del self._members[name]


class Waker:
    def __init__(
        self, queue: Queue, schedule: Callable[[], Schedule], routes_are_served: Callable[[], bool]
    ) -> None:
        """While routes are not served, Postfix would send a message that is woken by SMTP."""
        self._queue = queue
        self._schedule = schedule
        self._routes_are_served = routes_are_served
        self.alarms: dict[Key, Alarm] = {}
        self._timetable: list[tuple[float, int, Alarm]] = []  # a heap; old times stay in it
        self._order = itertools.count()
        self._once: set[str] = set()
        self._outages, self._without_slot = _Lines(), _Lines()
        self._changed = asyncio.Event()
        self._looked_at = 0.0
        self._failures = 0  # of postqueue, in a row
        self._rests_until = 0.0

    def brought(self, row: int) -> None:
        """A run begins. It must end in `follow`."""
        if alarm := self.alarms.get(row):
            alarm.rings_at = alarm.seen_at = math.inf
            alarm.unanswered = alarm.hurried = alarm.passed_over = False
            self._without_slot.leave(alarm)

    def follow(self, row: int, delivery: Delivery) -> None:
        """Sets the alarm by what the delivery says now."""
        self.forget(delivery.queue_id)
        if (due := delivery.due) is None:
            self.forget(row)
            return
        alarm, now, schedule = self._alarm(row), time.time(), self._schedule()
        alarm.queue_id, alarm.token = delivery.queue_id, delivery.token
        alarm.required = delivery.required
        alarm.last_turn, alarm.seen_at = delivery.last_turn(schedule), time.monotonic()
        if delivery.outage != self._outages.name_of.get(alarm, ""):
            self._leave_outage(alarm)
            if delivery.outage:
                self._outages.join(delivery.outage, alarm)
        if due > now and not alarm.hurried:
            alarm.calls = 0
            self._set(alarm, due)
        else:
            self._set(alarm, now + wait_after(alarm.calls, schedule))

    def follow_fault(self, queue_id: str) -> None:
        """For a message that was deferred without the ledger's knowing."""
        if queue_id:
            alarm = self._alarm(queue_id)
            alarm.queue_id, alarm.unanswered, alarm.seen_at = queue_id, False, time.monotonic()
            alarm.calls = max(alarm.calls, len(_FIRST_WAITS))
            self._set(alarm, time.time() + wait_after(alarm.calls, self._schedule()))

    def forget(self, key: Key) -> None:
        if alarm := self.alarms.pop(key, None):
            alarm.rings_at = math.inf
            self._leave_outage(alarm)
            self._without_slot.leave(alarm)

    def wake_once(self, queue_ids: Collection[str]) -> None:
        self._once.update(queue_ids)
        self._changed.set()

    def hurry(self, alarm: Alarm) -> None:
        alarm.hurried = True
        if alarm.rings_at < math.inf:
            self._set(alarm, time.time())

    def answered(self, endpoint: str) -> None:
        """Ends its outage. One that kept nobody waiting may have been a single message's fault."""
        line = list(self._outages.members(endpoint))
        kept_waiting = any(alarm.passed_over for alarm in line)
        for alarm in line:
            self._outages.leave(alarm)
            if kept_waiting and alarm.rings_at < math.inf:
                self.hurry(alarm)

    def wait_for_slot(self, name: str, row: int) -> None:
        self._without_slot.join(name, self._alarm(row))

    def slot_freed(self, name: str) -> None:
        for alarm in list(itertools.islice(self._without_slot.members(name), _CALLED_FOR_A_SLOT)):
            self._without_slot.leave(alarm)
            self.hurry(alarm)

    async def run(self) -> None:
        """One round of a chore."""
        await self.wake_due()
        timeout = None
        if self._timetable or self._once:
            # Each second, as the clock may jump; and with the other chores, to share a wake-up.
            timeout = 1 - asyncio.get_running_loop().time() % 1
            if self._timetable and (left := self._timetable[0][0] - time.time()) > 0:
                timeout = min(timeout, left)
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout)

    async def wake_due(self) -> None:
        if (now := time.time()) < self._looked_at:  # the clock was set back
            self._rests_until = 0
            for alarm in [alarm for alarm in self.alarms.values() if alarm.set_at > now]:
                self.hurry(alarm)
        self._looked_at = now
        while self._has_work() and await self._queue.may_retry() and self._routes_are_served():
            try:
                await self._queue.retry(self._next_batch())
            except Exception:
                self._rests_until = time.time() + wait_after(self._failures, self._schedule())
                self._failures += 1
                raise
            self._failures = 0

    def _has_work(self) -> bool:
        now = time.time()
        return now >= self._rests_until and bool(self._once or self._first_due(now))

    def _first_due(self, now: float) -> Alarm | None:
        while self._timetable and self._timetable[0][0] <= now:
            if self._timetable[0][0] == (alarm := self._timetable[0][2]).rings_at:
                return alarm
            heapq.heappop(self._timetable)
        return None

    def _next_batch(self) -> set[str]:
        batch: set[str] = set()
        now = time.time()
        while len(batch) < _BATCH and (alarm := self._first_due(now)):
            if alarm.unanswered:
                self._leave_outage(alarm)  # or the others would wait for a message that is on hold
            first = self._outages.first(self._outages.name_of.get(alarm, "")) or alarm
            if first is not alarm and now < alarm.last_turn and not alarm.hurried:
                alarm.passed_over = True
                self._set(alarm, alarm.last_turn)
            else:
                batch.add(alarm.queue_id)
                alarm.calls, alarm.unanswered = alarm.calls + 1, True
                self._set(alarm, now + wait_after(alarm.calls, self._schedule()))
        while len(batch) < _BATCH and self._once:
            batch.add(self._once.pop())
        return batch - {""}

    def _leave_outage(self, alarm: Alarm) -> None:
        endpoint = self._outages.name_of.get(alarm, "")
        self._outages.leave(alarm)
        if (first := self._outages.first(endpoint)) and first.passed_over:
            first.passed_over = False
            self._set(first, time.time())

    def _alarm(self, key: Key) -> Alarm:
        return self.alarms.get(key) or self.alarms.setdefault(key, Alarm(key))

    def _set(self, alarm: Alarm, moment: float) -> None:
        alarm.rings_at, alarm.set_at = moment, time.time()
        self._looked_at = max(self._looked_at, alarm.set_at)
        if len(self._timetable) > 2 * len(self.alarms) + 1000:
            self._timetable = sorted(t for t in self._timetable if t[0] == t[2].rings_at)
        heapq.heappush(self._timetable, (moment, next(self._order), alarm))
        if self._timetable[0][2] is alarm:
            self._changed.set()

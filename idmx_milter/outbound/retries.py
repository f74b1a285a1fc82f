"""Has Postfix bring each message back on IDMX's schedule. Its own backoff is global."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable

from idmx_milter.config.live import LiveConfig
from idmx_milter.outbound.delivery.ledger import Ledger
from idmx_milter.outbound.delivery.pacing import Pacing
from idmx_milter.postfix.queue import retry_now
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher
from idmx_milter.protocol.schedule import JITTER

_BATCH = 60
_AT_ONCE = 3  # runs of postqueue
_ASK_AGAIN = 2


class RetryScheduler:
    def __init__(
        self,
        config: LiveConfig,
        ledger: Ledger,
        pacing: Pacing,
        watcher: SnapshotWatcher,
        routes_are_served: Callable[[], bool],
    ) -> None:
        self._config = config
        self._ledger = ledger
        self._pacing = pacing
        self._watcher = watcher
        self._routes_are_served = routes_are_served
        self._last_round = math.inf  # the clock may have been set back before the start, too

    async def wake_due(self) -> None:
        """One round of a chore."""
        longest = self._config.current.outbound.schedule.longest_delay
        if (now := time.time()) < self._last_round:
            await self._ledger.flush()  # or a late write would put a message off again
            await self._ledger.wake_those_after(now, longest * (1 + JITTER))
        self._last_round = now
        await self._recall()
        while due := self._ledger.due(now := time.time(), _BATCH):
            # Should the message not come, because it is active or on hold, ask ever less often.
            await self._ledger.wake_later(
                {s: now + min(max(_ASK_AGAIN, (now - s.saved_at) / 10), longest) for s in due}
            )
            await self.retry(s.queue_id for s in due if not self._ledger.is_running(s.row))
            await self._recall()

    async def _recall(self) -> None:
        entries = filter(None, map(self._ledger.entry_at, self._pacing.recall()))
        await self.retry([e.delivery.queue_id for e in entries])

    async def retry(self, queue_ids: Iterable[str]) -> None:
        if not (wanted := list(set(queue_ids) - {""})):
            return
        postfix = await self._watcher.current()
        if postfix.deferred_transports or not self._routes_are_served():
            return  # `postqueue -i` would send the mail that the operator has paused

        def retry_each(share: list[str]) -> None:
            for queue_id in share:
                retry_now(postfix.postfix, queue_id)

        shares = filter(None, (wanted[start::_AT_ONCE] for start in range(_AT_ONCE)))
        await asyncio.gather(*(asyncio.to_thread(retry_each, share) for share in shares))

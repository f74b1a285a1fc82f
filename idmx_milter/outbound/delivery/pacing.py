"""Limits requests in flight, so that no receiver is flooded and a slow one costs only itself."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager

from idmx_milter.config.live import LiveConfig
from idmx_milter.net.https import Peer
from idmx_milter.outbound.delivery.waker import Waker
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.caches import TtlCache

MAX_IN_FLIGHT = 20  # to one domain, at first; Postfix's default for SMTP
MAX_IN_FLIGHT_AT_ADDRESS = 48  # for all the domains that it serves; our bridge allows a sender 64
STALLED_AFTER = 5  # seconds without progress on any request
_SLOW_FOR = 600  # unless a request is answered sooner


class NoSlot(Exception):
    pass


class Slots:
    """The requests under way to one domain or address."""

    def __init__(self, limit: int, widest: int) -> None:
        self.limit = limit
        self._widest = widest
        self.semaphore = asyncio.Semaphore(limit)
        self.users = 0
        self.progress()

    def progress(self) -> None:
        self._progress_at = time.monotonic()

    def widen(self) -> None:
        """For each prompt result while mail is waiting, so a long round trip gets more slots."""
        if self.limit < min(self.users, self._widest) and self.stalls_in > 0:
            self.limit += 1
            self.semaphore.release()

    @property
    def silent_for(self) -> float:
        return time.monotonic() - self._progress_at

    @property
    def stalls_in(self) -> float:
        return STALLED_AFTER - self.silent_for


class Pacing:
    def __init__(
        self, config: LiveConfig, waker: Waker, smtp_concurrency: Callable[[], int]
    ) -> None:
        self._config = config
        self._smtp_concurrency = smtp_concurrency
        self._waker = waker
        self._slots: dict[str, Slots] = {}
        self._lately_slow: TtlCache[str, bool] = TtlCache()
        self._failed: TtlCache[Peer, bool] = TtlCache()
        self._unconnectable: TtlCache[Peer, str] = TtlCache()

    def is_slow(self, name: str) -> bool:
        """Whether a person who has pressed Send would wait in vain. For any thread."""
        slots = self._slots.get(name)
        if slots and slots.users and (slots.users >= slots.limit or self._outlasts_a_wait(slots)):
            return True
        return bool(self._lately_slow.get(name))

    def _outlasts_a_wait(self, slots: Slots) -> bool:
        return slots.silent_for >= self._config.current.outbound.longest_wait

    def domain_slot(self, domain: Domain, row: int) -> AbstractAsyncContextManager[Slots]:
        if 0 < (lowered := self._smtp_concurrency()) < MAX_IN_FLIGHT:
            return self._slot(domain, lowered, lowered, row)
        return self._slot(domain, MAX_IN_FLIGHT, MAX_IN_FLIGHT_AT_ADDRESS, row)

    def address_slot(self, peer: Peer, row: int) -> AbstractAsyncContextManager[Slots]:
        return self._slot(f"[{peer.address}]:{peer.port}", MAX_IN_FLIGHT_AT_ADDRESS, 0, row)

    @contextlib.asynccontextmanager
    async def _slot(self, name: str, limit: int, widest: int, row: int) -> AsyncIterator[Slots]:
        """Waits while requests make progress. Then NoSlot gives Postfix its process back."""
        slots = self._slots.get(name) or self._slots.setdefault(name, Slots(limit, widest))
        slots.users += 1
        try:
            if not await _acquire(slots):
                self._waker.wait_for_slot(name, row)
                raise NoSlot(f"{name} has left {limit} requests unanswered")
            try:
                yield slots
            finally:
                if self._outlasts_a_wait(slots):
                    self._lately_slow.set(name, True, _SLOW_FOR)
                else:
                    self._lately_slow.forget(name)
                slots.progress()
                slots.semaphore.release()
                self._waker.slot_freed(name)
        finally:
            slots.users -= 1
            if not slots.users:
                del self._slots[name]

    def order(self, peers: Sequence[Peer]) -> list[Peer]:
        """DNS order, except that one that has just failed goes last."""
        return sorted(peers, key=self.has_failed)

    def has_failed(self, peer: Peer) -> bool:
        return bool(self._failed.get(peer))

    def failed(self, peer: Peer, first_retry: float) -> None:
        self._failed.set(peer, True, 10 * first_retry)

    def connect_timed_out(self, peer: Peer, first_retry: float, reason: str) -> None:
        """For a while that result stands for other mail too, which is spared the same wait."""
        self._unconnectable.set(peer, reason, first_retry / 2)

    def unconnectable(self, peer: Peer) -> str | None:
        return self._unconnectable.get(peer)

    def delivered(self, domain: Domain) -> None:
        """Call it while holding the domain's slot."""
        self._slots[domain].widen()

    def answered(self, peer: Peer) -> None:
        self._failed.forget(peer)
        self._unconnectable.forget(peer)


async def _acquire(slots: Slots) -> bool:
    while slots.semaphore.locked():
        if slots.stalls_in <= 0:
            return False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(slots.stalls_in):
                return await slots.semaphore.acquire()
    return await slots.semaphore.acquire()

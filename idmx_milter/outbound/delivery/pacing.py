"""Keeps one slow or dead receiver from costing everyone else."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

from idmx_milter.net.https import Peer
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.caches import TtlCache

MAX_IN_FLIGHT = 20
STALLED_AFTER = 5  # seconds without progress on any request


class Stalled(Exception):
    pass


class Load:
    """The requests under way to one domain."""

    def __init__(self) -> None:
        self.slots = asyncio.Semaphore(MAX_IN_FLIGHT)
        self.users = 0
        self.progress()

    def progress(self) -> None:
        self._progress_at = time.monotonic()

    @property
    def stalls_in(self) -> float:
        return self._progress_at + STALLED_AFTER - time.monotonic()


class Pacing:
    def __init__(self) -> None:
        self._loads: dict[Domain, Load] = {}
        self._failed: TtlCache[Peer, bool] = TtlCache()
        self._down: TtlCache[Peer, str] = TtlCache()

    def is_slow(self, domain: Domain) -> bool:
        """Whether a person who has pressed Send would wait in vain. Any thread may ask."""
        load = self._loads.get(domain)
        return load is not None and (load.users >= MAX_IN_FLIGHT or load.stalls_in <= 0)

    @contextlib.asynccontextmanager
    async def slot(self, domain: Domain) -> AsyncIterator[Load]:
        """Waits for a turn for as long as the domain is making progress."""
        load = self._loads.get(domain) or self._loads.setdefault(domain, Load())
        load.users += 1
        try:
            await _acquire(load, domain)
            try:
                yield load
            finally:
                load.progress()
                load.slots.release()
        finally:
            load.users -= 1
            if not load.users:
                del self._loads[domain]

    def order(self, peers: Sequence[Peer], unsure_at: str | None) -> list[Peer]:
        """DNS order, except that a request in doubt returns to where it went."""
        return sorted(
            peers, key=lambda peer: (peer.authority != unsure_at, bool(self._failed.get(peer)))
        )

    def known_down(self, peer: Peer) -> str | None:
        return self._down.get(peer)

    def failed(self, peer: Peer, first_retry: float, timeout: str | None = None) -> None:
        """Only a timeout is worth not repeating; a quick failure costs nothing."""
        self._failed.set(peer, True, 10 * first_retry)
        if timeout:
            self._down.set(peer, timeout, first_retry / 2)

    def answered(self, peer: Peer) -> None:
        self._failed.forget(peer)
        self._down.forget(peer)


async def _acquire(load: Load, domain: Domain) -> None:
    while load.slots.locked():
        if load.stalls_in <= 0:
            raise Stalled(f"{domain} has left {MAX_IN_FLIGHT} requests unanswered")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(load.stalls_in):
                await load.slots.acquire()
                return
    await load.slots.acquire()

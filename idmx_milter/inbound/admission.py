"""Decides whether a verified sender may deliver now. Replays are not subject to it."""

import math
import time

from idmx_milter.config.model import Limits
from idmx_milter.inbound.refusal import Code, Refusal
from idmx_milter.inbound.request import HttpRequest
from idmx_milter.inbound.store.base import RATE_WINDOW, RETENTION, Store
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.envelope import Envelope
from idmx_milter.runtime.caches import TtlCache

# From this fill on, one sender may add only a quarter of what is left for the records' lifetime.
RATIONED_FROM = 0.75
_RATION = (1 - RATIONED_FROM) / 4
_RECORD_OVERHEAD = 170  # bytes, with its index entries


class Pace:
    """A leaky bucket for each holder, in seconds. What a burst overdraws is paid back in full."""

    def __init__(self) -> None:
        self._paid_at: TtlCache[str, float] = TtlCache()

    def charge(self, holders: tuple[str, ...], seconds: float) -> None:
        now = time.monotonic()
        for holder in holders:
            paid_at = (self._paid_at.get(holder) or now) + seconds
            self._paid_at.set(holder, paid_at, paid_at - now)

    def wait(self, holders: tuple[str, ...]) -> int:
        """Seconds until they may go on. Each may be a minute ahead."""
        paid_at = max(self._paid_at.get(holder) or 0 for holder in holders)
        return math.ceil(max(paid_at - time.monotonic() - RATE_WINDOW, 0)) if paid_at else 0


class Admission:
    def __init__(self, store: Store) -> None:
        self.store_fill = 0.0  # 1 is full
        self._store = store
        self._guesses = Pace()
        self._records = Pace()

    async def admit(self, request: HttpRequest, domain: Domain, limits: Limits) -> None:
        """Before the body is read."""
        if self.store_fill >= 1:
            raise _store_full("full", RATE_WINDOW)
        if wait := self._guesses.wait(request.holders):
            detail = f"too many recipients of mail from {domain} or {request.source} were rejected"
            raise Refusal(Code.TOO_MANY_REJECTIONS, detail, retry_after=wait)
        count, seconds_left = await self._store.count(f"messages:{domain}", 1)
        if count > limits.messages_per_minute:
            detail = f"{domain} may send {limits.messages_per_minute} messages a minute"
            raise Refusal(Code.TOO_MANY_MESSAGES, detail, retry_after=seconds_left)

    def reserve_record(self, request: HttpRequest, envelope: Envelope, limits: Limits) -> None:
        """Keeps one sender from filling the store, which would lock out the rest for days."""
        if self.store_fill < RATIONED_FROM:
            return
        if wait := self._records.wait(request.holders):
            raise _store_full("nearly full, and this sender has had its share", wait)
        size = _RECORD_OVERHEAD + sum(len(to.local) for to in envelope.recipients)
        self._records.charge(request.holders, RETENTION * size / (_RATION * limits.store_size))

    def count_rejections(self, request: HttpRequest, count: int, limits: Limits) -> None:
        """Slows a sender who guesses addresses, as smtpd's error limits do on port 25."""
        if count:
            seconds = RATE_WINDOW * count / limits.rejections_per_minute
            self._guesses.charge(request.holders, seconds)


def _store_full(how: str, wait: int) -> Refusal:
    """A 503, after which senders may turn to another endpoint or to SMTP."""
    detail = f"the record of deliveries is {how}"
    return Refusal(
        Code.STORE_FULL, detail, cause=f"{detail}; see inbound.store_mib", retry_after=wait
    )

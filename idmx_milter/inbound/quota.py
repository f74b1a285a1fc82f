"""Shares out what the bridge has only so much of."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from idmx_milter.inbound.refusal import Code, Refusal
from idmx_milter.inbound.request import HttpRequest


class Quota:
    """No holder gets more than a share, and slow or greedy ones make way when all is taken."""

    def __init__(self, what: str, shares: int) -> None:
        self.used = 0
        self._what = what
        self._shares = shares
        self._held: Counter[str] = Counter()
        self._holds: dict[HttpRequest, tuple[int, tuple[str, ...]]] = {}  # oldest first

    @contextlib.contextmanager
    def hold(self, request: HttpRequest, amount: int, total: int) -> Iterator[None]:
        """Counts against the request's address and, once that is verified, its signing domain."""
        for holder in (holders := request.holders):
            if self._held[holder] and self._held[holder] + amount > total // self._shares:
                raise Refusal(Code.TOO_MUCH_AT_ONCE, f"{holder} has its full share of {self._what}")
        while self.used + amount > total:
            self._displace_one(self._load(holders) + amount)
        self._holds[request] = amount, holders
        self._add(amount, holders)
        try:
            yield
        finally:
            self._release(request)

    def _displace_one(self, newcomers_load: int) -> None:
        """Only a request that waits for its sender, or its sender's DNS, can lose its place."""
        ranks = {
            request: (request.stalled, self._load(holders))
            for request, (_, holders) in self._holds.items()
            if request.waiting
        }
        loser = max(ranks, key=ranks.__getitem__, default=None)
        if loser is None or ranks[loser] <= (False, newcomers_load):
            raise Refusal(Code.BUSY, f"this server is at its limit of {self._what}")
        detail = f"this server is at its limit of {self._what}, and let another sender go first"
        loser.interrupt(Refusal(Code.DISPLACED, detail))
        self._release(loser)

    def _load(self, holders: tuple[str, ...]) -> int:
        return max(self._held[holder] for holder in holders)

    def _release(self, request: HttpRequest) -> None:
        if hold := self._holds.pop(request, None):
            self._add(-hold[0], hold[1])

    def _add(self, amount: int, holders: tuple[str, ...]) -> None:
        self.used += amount
        for holder in holders:
            self._held[holder] += amount
            if not self._held[holder]:
                del self._held[holder]

"""Shares out what the bridge has only so much of."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from idmx_milter.inbound.refusal import Code, Refusal


class Quota:
    """No holder gets more than a share, so that a slow or greedy one leaves room for others."""

    def __init__(self, what: str, shares: int) -> None:
        self.used = 0
        self._what = what
        self._shares = shares
        self._held: Counter[str] = Counter()

    @contextlib.contextmanager
    def hold(self, amount: int, total: int, *holders: str) -> Iterator[None]:
        for holder in holders:
            if self._held[holder] and self._held[holder] + amount > total // self._shares:
                raise Refusal(Code.TOO_MUCH_AT_ONCE, f"{holder} has its full share of {self._what}")
        if self.used + amount > total:
            raise Refusal(Code.BUSY, f"this server is at its limit of {self._what}")
        self._add(amount, holders)
        try:
            yield
        finally:
            self._add(-amount, holders)

    def _add(self, amount: int, holders: tuple[str, ...]) -> None:
        self.used += amount
        for holder in holders:
            self._held[holder] += amount
            if not self._held[holder]:
                del self._held[holder]

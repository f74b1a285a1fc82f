"""How long a client may be kept waiting.

A person who presses Send can wait a round trip, and gains an instant refusal. A program that
submits in bulk only loses. It shows itself by sending without a pause.
"""

import math
import time

from idmx_milter.runtime.caches import TtlCache

PAUSE = 2  # seconds between two messages after which a client starts afresh


class Allowances:
    """For any thread. Two sessions of one client may miss each other's wait, which does no harm."""

    def __init__(self) -> None:
        self._waited: TtlCache[str, float] = TtlCache()

    def begin(self, client: str, allowance: float) -> float:
        """Notes a new message, and returns the seconds for which it may wait."""
        waited = self._waited.get(client)
        self._waited.set(client, waited or 0, PAUSE)
        return math.inf if waited is None else max(0, allowance - waited)

    def charge(self, client: str, since: float) -> None:
        """`since` is when the wait began, on the monotonic clock."""
        waited = (self._waited.get(client) or 0) + time.monotonic() - since
        self._waited.set(client, waited, PAUSE)

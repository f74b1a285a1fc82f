"""How long a client may be kept waiting.

A person who presses Send can wait a round trip, and gains an instant refusal. A program that
submits in bulk only loses. It shows itself by sending without a pause.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from idmx_milter.runtime.caches import TtlCache

PAUSE = 2  # seconds between two messages after which a client starts afresh


@dataclass(slots=True)
class _Account:
    waited: float = 0
    waiting_since: float | None = None


class Allowances:
    """For any thread. Two sessions of one client may miss each other's wait, which does no harm."""

    def __init__(self) -> None:
        self._accounts: TtlCache[str, _Account] = TtlCache()

    def begin(self, client: str, allowance: float) -> float:
        """Notes a new message, and returns the seconds for which it may wait."""
        account = self._accounts.get(client)
        self._accounts.set(client, account or _Account(), PAUSE)
        if account is None:
            return math.inf
        since = account.waiting_since  # in another session
        return max(0, allowance - account.waited - (time.monotonic() - since if since else 0))

    @contextlib.contextmanager
    def waiting(self, client: str, longest: float) -> Iterator[None]:
        account, began = self._accounts.get(client) or _Account(), time.monotonic()
        account.waiting_since = account.waiting_since or began
        self._accounts.set(client, account, longest + PAUSE)  # a wait is no pause
        try:
            yield
        finally:
            account.waited, account.waiting_since = account.waited + time.monotonic() - began, None
            self._accounts.set(client, account, PAUSE)

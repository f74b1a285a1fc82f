"""Which of a peer's two HTTP/2 connections a request takes.

A NAT or firewall may forget an idle connection and tell neither end. Only an unanswered PING
shows that, but a PING waits behind whatever is being uploaded. So there are two:

- The standing connection is kept between messages, and carries so few bytes at a time that a
  late PING means that it is dead.
- The bulk connection takes the rest. It has all the time it needs, and is not trusted again
  once it has been idle.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from pyreqwest.client import Client

_STANDING_BYTES = 64 * 1024  # under way at once
_IDLE_AFTER = 1


@dataclass(frozen=True)
class Pings:
    after: float  # seconds of silence while a request is open
    timeout: float


_STANDING, _BULK = Pings(2, 5), Pings(20, 120)


@dataclass(slots=True)
class Connection:
    """The client opens one when it has none, and shares it among its requests."""

    client: Client
    is_standing: bool
    requests: int = 0
    size: int = 0  # of their bodies
    answered_at: float = 0  # 0 until it has been known to work

    def is_idle(self) -> bool:
        return not self.requests and time.monotonic() - self.answered_at > _IDLE_AFTER


class ConnectionPair:
    def __init__(self, build: Callable[[Pings], Client]) -> None:
        self._build = build
        self._standing = Connection(build(_STANDING), is_standing=True)
        self._bulk: Connection | None = None

    def choose(self, size: int | None) -> Connection:
        """For a body of that size. None asks for the bulk connection."""
        if size is not None and self._standing.size + size <= _STANDING_BYTES:
            return self._standing
        if self._bulk is None or self._bulk.is_idle():
            self._bulk = Connection(self._build(_BULK), is_standing=False)
        return self._bulk

    def distrust(self, connection: Connection) -> None:
        """It closes once its requests have ended. The standing one has its PINGs."""
        if connection is self._bulk:
            self._bulk = None

    async def close(self) -> None:
        for connection in filter(None, (self._standing, self._bulk)):
            await connection.client.close()

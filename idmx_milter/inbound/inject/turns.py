"""Few messages at a time may be in Postfix's queue without a record. A crash doubles those."""

import asyncio
from collections.abc import Callable

from idmx_milter.inbound.refusal import Code, Refusal

AT_ONCE = 3
# Seconds after which a turn passes on all the same, so that a slow message holds up no others.
LONGEST_TURN = 2
LONGEST_FILTERED_TURN = 0.1  # a milter's or proxy filter's work is part of the turn


class Turn:
    """One message's, from the end of its content until its record is saved."""

    def __init__(self, turns: asyncio.Semaphore, is_awaited: Callable[[], bool]) -> None:
        self._turns = turns
        self._is_awaited = is_awaited
        self._timer: asyncio.TimerHandle | None = None

    async def take(self, longest: float) -> None:
        """Refuses a message whose sender has gone, and may yet send it by SMTP."""
        if not self._timer:
            await self._turns.acquire()
            self._timer = asyncio.get_running_loop().call_later(longest, self.end)
        if not self._is_awaited():
            raise Refusal(Code.SENDER_GONE, "the sender left before the message was queued")

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._turns.release()

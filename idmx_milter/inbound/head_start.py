"""Lets Postfix work on a large message while the rest of it arrives."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable

from idmx_milter.inbound.inject.inflow import LONGEST_UPLOAD, Inflow
from idmx_milter.inbound.inject.injection import Arrival, Injector, Unavailable
from idmx_milter.inbound.refusal import Refusal
from idmx_milter.inbound.request import HttpRequest
from idmx_milter.postfix.smtp.client import Reply
from idmx_milter.runtime.spool import CHUNK, Spool

SMALLEST = 1024 * 1024


class HeadStart:
    """All is spooled as well, so a start that comes to nothing costs no mail."""

    def __init__(
        self, injector: Injector, request: HttpRequest, length: int, content: Spool
    ) -> None:
        self._injector = injector
        self._request = request
        self._length = length
        self._content = content
        self._may_start = length >= SMALLEST and injector.takes_inflow
        self._started: tuple[Inflow, asyncio.Task[list[Reply]]] | None = None

    def follow(self, arrival_so_far: Callable[[], Arrival]) -> None:
        """Call this after each piece of the body."""
        if self._started:
            self._started[0].note_growth()
        elif self._may_start and self._content.size >= CHUNK and self._is_fast():
            self._may_start = False
            with contextlib.suppress(Refusal):  # it comes again, once the digest is known
                self._start(arrival_so_far())

    async def inject(self, arrival: Arrival) -> list[Reply]:
        """As `Injector.inject`, for the whole and verified message."""
        if self._started:
            inflow, task = self._started
            inflow.note_verified()
            try:
                return await task
            except Unavailable:
                if inflow.may_be_queued:
                    raise
        return await self._injector.inject(arrival)

    def close(self) -> None:
        """Postfix loses the connection, and discards what it has of an unfinished message."""
        if self._started and not (task := self._started[1]).cancel() and not task.cancelled():
            task.exception()  # asyncio need not report it

    def _is_fast(self) -> bool:
        elapsed = time.monotonic() - self._request.began
        return elapsed * self._length / self._request.received < LONGEST_UPLOAD / 2

    def _start(self, arrival: Arrival) -> None:
        if arrival.recipients:
            to_come = self._length - self._request.received
            inflow = Inflow(self._content, self._content.size + to_come)
            # What is to come may be 8-bit. RFC 6152 does not require that it is.
            early = dataclasses.replace(arrival, eight_bit=True, inflow=inflow)
            self._started = inflow, asyncio.create_task(self._injector.inject(early))

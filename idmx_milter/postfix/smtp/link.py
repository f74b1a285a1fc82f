"""The socket of an SMTP session: bytes go out, and replies come in."""

import asyncio
import functools
import re
import ssl
from dataclasses import dataclass
from typing import cast

from idmx_milter.protocol.text import sanitize

_REPLY_LINE = re.compile(rb"([2-5][0-9][0-9])(?:([ -])(.*?))?\r?", re.DOTALL)
_DSN = re.compile(r"[245]\.[0-9]{1,3}\.[0-9]{1,3}(?= |$)")
_QUEUED_AS = re.compile(r"queued as ([0-9A-Za-z]+)")
_LONGEST_LINE = 64 * 1024
_GARBLED = "Postfix sent something that is not an SMTP reply"


class SmtpError(Exception):
    """The session broke. Whatever was under way may or may not have been queued."""


@dataclass(frozen=True, slots=True)
class Reply:
    code: int
    lines: tuple[str, ...]  # sanitized

    def __str__(self) -> str:
        return f"{self.code} {' '.join(self.lines)}"

    @property
    def ok(self) -> bool:
        return self.code < 300

    @property
    def ends_session(self) -> bool:
        return self.code in (421, 521)

    @property
    def dsn(self) -> str:
        match = _DSN.match(self.lines[0])
        return match[0] if match else f"{self.code // 100}.0.0"

    @property
    def queue_id(self) -> str | None:
        match = _QUEUED_AS.search(self.lines[-1])
        return match[1] if match else None


class SmtpLink(asyncio.Protocol):
    """Wakes its one user only when all that it waits for is there."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._unread = b""  # the start of a line
        self._lines: list[str] = []  # the start of a reply
        self._replies: list[Reply] = []
        self._wanted = 0
        self._ended = False  # by a reply
        self._paused = False
        self._fault: str | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def send(self, data: bytes, timeout: float) -> None:
        if self.transport.is_closing():
            raise SmtpError("Postfix closed the connection")
        self.transport.write(data)
        while self._paused:
            await self._wait(timeout, "writing to Postfix: timed out")

    async def replies(self, count: int, timeout: float) -> list[Reply]:
        """A reply that ends the session also answers the commands after it."""
        self._wanted = count
        while len(self._replies) < count and not (self._ended and self._replies):
            await self._wait(timeout, "reading from Postfix: timed out")
        replies, self._replies = self._replies[:count], self._replies[count:]
        return replies + replies[-1:] * (count - len(replies))

    async def start_tls(self, context: ssl.SSLContext, timeout: float) -> None:
        upgrade = self._loop.start_tls(self.transport, self, context, ssl_handshake_timeout=timeout)
        self.connection_made(cast(asyncio.Transport, await upgrade))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            if self._ended:
                break
            if not (parsed := _parse(line)):
                self._fail(_GARBLED)
                return
            code, goes_on, text = parsed
            self._lines.append(text)
            if not goes_on:
                self._replies.append(reply := Reply(code, tuple(self._lines)))
                self._lines, self._ended = [], reply.ends_session
        if len(self._unread) > _LONGEST_LINE:
            self._fail(_GARBLED)
        elif len(self._replies) >= self._wanted or self._ended:
            self._wake()

    def connection_lost(self, _error: Exception | None) -> None:
        """Hanging up on pipelined input resets the connection. The last reply still counts."""
        self._fault = self._fault or "Postfix closed the connection"
        self._wake()

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._wake()

    async def _wait(self, timeout: float, lateness: str) -> None:
        if self._fault:
            raise SmtpError(self._fault)
        self._waiter = self._loop.create_future()
        timer = self._loop.call_later(timeout, self._fail, lateness)
        try:
            await self._waiter
        finally:
            timer.cancel()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, fault: str) -> None:
        self._fault = fault
        self.transport.abort()
        self._wake()


@functools.lru_cache(64)  # all but the queue ID is the same for each message
def _parse(line: bytes) -> tuple[int, bool, str] | None:
    if not (match := _REPLY_LINE.fullmatch(line)):
        return None
    text = sanitize((match[3] or b"").decode(errors="replace"), 500)
    return int(match[1]), match[2] == b"-", text

"""A message that goes to Postfix while its sender is still uploading it."""

import asyncio
from collections.abc import Awaitable, Callable

from idmx_milter.postfix.smtp.client import Reply, SmtpError, SmtpSession
from idmx_milter.runtime.spool import CHUNK, Spool

# An upload that misses either of these loses its session, and is spooled to its end.
LONGEST_PAUSE = 2  # seconds for each chunk
LONGEST_UPLOAD = 20


class Inflow:
    def __init__(self, content: Spool, expected_size: int) -> None:
        self.expected_size = expected_size
        self.may_be_queued = False
        self._content = content
        self._sent = 0
        self._verified = False
        self._ready = asyncio.Event()

    def note_growth(self) -> None:
        if self._content.size - self._sent >= CHUNK:
            self._ready.set()

    def note_verified(self) -> None:
        """The content is complete, and Postfix may queue it."""
        self._verified = True
        self._ready.set()

    async def send(self, smtp: SmtpSession, before_last: Callable[[], Awaitable[None]]) -> Reply:
        """Postfix's verdict on the content. Without BDAT LAST it queues nothing (RFC 3030 §2)."""
        now = asyncio.get_running_loop().time
        deadline = now() + LONGEST_UPLOAD
        self.note_growth()
        while True:
            try:
                async with asyncio.timeout_at(min(deadline, now() + LONGEST_PAUSE)):
                    await self._ready.wait()
            except TimeoutError:
                raise SmtpError("the upload is too slow to keep a session") from None
            self._ready.clear()
            start, end, last = self._sent, self._content.size, self._verified
            if last:
                await before_last()
            self._sent, self.may_be_queued = end, last
            reply = await smtp.send_content(end - start, self._content.chunks(start, end), last)
            if last or not reply.ok:
                return reply

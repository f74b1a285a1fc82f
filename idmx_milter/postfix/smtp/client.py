"""A small streaming SMTP client for Postfix's own smtpd on a Unix socket."""

import asyncio
import functools
import ssl
from collections.abc import Iterable, Sequence
from pathlib import Path

from idmx_milter.postfix.smtp.link import Reply, SmtpError, SmtpLink

__all__ = [
    "CONTENT_TIMEOUT",
    "PIPELINE_DEPTH",
    "Reply",
    "SmtpError",
    "SmtpSession",
    "wait_for_turn",
]

COMMAND_TIMEOUT = 60
CONTENT_TIMEOUT = 600  # RFC 5321 §4.5.3.2.6
PIPELINE_DEPTH = 100  # so that neither side fills the socket while the other writes


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """The socket's permissions say who the server is, so its certificate is not checked."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


class SmtpSession:
    def __init__(self, link: SmtpLink) -> None:
        self._link = link

    @classmethod
    async def connect(cls, path: Path, preamble: bytes = b"") -> "SmtpSession":
        """Sends `preamble`, and leaves the greeting to be read."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(COMMAND_TIMEOUT):
                transport, link = await loop.create_unix_connection(SmtpLink, str(path))
        except OSError as error:
            raise SmtpError(f"connect to {path}: {error.strerror or 'timed out'}") from None
        transport.write(preamble)
        return cls(link)

    @classmethod
    async def open(cls, path: Path, helo: str) -> "SmtpSession":
        session = await cls.connect(path)
        try:
            greeting = await session.reply()
            if not greeting.ok or not (greeting := await session.command(f"EHLO {helo}")).ok:
                raise SmtpError(f"{path} said: {greeting}")
        except BaseException:
            session.close()
            raise
        return session

    @property
    def is_open(self) -> bool:
        return not self._link.transport.is_closing()

    async def start_tls(self) -> bool:
        """RFC 3207. Returns whether the server agreed; if so, it awaits another EHLO."""
        if not (await self.command("STARTTLS")).ok:
            return False
        try:
            await self._link.start_tls(_tls_context(), COMMAND_TIMEOUT)
        except OSError as error:
            raise SmtpError(f"TLS with Postfix: {error}") from None
        return True

    async def command(self, line: str) -> Reply:
        return (await self.pipeline([line]))[0]

    async def pipeline(self, lines: Sequence[str], depth: int = PIPELINE_DEPTH) -> list[Reply]:
        """RFC 2920. A reply that ends the session also answers the commands after it."""
        replies: list[Reply] = []
        for start in range(0, len(lines), depth):
            group = lines[start : start + depth]
            await self._link.send(_encode(group), COMMAND_TIMEOUT)
            replies += await self._link.replies(len(group), COMMAND_TIMEOUT)
            if replies[-1].ends_session:
                return replies + replies[-1:] * (len(lines) - len(replies))
        return replies

    async def send_content(self, size: int, chunks: Iterable[bytes], last: bool = True) -> Reply:
        """One BDAT (RFC 3030), so that nothing in the content can end the message."""
        lead, sent = b"BDAT %d%s\r\n" % (size, b" LAST" if last else b""), 0
        for chunk in chunks:
            if (sent := sent + len(chunk)) > size:
                break
            await self._link.send(lead + chunk, COMMAND_TIMEOUT)
            lead = b""
        if sent != size:
            self.close()
            raise SmtpError("the content is not of the announced size")
        if lead:
            await self._link.send(lead, COMMAND_TIMEOUT)
        return await self.reply(CONTENT_TIMEOUT)

    async def reply(self, timeout: float = COMMAND_TIMEOUT) -> Reply:
        return (await self._link.replies(1, timeout))[0]

    def quit(self) -> None:
        """Ends the session between transactions, without waiting for the reply."""
        if self.is_open:
            self._link.transport.write(b"QUIT\r\n")
            self._link.transport.close()

    def close(self) -> None:
        self._link.transport.abort()


async def wait_for_turn(sessions: asyncio.Semaphore, longest: float) -> None:
    """Past its process limit, a service's socket soon turns connections away."""
    if not sessions.locked():  # spares a timer
        await sessions.acquire()
        return
    try:
        async with asyncio.timeout(longest):
            await sessions.acquire()
    except TimeoutError:
        raise SmtpError(f"no session with Postfix came free in {longest} s") from None


def _encode(lines: Sequence[str]) -> bytes:
    if "\r" in (text := "".join(lines)) or "\n" in text:
        raise ValueError("an SMTP command cannot hold a line end")
    return "\r\n".join([*lines, ""]).encode(errors="surrogateescape")

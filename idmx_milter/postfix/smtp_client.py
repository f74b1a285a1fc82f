"""A small streaming SMTP client for Postfix's own smtpd on a Unix socket."""

import asyncio
import functools
import re
import ssl
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from idmx_milter.protocol.text import sanitize

COMMAND_TIMEOUT = 60
CONTENT_TIMEOUT = 600  # RFC 5321 §4.5.3.2.6

_REPLY_LINE = re.compile(rb"([2-5][0-9][0-9])(?:([ -])(.*?))?\r?\n", re.DOTALL)
_DSN = re.compile(r"[245]\.[0-9]{1,3}\.[0-9]{1,3}(?= |$)")
_QUEUED_AS = re.compile(r"queued as ([0-9A-Za-z]+)")
PIPELINE_DEPTH = 100  # so that neither side fills the socket while the other writes


class SmtpError(Exception):
    """The session broke. Whatever was under way may or may not have been queued."""


@dataclass(frozen=True, slots=True)
class Reply:
    code: int
    lines: tuple[str, ...]  # sanitize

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


class _ReplyReader(asyncio.StreamReader):
    def set_exception(self, _error: object) -> None:
        """Hanging up on pipelined input resets the connection. The last reply still counts."""
        self.feed_eof()


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """The socket's permissions say who the server is, so its certificate is not checked."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


class SmtpSession:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def connect(cls, path: Path, preamble: bytes = b"") -> "SmtpSession":
        """Sends `preamble`, and leaves the greeting to be read."""
        loop, reader = asyncio.get_running_loop(), _ReplyReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        try:
            async with asyncio.timeout(COMMAND_TIMEOUT):
                transport, _ = await loop.create_unix_connection(lambda: protocol, str(path))
        except OSError as error:
            raise SmtpError(f"connect to {path}: {error.strerror or 'timed out'}") from None
        transport.write(preamble)
        return cls(reader, asyncio.StreamWriter(transport, protocol, reader, loop))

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
        return not self._writer.is_closing() and not self._reader.at_eof()

    async def start_tls(self) -> bool:
        """RFC 3207. Returns whether the server agreed; if so, it awaits another EHLO."""
        if not (await self.command("STARTTLS")).ok:
            return False
        try:
            await self._writer.start_tls(_tls_context(), ssl_handshake_timeout=COMMAND_TIMEOUT)
        except OSError as error:
            raise SmtpError(f"TLS with Postfix: {error}") from None
        return True

    async def command(self, line: str) -> Reply:
        return (await self.pipeline([line]))[0]

    async def pipeline(self, lines: Sequence[str]) -> list[Reply]:
        """RFC 2920. A reply that ends the session also answers the commands after it."""
        replies: list[Reply] = []
        for start in range(0, len(lines), PIPELINE_DEPTH):
            group = lines[start : start + PIPELINE_DEPTH]
            await self._send(_encode(group))
            replies += await self._replies(len(group), COMMAND_TIMEOUT)
            if replies[-1].ends_session:
                return replies + replies[-1:] * (len(lines) - len(replies))
        return replies

    async def transact(self, lines: Sequence[str], content: bytes) -> list[Reply]:
        """A few commands and a small message in one write. The last reply is to the content."""
        await self._send(_encode([*lines, f"BDAT {len(content)} LAST"]) + content)
        replies = await self._replies(len(lines) + 1, CONTENT_TIMEOUT)
        return replies + replies[-1:] * (len(lines) + 1 - len(replies))

    async def send_content(self, size: int, chunks: Iterable[bytes]) -> Reply:
        """One BDAT (RFC 3030), so that nothing in the content can end the message."""
        lead, sent = b"BDAT %d LAST\r\n" % size, 0
        for chunk in chunks:
            if (sent := sent + len(chunk)) > size:
                break
            await self._send(lead + chunk)
            lead = b""
        if sent != size:
            self.close()
            raise SmtpError("the content is not of the announced size")
        if lead:
            await self._send(lead)
        return await self.reply(CONTENT_TIMEOUT)

    async def reply(self, timeout: float = COMMAND_TIMEOUT) -> Reply:
        return (await self._replies(1, timeout))[0]

    def quit(self) -> None:
        """Ends the session between transactions, without waiting for the reply."""
        if not self._writer.is_closing():
            self._writer.write(b"QUIT\r\n")
            self._writer.close()

    def close(self) -> None:
        self._writer.transport.abort()

    async def _send(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise SmtpError("Postfix closed the connection")
        self._writer.write(data)
        if self._writer.transport.get_write_buffer_size():
            try:
                async with asyncio.timeout(COMMAND_TIMEOUT):
                    await self._writer.drain()
            except OSError as error:
                raise SmtpError(f"writing to Postfix: {error.strerror or 'timed out'}") from None

    async def _replies(self, count: int, timeout: float) -> list[Reply]:
        try:
            async with asyncio.timeout(timeout):
                replies = [await self._read_reply()]
                while len(replies) < count and not replies[-1].ends_session:
                    replies.append(await self._read_reply())
                return replies
        except OSError as error:
            raise SmtpError(f"reading from Postfix: {error.strerror or 'timed out'}") from None
        except (EOFError, asyncio.LimitOverrunError):
            raise SmtpError("Postfix closed the connection") from None

    async def _read_reply(self) -> Reply:
        lines = []
        while match := _REPLY_LINE.fullmatch(await self._reader.readuntil(b"\n")):
            lines.append(sanitize((match[3] or b"").decode(errors="replace"), 500))
            if match[2] != b"-":
                return Reply(int(match[1]), tuple(lines))
        raise SmtpError("Postfix sent something that is not an SMTP reply")


def _encode(lines: Sequence[str]) -> bytes:
    if any("\r" in line or "\n" in line for line in lines):
        raise ValueError("an SMTP command cannot hold a line end")
    return "".join(f"{line}\r\n" for line in lines).encode(errors="surrogateescape")

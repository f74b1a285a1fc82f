"""Gives mail back to Postfix through idmx-fallback, and tells that smtpd where it is to go."""

import asyncio
import contextlib
import functools
from collections.abc import Iterable, Sequence

from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.postfix.routing.cache import PostfixRouting
from idmx_milter.postfix.routing.conflicts import fallback_asks_us
from idmx_milter.postfix.routing.sender_routes import fallback_filter
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher
from idmx_milter.postfix.smtp.client import Reply, SmtpError, SmtpSession, wait_for_turn
from idmx_milter.protocol.text import sanitize

_MAX_SESSIONS = 20
_MAX_WAIT = 20  # seconds; less than the transport keeps Postfix waiting


class Fallback:
    def __init__(self, watcher: SnapshotWatcher, routing: PostfixRouting) -> None:
        self._watcher = watcher
        self._routing = routing
        self._turns = functools.cache(asyncio.Semaphore)  # by limit, which Postfix may change

    async def hand_over(self, mail: Mail, recipients: Sequence[Address]) -> list[Reply]:
        """For SMTP. Returns Postfix's last word on each recipient. Raises SmtpError."""
        sender, written = mail.written_sender, [to.written for to in recipients]
        if not fallback_asks_us(self._watcher.snapshot) and await self._filter(sender, written):
            raise SmtpError("it would take the wrong route; run 'postfix-idmx setup'")
        # The HELO name stays with the message, and keeps a requeued copy on SMTP.
        content = mail.content
        return await self._send(
            names.FALLBACK_SMTPD, mail, recipients, content.size, content.chunks()
        )

    async def request_report(self, mail: Mail, recipients: Sequence[Address]) -> list[Reply]:
        """Has Postfix write the report that NOTIFY=SUCCESS asks for.

        It leaves that to a next hop that offers DSN, as the transport must to learn such
        parameters. So the header passes through the queue again, to a socket that offers none.
        """
        head = mail.content.head
        return await self._send(names.RECEIPT_HELO, mail, recipients, len(head), [head])

    async def serve_policy(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Postfix's policy delegation protocol. idmx-fallback asks once for each message."""
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, EOFError):
            while True:
                lines = (
                    (await reader.readuntil(b"\n\n")).decode(errors="surrogateescape").split("\n")
                )
                request = {
                    name: value for name, _, value in (line.partition("=") for line in lines)
                }
                writer.write(f"action={await self._action(request)}\n\n".encode())

    async def _action(self, request: dict[str, str]) -> str:
        if request.get("helo_name") == names.RECEIPT_HELO:
            return f"FILTER {names.TRANSPORT}:unix:{names.RECEIPT_SOCKET}"
        only = request.get("recipient")  # empty if there are several
        try:
            content_filter = await self._filter(request.get("sender", ""), [only] if only else [])
        except (PostfixError, OSError) as error:
            return f"DEFER {sanitize(str(error))}"
        return f"FILTER {content_filter}" if content_filter else "DUNNO"

    async def _filter(self, sender: str, recipients: Sequence[str]) -> str | None:
        postfix = await self._watcher.current()
        return fallback_filter(await self._routing.route_of(sender, recipients, postfix), postfix)

    async def _send(
        self,
        helo: str,
        mail: Mail,
        recipients: Sequence[Address],
        size: int,
        chunks: Iterable[bytes],
    ) -> list[Reply]:
        settings = self._watcher.snapshot.settings
        turns = self._turns(settings.sessions_for(names.FALLBACK_SMTPD, _MAX_SESSIONS))
        await wait_for_turn(turns, _MAX_WAIT)
        try:
            smtpd = settings.queue_directory / "public" / names.FALLBACK_SMTPD
            session = await SmtpSession.open(smtpd, helo=helo)
            return await _transact(session, mail, recipients, size, chunks)
        finally:
            turns.release()


async def _transact(
    session: SmtpSession,
    mail: Mail,
    recipients: Sequence[Address],
    size: int,
    chunks: Iterable[bytes],
) -> list[Reply]:
    try:
        commands = [" ".join([f"MAIL FROM:<{mail.written_sender}>", *mail.parameters])]
        commands += [" ".join([f"RCPT TO:<{to.written}>", *to.parameters]) for to in recipients]
        opened, *replies = await session.pipeline(commands)
        if not opened.ok:
            replies = [opened] * len(recipients)
        if any(reply.ok for reply in replies):
            queued = await session.send_content(size, chunks)
            replies = [queued if reply.ok else reply for reply in replies]
        session.quit()
        return replies
    except BaseException:
        session.close()
        raise

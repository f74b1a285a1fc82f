"""Gives mail back to Postfix through idmx-fallback, and tells that smtpd where it is to go."""

import asyncio
import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from email.utils import getaddresses

from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.postfix.queue import Postqueue, Queued
from idmx_milter.postfix.routing import generic
from idmx_milter.postfix.routing.cache import PostfixRouting
from idmx_milter.postfix.routing.conflicts import fallback_asks_us
from idmx_milter.postfix.routing.sender_routes import fallback_filter
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher
from idmx_milter.postfix.settings.threads import ask_tables
from idmx_milter.postfix.smtp.client import Reply, SmtpError, SmtpSession, wait_for_turn
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.caches import BatchCache

_MAX_SESSIONS = 20
_MAX_WAIT = 20  # seconds; less than the transport keeps Postfix waiting
_UNREWRITTEN_HELO = f"{names.FALLBACK_SMTPD}.generic"  # smtp_generic_maps are yet to act
_ADDRESS_FIELD = re.compile(rb"(?is)(?:[a-z-]*-)?(?:from|sender|to|cc|bcc):(.*)")


class Fallback:
    def __init__(self, watcher: SnapshotWatcher, routing: PostfixRouting, queue: Postqueue) -> None:
        self._queue = queue
        self._queued_senders = BatchCache(self._list_senders, 0)
        self._watcher = watcher
        self._routing = routing
        self._turns = functools.cache(asyncio.Semaphore)  # by limit, which Postfix may change

    async def hand_over(self, mail: Mail, recipients: Sequence[Address]) -> list[Reply]:
        """For SMTP. Returns Postfix's last word on each recipient. Raises SmtpError."""
        sender, written = mail.written_sender, [to.written for to in recipients]
        if not fallback_asks_us(self._watcher.snapshot) and await self._filter(sender, written):
            raise SmtpError("it would take the wrong route; run 'postfix-idmx setup'")
        # The HELO name stays with the message, and keeps a requeued copy on SMTP.
        helo = names.FALLBACK_SMTPD
        if (first := await self._before_generic(mail)) and await self._may_rewrite(mail, written):
            helo, sender = _UNREWRITTEN_HELO, first
        content = mail.content
        return await self._send(helo, sender, mail, recipients, content.size, content.chunks())

    async def request_report(self, mail: Mail, recipients: Sequence[Address]) -> list[Reply]:
        """Has Postfix write the report that NOTIFY=SUCCESS asks for.

        It leaves that to a next hop that offers DSN, as the transport must to learn such
        parameters. So the header passes through the queue again, to a socket that offers none.
        """
        head, sender = mail.content.head, await self._before_generic(mail) or mail.written_sender
        return await self._send(names.RECEIPT_HELO, sender, mail, recipients, len(head), [head])

    async def _before_generic(self, mail: Mail) -> str | None:
        """The sender who is to get Postfix's reports, if the transport was shown another."""
        postfix, shown = self._watcher.snapshot, mail.written_sender
        if not (shown and generic.generic_tables(postfix)):
            return None
        with contextlib.suppress(PostfixError):  # the mail matters more than its reports
            queued = await self._queued_senders.get(mail.identity.queue_id)
            is_its = await ask_tables(lambda: generic.is_rewritten_to(queued, shown, postfix))
            return queued if is_its else None
        return None

    async def _list_senders(self, queue_ids: list[str]) -> dict[str, str]:
        senders = dict.fromkeys(queue_ids, "")

        def note(messages: Iterator[Queued]) -> None:
            senders.update((m.queue_id, m.sender) for m in messages if m.queue_id in senders)

        await self._queue.read(note)
        return senders

    async def _may_rewrite(self, mail: Mail, recipients: Sequence[str]) -> bool:
        """Whether the generic tables, in acting on the sender, would change nothing else again."""
        postfix = self._watcher.snapshot
        if not (fallback_asks_us(postfix) and generic.rewriting_filter(postfix)):
            return False
        fields = filter(None, map(_ADDRESS_FIELD.match, mail.content.fields()))
        values = [" ".join(field[1].decode(errors="replace").split()) for field in fields]
        addresses = {*recipients, *(address for _, address in getaddresses(values) if address)}
        return await ask_tables(lambda: generic.are_left_alone(addresses, postfix))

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
        if request.get("helo_name") == _UNREWRITTEN_HELO:
            rewriting = generic.rewriting_filter(self._watcher.snapshot)
            return f"FILTER {rewriting}" if rewriting else "DEFER the settings have changed"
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
        sender: str,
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
            return await _transact(session, sender, mail, recipients, size, chunks)
        finally:
            turns.release()


async def _transact(
    session: SmtpSession,
    sender: str,
    mail: Mail,
    recipients: Sequence[Address],
    size: int,
    chunks: Iterable[bytes],
) -> list[Reply]:
    try:
        commands = [" ".join([f"MAIL FROM:<{sender}>", *mail.parameters])]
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

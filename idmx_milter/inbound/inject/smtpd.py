"""Hands mail to Postfix through an smtpd, which takes the sender for an outside client."""

import asyncio
import time
from dataclasses import dataclass

from idmx_milter.inbound.inject.clients import Client, Clients
from idmx_milter.inbound.inject.injection import Arrival, Unavailable
from idmx_milter.postfix import names
from idmx_milter.postfix.settings import Settings
from idmx_milter.postfix.smtp_client import Reply, SmtpError, SmtpSession
from idmx_milter.protocol.domain import Domain

MAX_SESSIONS = 20
MAX_WAIT = 30
# An smtpd keeps its settings, tables and milters for as long as a session lasts. A second
# saves nearly all the cost of connecting, and lets `postfix reload` take effect.
SESSION_LIFETIME = 1

_CLIENT_REFUSED = 554  # in place of the greeting, when a milter refuses the connection
_CUT_SHORT = Reply(451, ("4.7.0 The session ended over another recipient",))


@dataclass(eq=False)
class _Link:
    session: SmtpSession
    retires: float
    speaks_for: tuple[Client, Domain] | None = None
    reusable: bool = False
    content_sent: bool = False


class SmtpdInjector:
    relay = names.INBOUND_SMTPD

    def __init__(self, settings: Settings, clients: Clients) -> None:
        self._clients = clients
        self._path = settings.queue_directory / "public" / names.INBOUND_SMTPD
        self._hostname = settings["myhostname"]
        smtpd = settings.service(names.INBOUND_SMTPD)
        self._utf8 = settings.seen_by(smtpd).enabled("smtputf8_enable")
        limit = smtpd.fields[6] if smtpd else "-"
        processes = int(settings["default_process_limit"] if limit == "-" else limit)
        self._turns = asyncio.Semaphore(min(processes or MAX_SESSIONS, MAX_SESSIONS))
        self._idle: list[_Link] = []

    async def inject(self, arrival: Arrival) -> list[Reply]:
        return await self._run(arrival, with_content=True)

    async def check(self, arrival: Arrival) -> list[Reply]:
        """Postfix's verdict on each recipient. Nothing is delivered."""
        return await self._run(arrival, with_content=False)

    async def _run(self, arrival: Arrival, with_content: bool) -> list[Reply]:
        try:
            async with asyncio.timeout(MAX_WAIT):
                await self._turns.acquire()
        except TimeoutError:
            raise Unavailable(f"no session with Postfix came free in {MAX_WAIT} s") from None
        try:
            if self._idle:
                link = self._idle.pop()
                try:
                    return await self._use(link, arrival, with_content)
                except SmtpError:
                    if link.content_sent:  # it may be queued, so it is not sent again
                        raise
            return await self._use(await self._connect(), arrival, with_content)
        except SmtpError as error:
            raise Unavailable(error) from None
        finally:
            self._turns.release()

    async def _connect(self) -> _Link:
        session = await SmtpSession.open(self._path, self._hostname)
        link = _Link(session, time.monotonic() + SESSION_LIFETIME)
        asyncio.get_running_loop().call_later(SESSION_LIFETIME, self._retire, link)
        return link

    def _retire(self, link: _Link) -> None:
        link.retires = 0
        if link in self._idle:
            self._idle.remove(link)
            link.session.quit()

    async def _use(self, link: _Link, arrival: Arrival, with_content: bool) -> list[Reply]:
        link.reusable = link.content_sent = False
        try:
            replies = await self._transact(link, arrival, with_content)
        except BaseException:
            link.session.close()
            raise
        if link.reusable and time.monotonic() < link.retires:
            self._idle.append(link)
        else:
            link.session.quit()
        return replies

    async def _transact(self, link: _Link, arrival: Arrival, with_content: bool) -> list[Reply]:
        """Only a session that ends in success is used again; a refusal may leave state behind."""
        count = len(arrival.recipients)
        if refusal := await _introduce(link, await self._clients.get(arrival.address), arrival):
            return [refusal] * count
        commands = [self._mail(arrival), *(f"RCPT TO:<{to}>" for to in arrival.recipients)]
        mail, *replies = await link.session.pipeline(commands)
        if not _verdict(mail).ok:
            return [mail] * count
        if last := next((reply for reply in replies if reply.ends_session), None):
            refused = replies[: replies.index(_verdict(last)) + 1]
            cut = [_CUT_SHORT if reply.ok else reply for reply in refused]
            return cut + [_CUT_SHORT] * (count - len(cut))
        if not with_content or not any(reply.ok for reply in replies):
            return replies
        link.content_sent = True
        content = arrival.content
        final = _verdict(await link.session.send_content(content.size, content.chunks()))
        link.reusable = final.ok
        return [final if reply.ok else reply for reply in replies]

    def _mail(self, arrival: Arrival) -> str:
        command = f"MAIL FROM:<{arrival.sender or ''}> SIZE={arrival.content.size}"
        if arrival.eight_bit:
            command += " BODY=8BITMIME"
        # Not for 8-bit headers alone: it would make Postfix bounce at a next hop that lacks it.
        mailboxes = filter(None, (arrival.sender, *arrival.recipients))
        if self._utf8 and not all(mailbox.local.isascii() for mailbox in mailboxes):
            command += " SMTPUTF8"
        return command


async def _introduce(link: _Link, client: Client, arrival: Arrival) -> Reply | None:
    """Makes the session the sender's. Returns the reply if Postfix refuses that client."""
    identity = client, arrival.signing_domain
    if link.speaks_for == identity:
        return None
    greeting = await link.session.command(client.xclient)
    if greeting.code == _CLIENT_REFUSED:
        return greeting
    if greeting.code != 220:  # the mail would pass as coming from this host
        raise SmtpError(f"XCLIENT failed: {greeting}")
    hello = _verdict(await link.session.command(f"EHLO {arrival.signing_domain}"))
    link.speaks_for = identity
    return None if hello.ok else hello


def _verdict(reply: Reply) -> Reply:
    """A 421 that is not about policy is Postfix going away, and says nothing of the message."""
    if reply.code == 421 and not reply.dsn.startswith("4.7."):
        raise SmtpError(f"Postfix said: {reply}")
    return reply

"""Sessions with Postfix, each in the name of one client."""

import asyncio
import weakref
from dataclasses import dataclass

from idmx_milter.inbound.inject.clients import Client
from idmx_milter.inbound.inject.entrance import entrance, minds_tls
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.postfix.smtp.client import Reply, SmtpError, SmtpSession, wait_for_turn

MAX_SESSIONS = 40
MAX_WAIT = 30
# An smtpd keeps its settings, tables and milters for as long as a session lasts. So that
# `postfix reload` takes effect, it lasts one term, or a few while it is in steady use.
TERM = 1  # seconds
MOST_TERMS = 5
STEADY_USE = 3  # messages in a term


@dataclass(eq=False)
class ClientSession:
    smtp: SmtpSession
    client: Client
    share: asyncio.Semaphore
    introduction: Reply  # to the last EHLO, or the greeting that refused the client
    retired: bool = False
    messages: int = 0  # in this term

    @property
    def pipelines(self) -> bool:
        """smtpd does. postscreen, which answers only to refuse, does not."""
        return "PIPELINING" in self.introduction.lines


class Sessions:
    """One source gets half of them, since its own slow DNS can keep each one waiting."""

    def __init__(self, settings: Settings, smtpd: str) -> None:
        service = entrance(settings, smtpd)
        self._path = settings.queue_directory / "public" / (service.name if service else smtpd)
        self._uses_tls = minds_tls(settings)
        self._limit = settings.sessions_for(smtpd, MAX_SESSIONS)
        self._turns = asyncio.Semaphore(self._limit)
        self._shares = weakref.WeakValueDictionary[str, asyncio.Semaphore]()
        self._idle: list[ClientSession] = []  # the longest idle first
        self._busy = 0

    @property
    def plentiful(self) -> bool:
        """Whether one can be spared to wait for an upload."""
        return self._busy < self._limit // 4

    async def take(self, client: Client, source: str) -> ClientSession:
        """To be given back. Raises SmtpError."""
        if (share := self._shares.get(source)) is None:
            share = self._shares[source] = asyncio.Semaphore((self._limit + 1) // 2)
        await wait_for_turn(share, MAX_WAIT)
        try:
            await wait_for_turn(self._turns, MAX_WAIT)
        except BaseException:
            share.release()
            raise
        self._busy += 1
        try:
            return self._idle_session(client, share) or await self._open(client, share)
        except BaseException:
            self._release(share)
            raise

    def give_back(self, session: ClientSession, reusable: bool) -> None:
        if reusable and not session.retired:
            session.messages += 1
            self._idle.append(session)
        else:
            session.smtp.quit()
        self._release(session.share)

    def _release(self, share: asyncio.Semaphore) -> None:
        self._busy -= 1
        self._turns.release()
        share.release()

    def _idle_session(self, client: Client, share: asyncio.Semaphore) -> ClientSession | None:
        for session in reversed(self._idle):
            if session.share is share and session.client == client and session.smtp.is_open:
                self._idle.remove(session)
                return session
        return None

    async def _open(self, client: Client, share: asyncio.Semaphore) -> ClientSession:
        if self._busy + len(self._idle) > self._limit:  # an idle session occupies an smtpd too
            self._retire(self._idle[0])
        smtp = await SmtpSession.connect(self._path, client.proxy_line)
        try:
            introduction = await _introduce(smtp, client, self._uses_tls)
        except BaseException:
            smtp.close()
            raise
        session = ClientSession(smtp, client, share, introduction)
        asyncio.get_running_loop().call_later(TERM, self._end_term, session, 1)
        return session

    def _end_term(self, session: ClientSession, term: int) -> None:
        if session.messages < STEADY_USE or term == MOST_TERMS:
            self._retire(session)
        else:
            session.messages = 0
            asyncio.get_running_loop().call_later(TERM, self._end_term, session, term + 1)

    def _retire(self, session: ClientSession) -> None:
        session.retired = True
        if session in self._idle:
            self._idle.remove(session)
            session.smtp.quit()


async def _introduce(smtp: SmtpSession, client: Client, with_tls: bool) -> Reply:
    hello = f"EHLO {client.helo}"
    if (reply := await smtp.reply()).ok:
        reply = await smtp.command(hello)
    # "Command not recognized" or "protocol synchronization": no verdict on the client.
    if reply.code in (500, 502) or (reply.code, reply.dsn) == (554, "5.5.0"):
        raise SmtpError(f"Postfix did not expect a PROXY line; reload it. It said: {reply}")
    if with_tls and "STARTTLS" in reply.lines and await smtp.start_tls():
        reply = await smtp.command(hello)
    return reply

"""Hands mail to Postfix through an smtpd, which takes the sender for an outside client."""

import re

from idmx_milter.inbound.inject.clients import Clients
from idmx_milter.inbound.inject.entrance import entrance_problem
from idmx_milter.inbound.inject.injection import Arrival, Unavailable, is_over_the_rate
from idmx_milter.inbound.inject.result_keeper import ResultKeeper
from idmx_milter.inbound.inject.sessions import ClientSession, Sessions
from idmx_milter.inbound.refusal import Code, Refusal
from idmx_milter.inbound.request import source_of
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.syntax import seconds
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.postfix.smtp.client import PIPELINE_DEPTH, Reply, SmtpError
from idmx_milter.protocol.trace import TraceStyle

_CUT_SHORT = Reply(451, ("4.7.0 The session ended over another recipient",))
_NAME_IN_DOUBT = Reply(450, ("4.7.1 The HELO name that was assumed for your host is refused",))
# As Postfix and policy services say it, but not as part of an address or a host name.
_ABOUT_HELO = re.compile(r"(?<![^ =(])(HELO|EHLO)(?![^ ;:,)/])", re.IGNORECASE)
# RFC 3463: a fault of the mail system, its disk is full, its configuration is wrong
_SYSTEM_FAULTS = ("4.3.0", "4.3.1", "4.3.5")
_RATE_LIMITS = ("smtpd_client_message_rate_limit", "smtpd_client_recipient_rate_limit")
# For a milter that is down, and for one that gives up without a reason.
_MILTER_FAILED = "4.7.1 Service unavailable - try again later"


class SmtpdInjector:
    relay = names.INBOUND_SMTPD

    def __init__(
        self, settings: Settings, clients: Clients, sessions: Sessions, keeper: ResultKeeper
    ) -> None:
        self._keeper = keeper
        self._clients = clients
        self._sessions = sessions
        self._problem = entrance_problem(settings)
        smtpd = settings.seen_by(settings.service(names.INBOUND_SMTPD))
        filtered = smtpd["smtpd_proxy_filter"] or smtpd["content_filter"]
        secret = smtpd[names.RESULTS_SECRET] if filtered else ""
        self.trace_style = TraceStyle(
            is_last_hop=False, myhostname=settings["myhostname"], secret=secret
        )
        # A proxy filter has few processes to spare, and a second try would count against a rate.
        limited = any(smtpd[name] not in ("", "0") for name in _RATE_LIMITS)
        self.takes_inflow = not (smtpd["smtpd_proxy_filter"] or limited)
        self._utf8 = smtpd.enabled("smtputf8_enable")
        self._rate_period = seconds(settings["anvil_rate_time_unit"], "s")

    async def inject(self, arrival: Arrival) -> list[Reply]:
        with self._keeper.watching(arrival.content):
            return await self._run(arrival, with_content=True)

    async def check(self, arrival: Arrival) -> list[Reply]:
        """Postfix's verdict on each recipient. Nothing is delivered."""
        return await self._run(arrival, with_content=False)

    async def _run(self, arrival: Arrival, with_content: bool) -> list[Reply]:
        if self._problem:
            raise Unavailable(f"{self._problem}; run 'postfix-idmx setup'")
        client = await self._clients.get((arrival.address, arrival.signing_domain))
        if arrival.inflow and not self._sessions.plentiful:
            raise Unavailable("no session can be spared")
        queued = False
        try:
            session = await self._sessions.take(client, source_of(arrival.address))
            try:
                replies = await self._transact(session, arrival, with_content)
                queued = with_content and any(reply.ok for reply in replies)
            except BaseException:
                session.smtp.close()
                raise
            finally:  # a refusal may leave state behind
                self._sessions.give_back(session, reusable=queued)
        except SmtpError as error:
            raise Unavailable(error) from None
        return _without_helo_refusals(replies)

    async def _transact(
        self, session: ClientSession, arrival: Arrival, with_content: bool
    ) -> list[Reply]:
        smtp, content, count = session.smtp, arrival.content, len(arrival.recipients)
        if not session.introduction.ok:
            return [self._on_the_whole(session.introduction)] * count
        commands = [self._mail(arrival), *(f"RCPT TO:<{to}>" for to in arrival.recipients)]
        final = None
        # Postfix skips a BDAT that has no recipients. Only a large message is worth the wait.
        small = content.in_memory and len(commands) <= PIPELINE_DEPTH
        if with_content and small and session.pipelines:
            mail, *replies, final = await smtp.transact(commands, b"".join(content.chunks()))
        else:
            depth = PIPELINE_DEPTH if session.pipelines else 1
            mail, *replies = await smtp.pipeline(commands, depth)
        if not mail.ok:
            return [self._on_the_whole(mail)] * count
        replies = _on_each(replies)
        if not with_content or not any(reply.ok for reply in replies):
            return replies
        if arrival.inflow:
            final = await arrival.inflow.send(smtp)
        final = self._on_the_whole(final or await smtp.send_content(content.size, content.chunks()))
        return [final if reply.ok else reply for reply in replies]

    def _mail(self, arrival: Arrival) -> str:
        size = arrival.inflow.expected_size if arrival.inflow else arrival.content.size
        command = f"MAIL FROM:<{arrival.sender or ''}> SIZE={size}"
        if arrival.eight_bit:
            command += " BODY=8BITMIME"
        # Not for 8-bit headers alone: it would make Postfix bounce at a next hop that lacks it.
        mailboxes = filter(None, (arrival.sender, *arrival.recipients))
        if self._utf8 and not all(mailbox.local.isascii() for mailbox in mailboxes):
            command += " SMTPUTF8"
        return command

    def _on_the_whole(self, reply: Reply) -> Reply:
        """A reply about the client or the message, unless it fails the request (delivery §5.1)."""
        if reply.ok:
            return reply
        if _is_fault(reply) or reply.lines[0] == _MILTER_FAILED:
            raise Unavailable(f"Postfix said: {reply}")
        if is_over_the_rate(reply):
            raise Refusal(Code.TOO_MANY_MESSAGES, reply, retry_after=self._rate_period)
        return reply


def _on_each(replies: list[Reply]) -> list[Reply]:
    """The replies to RCPT, unless a fault of this host is all that keeps the message out."""
    if last := next((reply for reply in replies if reply.ends_session), None):
        cut = [_CUT_SHORT if reply.ok else reply for reply in replies[: replies.index(last) + 1]]
        replies = cut + [_CUT_SHORT] * (len(replies) - len(cut))
    undecided = [reply for reply in replies if reply.code < 500 and reply is not _CUT_SHORT]
    if undecided and all(map(_is_fault, undecided)):
        raise Unavailable(f"Postfix said: {undecided[0]}")
    return replies


def _without_helo_refusals(replies: list[Reply]) -> list[Reply]:
    """The name was our guess. A 503 leads the sender to SMTP, where it gives its own."""
    refusals = [reply for reply in replies if not reply.ok and _ABOUT_HELO.search(str(reply))]
    if refusals and not any(reply.ok for reply in replies):
        detail = f"the HELO name assumed for your host is refused: {refusals[0]}"
        raise Refusal(Code.HELO_REFUSED, detail, retry_after=60)
    return [_NAME_IN_DOUBT if reply in refusals else reply for reply in replies]


def _is_fault(reply: Reply) -> bool:
    """A 421 that is not about policy is Postfix going away."""
    return reply.dsn in _SYSTEM_FAULTS or (reply.code == 421 and not reply.dsn.startswith("4.7."))

"""One SMTP transaction with one of our smtpds, and what Postfix said at which stage."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from idmx_milter.inbound.inject.clients import Client
from idmx_milter.inbound.inject.entrance import has_their_milters
from idmx_milter.inbound.inject.injection import (
    Arrival,
    Unavailable,
    is_over_the_rate,
    is_relay_denied,
    is_unknown_user,
)
from idmx_milter.inbound.inject.restrictions import (
    DATA,
    END_OF_DATA,
    may_refuse,
    restriction_lists,
)
from idmx_milter.inbound.inject.sessions import ClientSession, Sessions
from idmx_milter.inbound.inject.turns import LONGEST_FILTERED_TURN, LONGEST_TURN
from idmx_milter.inbound.refusal import Code, Refusal
from idmx_milter.inbound.request import source_of
from idmx_milter.postfix.settings.syntax import seconds
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.postfix.smtp.client import PIPELINE_DEPTH, Reply, SmtpError, SmtpSession
from idmx_milter.protocol.domain import Domain, spellings
from idmx_milter.protocol.mailbox import Mailbox

_CUT_SHORT = Reply(451, ("4.7.0 The session ended over another recipient",))
# RFC 3463: a fault of the mail system, its disk is full, its configuration is wrong
_SYSTEM_FAULTS = ("4.3.0", "4.3.1", "4.3.5")
# For a milter that is down, or gives up without a reason. Greylisting has the same codes.
_MILTER_FAILED = "4.7.1 Service unavailable - try again later"


class Stage(enum.Enum):
    CONNECTION = enum.auto()  # postscreen's refusal, or smtpd's greeting
    ENVELOPE = enum.auto()
    CONTENT = enum.auto()


@dataclass(frozen=True, slots=True)
class Answer:
    recipient: Mailbox  # as Postfix spells it
    stage: Stage
    reply: Reply


class Smtpd:
    def __init__(self, settings: Settings, name: str) -> None:
        self._sessions = Sessions(settings, name)
        smtpd = settings.seen_by(settings.service(name))
        filtered = smtpd["smtpd_proxy_filter"] or has_their_milters(smtpd)
        self._longest_turn = LONGEST_FILTERED_TURN if filtered else LONGEST_TURN
        self._utf8 = smtpd.enabled("smtputf8_enable")
        self._rate_period = seconds(settings["anvil_rate_time_unit"], "s")
        lists = restriction_lists(smtpd)
        self._has_data_rules = may_refuse(lists[DATA])
        self.has_late_rules = may_refuse(lists[DATA] + lists[END_OF_DATA])

    async def offer(
        self, arrival: Arrival, client: Client, with_content: bool, try_data: bool = False
    ) -> list[Answer]:
        """One answer for each recipient. Raises as `Injector.inject` does."""
        if with_content and arrival.inflow and not self._sessions.plentiful:
            raise Unavailable("no session can be spared")
        queued, goes_on = False, with_content or (try_data and self._has_data_rules)
        try:
            session = await self._sessions.take(client, source_of(arrival.address))
            try:
                answers = await self._spelled_envelope(session, arrival)
                if goes_on and any(answer.reply.ok for answer in answers):
                    smtp = session.smtp
                    final = await (self._content(smtp, arrival) if with_content else _data(smtp))
                    self._check_whole(final)
                    queued = with_content and final.ok
                    answers = [
                        Answer(a.recipient, Stage.CONTENT, final) if a.reply.ok else a
                        for a in answers
                    ]
            except BaseException:
                session.smtp.close()
                raise
            finally:  # a refusal may leave state behind
                self._sessions.give_back(session, reusable=queued)
        except SmtpError as error:
            raise Unavailable(error) from None
        return answers

    async def _spelled_envelope(self, session: ClientSession, arrival: Arrival) -> list[Answer]:
        """IDMX carries A-labels. Postfix does not take them for the U-labels in its tables."""
        first = await self._envelope(session, arrival)
        *_, domain = spellings(arrival.recipients[0].domain)
        if domain.isascii() or not self._utf8 or not any(map(_is_unknown, first)):
            return first

        async def again(recipients: Iterable[Mailbox]) -> list[Answer]:
            await session.smtp.command("RSET")
            return await self._envelope(session, replace(arrival, recipients=tuple(recipients)))

        second = await again(
            replace(a.recipient, domain=Domain(domain)) if _is_unknown(a) else a.recipient
            for a in first
        )
        if 0 < sum(a.reply.ok for a in first) == sum(b.reply.ok for b in second):
            return await again(arrival.recipients)  # without SMTPUTF8, which nobody needs
        return [a if is_relay_denied(b.reply) else b for a, b in zip(first, second, strict=True)]

    async def _envelope(self, session: ClientSession, arrival: Arrival) -> list[Answer]:
        recipients = arrival.recipients
        stage, opening = Stage.CONNECTION, session.introduction
        if opening.ok:
            commands = [self._mail(arrival), *(f"RCPT TO:<{to}>" for to in recipients)]
            depth = PIPELINE_DEPTH if session.pipelines else 1
            opening, *replies = await session.smtp.pipeline(commands, depth)
            if session.pipelines or not opening.ok:  # postscreen refuses only at RCPT
                stage = Stage.ENVELOPE
        if not opening.ok:
            self._check_whole(opening)
            if opening.code < 500:  # as from a milter that is down; no recipient has been judged
                raise Unavailable(f"Postfix said: {opening}")
            return [Answer(to, stage, opening) for to in recipients]
        return [Answer(to, stage, r) for to, r in zip(recipients, _on_each(replies), strict=True)]

    async def _content(self, smtp: SmtpSession, arrival: Arrival) -> Reply:
        async def take_turn() -> None:
            await arrival.turn.take(self._longest_turn)

        if arrival.inflow:
            return await arrival.inflow.send(smtp, take_turn)
        await take_turn()
        return await smtp.send_content(arrival.content.size, arrival.content.chunks())

    def _mail(self, arrival: Arrival) -> str:
        size = arrival.inflow.expected_size if arrival.inflow else arrival.content.size
        command = f"MAIL FROM:<{arrival.sender or ''}> SIZE={size}"
        if arrival.eight_bit:
            command += " BODY=8BITMIME"
        # Not for 8-bit headers alone: it would make Postfix bounce at a next hop that lacks it.
        mailboxes = filter(None, (arrival.sender, *arrival.recipients))
        if self._utf8 and not all(str(mailbox).isascii() for mailbox in mailboxes):
            command += " SMTPUTF8"
        return command

    def _check_whole(self, reply: Reply) -> None:
        """A reply about the client or the message may fail the request (delivery §5.1)."""
        if _is_fault(reply):
            raise Unavailable(f"Postfix said: {reply}")
        if is_over_the_rate(reply):
            raise Refusal(Code.TOO_MANY_MESSAGES, reply, retry_after=self._rate_period)


async def _data(smtp: SmtpSession) -> Reply:
    """The verdict of the data restrictions. Hanging up makes Postfix drop the transaction."""
    reply = await smtp.command("DATA")
    smtp.close()
    return replace(reply, code=250) if reply.code == 354 else reply


def _is_unknown(answer: Answer) -> bool:
    return is_relay_denied(answer.reply) or is_unknown_user(answer.reply)


def _on_each(replies: Sequence[Reply]) -> Sequence[Reply]:
    """The replies to RCPT, unless a fault of this host is all that keeps the message out."""
    if last := next((reply for reply in replies if reply.ends_session), None):
        cut = [_CUT_SHORT if reply.ok else reply for reply in replies[: replies.index(last) + 1]]
        replies = cut + [_CUT_SHORT] * (len(replies) - len(cut))
    undecided = [reply for reply in replies if reply.code < 500 and reply is not _CUT_SHORT]
    if undecided and all(map(_is_fault, undecided)):
        raise Unavailable(f"Postfix said: {undecided[0]}")
    return replies


def _is_fault(reply: Reply) -> bool:
    """A 421 that is not about policy is Postfix going away. A footer may follow the text."""
    return (
        reply.dsn in _SYSTEM_FAULTS
        or (reply.code == 421 and not reply.dsn.startswith("4.7."))
        or reply.lines[0].startswith(_MILTER_FAILED)
    )

"""Which refusals may be owed to the HELO name, which was only our guess.

Policy services and milters need not say why they refuse, so they are asked again.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from idmx_milter.inbound.inject.clients import Client
from idmx_milter.inbound.inject.entrance import has_their_milters
from idmx_milter.inbound.inject.injection import (
    Arrival,
    Unavailable,
    is_over_the_rate,
    is_relay_denied,
    verdict,
)
from idmx_milter.inbound.inject.restrictions import policy_services
from idmx_milter.inbound.inject.transaction import Answer, Smtpd, Stage
from idmx_milter.inbound.refusal import Code, Refusal
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.postfix.smtp.client import Reply

# As Postfix and policy services say it, but not as part of an address or a host name.
_ABOUT_HELO = re.compile(r"(?<![^ =(])(HELO|EHLO)(?![^ ;:,)/])", re.IGNORECASE)
_AT_RECIPIENT = ">: Recipient address rejected: "


class HeloInquiry:
    def __init__(self, smtpd: Settings) -> None:
        self._has_policy = bool(policy_services(smtpd))
        self._has_milters = has_their_milters(smtpd)

    async def suspects(
        self, smtpd: Smtpd, arrival: Arrival, client: Client, answers: Sequence[Answer]
    ) -> list[Answer]:
        if named := [answer for answer in answers if _names_helo(answer.reply)]:
            return named
        refused = [answer for answer in answers if _is_by_a_rule(answer)]
        if not refused or not (self._has_policy or self._has_milters):
            return []
        literal = f"[IPv6:{client.address}]" if ":" in client.address else f"[{client.address}]"

        async def passing(asked: list[Answer], helo: str) -> list[Answer]:
            same = replace(arrival, recipients=tuple(answer.recipient for answer in asked))
            anew = await smtpd.offer(same, replace(client, helo=helo), with_content=False)
            return [a for a, b in zip(asked, anew, strict=True) if _is_better(b.reply, a.reply)]

        try:
            if passed := await passing(refused, literal):
                anyway = await passing(passed, client.helo)  # as when greylisting has just ended
                return [answer for answer in passed if answer not in anyway]
            for_good = [a for a in refused if a.reply.code >= 500 and _reason(a.reply)]
            if self._has_policy and len(for_good) == len(answers):
                # It may want a name that we cannot guess, if it refuses any envelope alike.
                postmaster = replace(refused[0].recipient, local="postmaster")
                neutral = replace(arrival, sender=None, recipients=(postmaster,))
                [other] = await smtpd.offer(neutral, client, with_content=False)
                return [a for a in refused if _reason(a.reply) == _reason(other.reply)]
        except (Unavailable, Refusal):
            pass  # Postfix may have the message for other recipients, so the request stands
        return []


def _names_helo(reply: Reply) -> bool:
    return not reply.ok and bool(_ABOUT_HELO.search(reply.lines[0]))


def _is_by_a_rule(answer: Answer) -> bool:
    reply = answer.reply
    return (
        answer.stage is Stage.ENVELOPE
        and (verdict(reply)[1] is Code.POLICY_REJECTED or reply.dsn == "4.7.1")
        and not (is_relay_denied(reply) or is_over_the_rate(reply))
    )


def _is_better(new: Reply, old: Reply) -> bool:
    """What gets past a refusal may be greylisted next."""
    return new.code // 100 < old.code // 100 and not (_names_helo(new) or is_over_the_rate(new))


def _reason(reply: Reply) -> str:
    return reply.lines[0].partition(_AT_RECIPIENT)[2]

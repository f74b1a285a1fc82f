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
        same = replace(arrival, recipients=tuple(answer.recipient for answer in refused))
        literal = f"[IPv6:{client.address}]" if ":" in client.address else f"[{client.address}]"
        try:
            renamed = await smtpd.offer(same, replace(client, helo=literal), with_content=False)
            if passed := [a for a, b in zip(refused, renamed, strict=True) if _got_by(b.reply)]:
                return passed
            if self._has_policy and len(refused) == len(answers) and _reason(refused[0].reply):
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
    return (
        answer.stage is Stage.ENVELOPE
        and verdict(answer.reply)[1] is Code.POLICY_REJECTED
        and not is_relay_denied(answer.reply)
    )


def _got_by(reply: Reply) -> bool:
    """It may have been greylisted next."""
    return reply.code < 500 and not (_names_helo(reply) or is_over_the_rate(reply))


def _reason(reply: Reply) -> str:
    return reply.lines[0].partition(_AT_RECIPIENT)[2]

"""Chooses the copy of port 25 that judges a message, and tells its verdicts from our guesses."""

from collections.abc import Sequence
from dataclasses import replace

from idmx_milter.config.model import Inbound
from idmx_milter.inbound.inject import copies, restrictions
from idmx_milter.inbound.inject.clients import Client, Origin, Origins
from idmx_milter.inbound.inject.entrance import entrance_problem
from idmx_milter.inbound.inject.helo import HeloInquiry
from idmx_milter.inbound.inject.injection import Arrival, Unavailable, is_relay_denied, verdict
from idmx_milter.inbound.inject.port_25 import closure
from idmx_milter.inbound.inject.restrictions import END_OF_DATA, Lists
from idmx_milter.inbound.inject.transaction import Answer, Smtpd, Stage
from idmx_milter.inbound.refusal import Code, Refusal
from idmx_milter.inbound.senders import is_listed
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.postfix.smtp.client import Reply

_DOUBTS = {
    Code.HELO_REFUSED: "the HELO name assumed for your host is refused",
    Code.VERDICT_IN_DOUBT: "this server cannot now judge your host as it should",
}


def judging_problem(postfix: Postfix, settings: Settings) -> str | None:
    """Why the bridge takes no mail, if it takes none."""
    if parameter := closure(settings):
        return f"{parameter} closes port 25, and so the bridge"
    problem = entrance_problem(postfix, settings)
    return problem and f"{problem}; run 'postfix-idmx setup'"


def trust_problem(postfix: Postfix, settings: Settings, inbound: Inbound) -> str | None:
    """Why trusted domains are judged like all others, if they are."""
    lists = copies.trusted_lists(settings, inbound.trust_skips) if inbound.trust else None
    problem = entrance_problem(postfix, settings, copies.TRUSTED_SMTPD, lists) if lists else None
    return problem and f"inbound.trust is not in force: {problem}; run 'postfix-idmx setup'"


def insiders_problem(postfix: Postfix, settings: Settings) -> str | None:
    """How a copy for hosts in mynetworks has aged, if one has."""
    wanted = {copies.TRIAL_SMTPD: None, copies.OWN_SMTPD: copies.own_lists(settings)}
    present = filter(settings.service, wanted)
    problems = (entrance_problem(postfix, settings, name, wanted[name]) for name in present)
    return next(filter(None, problems), None)


class Judge:
    def __init__(self, postfix: Postfix, settings: Settings, inbound: Inbound) -> None:
        def if_true(name: str, lists: Lists | None) -> Smtpd | None:
            aged = entrance_problem(postfix, settings, name, lists)
            return None if aged else Smtpd(settings, name)

        self._problem = judging_problem(postfix, settings)
        self._origins = Origins(postfix, settings)
        usual = settings.seen_by(settings.service(names.INBOUND_SMTPD))
        self._helo = HeloInquiry(usual)
        rules = restrictions.restriction_lists(usual)
        self._judges_host_last = restrictions.judges_host(rules, END_OF_DATA)
        self._hides_relay_denial = restrictions.hides_relay_denial(rules)
        self._usual = Smtpd(settings, names.INBOUND_SMTPD)
        self._trial = if_true(copies.TRIAL_SMTPD, None)
        self._own = if_true(copies.OWN_SMTPD, copies.own_lists(settings))
        lists = copies.trusted_lists(settings, inbound.trust_skips)
        self._trusted = if_true(copies.TRUSTED_SMTPD, lists) if lists else self._usual
        self._never_relaying = {self._trusted, self._own} - {self._usual, None}
        self._trust = inbound.trust

    async def check(self, arrival: Arrival) -> list[Reply]:
        return [answer.reply for answer in await self.offer(arrival, with_content=False)]

    async def offer(self, arrival: Arrival, with_content: bool) -> list[Answer]:
        if self._problem:
            raise Unavailable(self._problem)
        origin = await self._origins.get((arrival.address, arrival.signing_domain))
        if is_listed(arrival.signing_domain, self._trust) and not origin.is_own:
            client = origin.stand_in if origin.is_inside else origin.client
            return await self._ask(self._trusted, arrival, client, with_content)
        if origin.is_inside:
            return await self._ask_twice(arrival, origin, with_content)
        return await self._ask(self._usual, arrival, origin.client, with_content)

    async def _ask_twice(
        self, arrival: Arrival, origin: Origin, with_content: bool
    ) -> list[Answer]:
        """The true address is judged without the message, which then comes from the stand-in."""
        trial, taker = (self._trial, self._own) if origin.is_own else (self._usual, None)
        answers = await self._ask(trial, arrival, origin.client, False, try_data=with_content)
        if not (passed := tuple(answer.recipient for answer in answers if answer.reply.ok)):
            return answers
        if with_content and self._judges_host_last:
            detail = f"{_DOUBTS[Code.VERDICT_IN_DOUBT]}: {END_OF_DATA} would not see its address"
            raise Refusal(Code.VERDICT_IN_DOUBT, detail, retry_after=60)
        rest = replace(arrival, recipients=passed)
        taken = iter(await self._ask(taker, rest, origin.stand_in, with_content))
        return [next(taken) if answer.reply.ok else answer for answer in answers]

    async def _ask(
        self,
        smtpd: Smtpd | None,
        arrival: Arrival,
        client: Client,
        with_content: bool,
        try_data: bool = False,
    ) -> list[Answer]:
        """Without the right smtpd, the usual one may accept, but its rules are too strict."""
        asked = smtpd or self._usual
        answers = await asked.offer(arrival, client, with_content, try_data)
        if all(answer.reply.ok for answer in answers):
            return answers
        if smtpd in self._never_relaying and all(is_relay_denied(a.reply) for a in answers):
            # A table, or permit_mx_backup, may open a domain to all that no list of domains has.
            usual = await self._usual.offer(arrival, client, with_content)
            return usual if any(answer.reply.ok for answer in usual) else answers
        if self._hides_relay_denial and self._own and all(map(_is_barred, answers)):
            relaying = await self._own.offer(arrival, client, with_content=False)
            if all(is_relay_denied(answer.reply) for answer in relaying):
                return relaying
        if not smtpd or smtpd is self._own:
            suspects = [a for a in answers if _may_be_the_host(a, asked)]
            return _in_doubt(answers, suspects, Code.VERDICT_IN_DOUBT)
        suspects = await self._helo.suspects(smtpd, arrival, client, answers)
        return _in_doubt(answers, suspects, Code.HELO_REFUSED)


def _is_barred(answer: Answer) -> bool:
    return answer.stage is Stage.ENVELOPE and verdict(answer.reply)[1] is Code.POLICY_REJECTED


def _may_be_the_host(answer: Answer, smtpd: Smtpd) -> bool:
    if answer.stage is Stage.CONTENT and not smtpd.has_late_rules:
        return False
    by_a_rule = verdict(answer.reply)[1] in (Code.POLICY_REJECTED, Code.TEMPORARY_FAILURE)
    return by_a_rule and not is_relay_denied(answer.reply)


def _in_doubt(answers: list[Answer], suspects: Sequence[Answer], code: Code) -> list[Answer]:
    """A 503 leads the sender to SMTP, where port 25 itself decides."""
    if suspects and not any(answer.reply.ok for answer in answers):
        raise Refusal(code, f"{_DOUBTS[code]}: {suspects[0].reply}", retry_after=60)
    later, doubted = Reply(450, (f"4.7.1 {_DOUBTS[code]}",)), set(suspects)
    return [replace(answer, reply=later) if answer in doubted else answer for answer in answers]

"""For each way in which mail enters Postfix: by IDMX or not, directly or not, and why."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from idmx_milter.admin.doctor.finding import Finding, Level, Subject, warning
from idmx_milter.admin.doctor.senders import Senders, general_obstacle
from idmx_milter.inbound.inject.port_25 import smtpd_of
from idmx_milter.postfix.border import rule as border_rule
from idmx_milter.postfix.direct import restrictions
from idmx_milter.postfix.direct.hold_reasons import (
    HoldReason,
    calls_our_milter,
    reasons_for,
    submission_services,
    tables_of,
)
from idmx_milter.postfix.direct.rewriting import RewritingTables
from idmx_milter.postfix.direct.vouching import plain_name, vouched
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.syntax import Service
from idmx_milter.postfix.settings.values import Settings, port_of
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.text import sanitize

_DIRECTLY, _QUEUED, _BY_SMTP = "by IDMX, directly", "by IDMX, from the queue", "by SMTP"
_ANY_RECIPIENT = Mailbox.from_smtp("doctor@doctor.invalid")
_RISK = (
    "Set this only if none of them ever holds, redirects or copies outgoing mail, removes a"
    " recipient or changes the sender: the message would already have left."
)


@dataclass(frozen=True)
class Verdict:
    route: str
    why: str = ""
    suspects: tuple[str, ...] = ()  # vouching for them all would make it direct

    def __str__(self) -> str:
        return sanitize(f"{self.route}{self.why}", 400)


def ways_in(subject: Subject) -> Iterator[Finding]:
    """Ways with the same verdict share a line."""
    snapshot = PostfixSnapshot(subject.postfix)
    verdicts = dict(_verdicts(subject, snapshot))
    alike = defaultdict(list)
    for way, verdict in verdicts.items():
        alike[verdict].append(way)
    for verdict, ways in alike.items():
        level = Level.NOTE if verdict.route == _BY_SMTP else Level.OK
        yield Finding(level, f"{_listed(ways)}: {verdict}")
    despite = subject.config.outbound.direct_despite
    if suspects := {suspect for verdict in alike for suspect in verdict.suspects}:
        gaining = _listed([way for way, verdict in verdicts.items() if verdict.suspects])
        line = f"direct_despite = {json.dumps(sorted(despite | suspects), ensure_ascii=False)}"
        yield Finding(
            Level.NOTE,
            f"on {gaining}, authors could get a refusal at Send instead of a bounce",
            f"under [outbound], set\n{line}\n{_RISK}",
        )
    yield from _unused(despite, snapshot.settings)


def _verdicts(subject: Subject, snapshot: PostfixSnapshot) -> Iterator[tuple[str, Verdict]]:
    ports = _ports(snapshot.settings)
    if obstacle := general_obstacle(subject.config, snapshot):
        for way in (*ports, "sendmail", "forwards", "bounces"):
            yield way, _queued_unless(obstacle)
        return
    senders = Senders(subject.config, snapshot)
    judge = _PortJudge(subject, snapshot, senders.example)
    for way, service in ports.items():
        yield way, judge.verdict(service) if senders.example else _queued_unless(senders.obstacle)
    yield "sendmail", _queued_unless(None if senders.example else senders.obstacle)
    yield "forwards", _queued_unless(senders.obstacle_to_forwards())
    yield "bounces", _queued_unless(senders.obstacle_to_bounces())
    if senders.example and senders.obstacle:
        yield f"mail from {senders.name_excluded()}", _queued_unless(senders.obstacle)


def _queued_unless(obstacle: str | None) -> Verdict:
    return Verdict(_BY_SMTP, f", because {obstacle}") if obstacle else Verdict(_QUEUED)


class _PortJudge:
    """It asks what the milter asks."""

    def __init__(self, subject: Subject, snapshot: PostfixSnapshot, sender: Mailbox | None) -> None:
        self._outbound = subject.config.outbound
        self._snapshot, self._settings = snapshot, snapshot.settings
        self._sender = sender
        self._vouched = vouched(self._outbound.direct_despite, snapshot.settings)
        self._reasons: dict[Service, list[HoldReason]] = {}

    def verdict(self, listener: Service) -> Verdict:
        settings = self._settings
        if not self._outbound.direct:
            return Verdict(_QUEUED, ", because outbound.direct is off")
        if self._snapshot.is_paced:
            return Verdict(_QUEUED, ", because only the queue keeps your rate delay")
        smtpd = smtpd_of(listener, settings.services) or listener
        if not settings.seen_by(smtpd)["smtpd_proxy_filter"]:
            return self._at(smtpd, port_of(listener))
        returns = [
            service
            for service in settings.services
            if service.command == "smtpd"
            and border_rule.is_return_port(service, settings)
            and restrictions.may_relay(settings.seen_by(service))
        ]
        if len(returns) != 1:  # we cannot tell where the filter hands mail back
            return Verdict(_QUEUED, ", because smtpd_proxy_filter is set")
        found = self._at(returns[0], port_of(returns[0]))
        where = f" (on {returns[0].name}, where smtpd_proxy_filter hands it back)"
        return Verdict(found.route, found.why + where, found.suspects)

    def _at(self, smtpd: Service, port: int | None) -> Verdict:
        if not calls_our_milter(self._settings.seen_by(smtpd)):
            return Verdict(_QUEUED, ", because that port does not call our milter")
        services = submission_services(self._settings, port)
        # The milter cannot tell these services apart, so the reasons of each count for all.
        reasons = [
            (reason, "" if service == smtpd else f" on {service.name}, which may share this port")
            for service in sorted(services, key=lambda service: service != smtpd)
            for reason in self._reasons_for(service)
        ]
        if reasons:
            deciding, where = min(reasons, key=lambda each: bool(each[0].suspect))
            suspects = {reason.suspect for reason, _ in reasons} if deciding.suspect else ()
            return Verdict(_QUEUED, f", because {deciding.text}{where}", tuple(sorted(suspects)))
        tables = RewritingTables.of(self._snapshot, services)
        try:
            message = self._sender.written if self._sender else "", (_ANY_RECIPIENT.written,)
            if tables.rewritten([message])[message]:
                return Verdict(_QUEUED, ", because a table rewrites every sender or recipient")
        except PostfixError as failure:
            return Verdict(_QUEUED, f", because a table cannot be read: {failure}")
        return Verdict(_DIRECTLY, ", unless a table rewrites an address" if tables else "")

    def _reasons_for(self, service: Service) -> list[HoldReason]:
        if service not in self._reasons:
            self._reasons[service] = list(reasons_for(self._snapshot, service, self._vouched))
        return self._reasons[service]


def _ports(settings: Settings) -> dict[str, Service]:
    """By their names for the operator: the listeners on which a client may send mail out."""
    entrances = border_rule.entrances(settings)
    listeners = [
        service
        for service in sorted(settings.services, key=lambda service: port_of(service) or 0)
        if service.fields[1] == "inet"
        and not names.is_our_service(service)
        and (smtpd := smtpd_of(service, settings.services)) in entrances
        and restrictions.may_relay(settings.seen_by(smtpd))
    ]
    numbers = [port_of(service) for service in listeners]
    return {
        f"port {number if number and numbers.count(number) == 1 else service.name}": service
        for number, service in zip(numbers, listeners, strict=True)
    }


def _listed(ways: list[str]) -> str:
    ports = [way.removeprefix("port ") for way in ways if way.startswith("port ")]
    first = [f"port{'s' * (len(ports) > 1)} {', '.join(ports)}"] if ports else []
    return ", ".join(first + ways[len(ports) :])


def _unused(despite: frozenset[str], settings: Settings) -> Iterator[Finding]:
    known = {
        plain_name(name, settings)
        for service in submission_services(settings)
        for name in tables_of(settings, service) + settings.seen_by(service).items("smtpd_milters")
    }
    for entry in sorted(despite):
        if not vouched([entry], settings) & known:
            yield warning(
                sanitize(f"direct_despite names {entry}, which no port of Postfix uses"),
                "write the milter, table or policy service as main.cf has it, or remove the entry",
            )

"""Whether main.cf and master.cf do what `setup` would make them do, however they are written."""

import re
from collections.abc import Iterator

from idmx_milter.admin.doctor.border import border
from idmx_milter.admin.doctor.finding import RUN_SETUP, Finding, Subject, error, or_ok, warning
from idmx_milter.admin.doctor.senders import routes_fault
from idmx_milter.admin.wiring import editor
from idmx_milter.inbound.inject.copies import TRUSTED_SMTPD
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.names import is_our_milter, is_our_service
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.syntax import Service, split_list
from idmx_milter.postfix.settings.values import Settings


def wiring(subject: Subject) -> list[Finding]:
    plan = editor.plan(subject.postfix, subject.config)
    expected = editor.settings_of(subject.postfix, plan.current, plan.wired)
    findings = list(_services(subject.settings, expected))
    if subject.config.signing:
        findings += [*_routes(subject), *_milters(subject.settings)]
        findings += _transport_parameters(subject.settings, expected)
        findings += border(subject)
    elif plan.was_sending:
        findings.append(error("Postfix is wired for sending, but there is no [signing]", RUN_SETUP))
    return or_ok(findings, "main.cf and master.cf are wired")


def _services(actual: Settings, expected: Settings) -> Iterator[Finding]:
    for wanted in filter(is_our_service, expected.services):
        if wanted.name == TRUSTED_SMTPD:
            continue  # wired ahead of need; the check of injection reports it when it matters
        if not (service := actual.service(wanted.name)):
            yield error(f"master.cf lacks the service {wanted.name}", RUN_SETUP)
            continue
        seen = actual.seen_by(service)
        differing = [
            name
            for name, value in wanted.options.items()
            if name != "syslog_name" and seen.items(name) != split_list(value)
        ]
        if differing:
            yield error(f"{wanted.name} has the wrong value for {', '.join(differing)}", RUN_SETUP)


def _routes(subject: Subject) -> Iterator[Finding]:
    if fault := routes_fault(subject.config, PostfixSnapshot(subject.postfix)):
        yield error(fault, RUN_SETUP)


def _milters(settings: Settings) -> Iterator[Finding]:
    lists: list[tuple[str, Service | None]] = [("smtpd_milters", None), ("non_smtpd_milters", None)]
    lists += [
        (name, service)
        for service in settings.services
        for name, value in service.options.items()
        if value
        and name.endswith("smtpd_milters")
        and not service.name.startswith(names.INBOUND_SMTPD)
    ]
    for name, service in lists:
        milters = settings.seen_by(service).items(name)
        where = f"{name} of the service {service.key}" if service else name
        ours = next(filter(is_our_milter, milters), None)
        if ours is None:
            report = warning if service else error
            yield report(
                f"{where} lacks our milter, so a domain's first message goes by SMTP", RUN_SETUP
            )
        elif not re.search(r"default_action\s*=\s*accept", ours):
            yield error(
                f"in {where}, our milter lacks default_action=accept,"
                " so all mail stops while it is down",
                RUN_SETUP,
            )
        elif milters[-1] != ours:
            yield warning(f"our milter is not the last in {where}", RUN_SETUP)


def _transport_parameters(actual: Settings, expected: Settings) -> Iterator[Finding]:
    unset = [
        name
        for name, value in expected.parameters.items()
        if name.startswith("idmx_destination_") and actual[name] != value
    ]
    if unset:
        yield warning(f"main.cf has the wrong value for {', '.join(unset)}", RUN_SETUP)

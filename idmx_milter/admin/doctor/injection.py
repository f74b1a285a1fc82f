"""Checks of how the bridge hands mail to Postfix."""

import json
import socket
from collections.abc import Iterator

from idmx_milter.admin import accounts
from idmx_milter.admin.doctor.finding import (
    RUN_SETUP,
    Finding,
    Subject,
    as_account,
    error,
    note,
    or_ok,
    warning,
)
from idmx_milter.admin.doctor.unserved import unserved
from idmx_milter.admin.wiring import editor, forged_results
from idmx_milter.inbound.authserv import authserv_ids
from idmx_milter.inbound.inject.choice import postfix_problem
from idmx_milter.inbound.inject.clients import STAND_IN, Client
from idmx_milter.inbound.inject.entrance import entrance, entrance_problem, has_their_milters
from idmx_milter.inbound.inject.judge import insiders_problem, trust_problem
from idmx_milter.inbound.inject.port_25 import (
    closure,
    port_25,
    public_listeners,
    public_smtpd,
    smtpd_of,
)
from idmx_milter.inbound.inject.restrictions import (
    for_trusted,
    policy_services,
    restriction_lists,
    service_name,
)
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.values import RESTRICTION_LISTS, Settings

_DEFERRING = {
    "check_policy_service": "if that service greylists, IDMX mail waits too",
    "reject_unverified_sender": "IDMX mail waits while its sender is probed by SMTP",
}
# What restrictions need of the session, and what happens without it.
_AS_ON_PORT_25 = {
    "smtpd_tls_security_level": "rules that demand TLS can refuse IDMX mail",
    "smtpd_sasl_auth_enable": "rules about logins can be skipped, with a warning for each message",
}
_RULES = (*RESTRICTION_LISTS, "smtpd_milters", "content_filter", "smtpd_proxy_filter")


def injection(subject: Subject) -> list[Finding]:
    faults = as_account(accounts.BRIDGE, _injection_faults, subject)
    return [
        *or_ok(faults, "Postfix takes mail from the bridge, up to 25 MiB"),
        *_forgeries(subject),
        *_lost_results(subject),
        *unserved(subject),
    ]


def _injection_faults(subject: Subject) -> Iterator[Finding]:
    inbound, settings = subject.config.inbound, subject.settings
    assert inbound
    if problem := postfix_problem(inbound, settings):
        yield error(problem, "the bridge does not start until that is mended")
    if not (service := entrance(settings)):
        return
    if parameter := closure(settings):
        yield error(f"senders get 503: {parameter} closes port 25", "open it, or stop receiving")
    if problem := entrance_problem(subject.postfix, settings):
        by_hand = f"or replace {names.INBOUND_SMTPD} with the example common/receiving.master.cf"
        yield error(f"senders get 503: {problem}", f"{RUN_SETUP}, {by_hand} and reload Postfix")
    with socket.socket(socket.AF_UNIX) as link:
        try:
            link.connect(str(settings.queue_directory / "public" / service.name))
            link.sendall(Client(STAND_IN, helo="").proxy_line)  # or Postfix logs a warning
        except OSError as failure:
            mend = f"{RUN_SETUP} and start Postfix; the bridge's user needs the group postdrop"
            yield error(f"the bridge cannot reach {service.name}: {failure.strerror}", mend)


def _forgeries(subject: Subject) -> Iterator[Finding]:
    inbound, settings = subject.config.inbound, subject.settings
    assert inbound
    forged = {
        f"Authentication-Results: {host}; idmx=pass": host
        for host in authserv_ids(inbound, settings)
    }
    tables = settings.items(forged_results.TABLE)
    known = subject.postfix.lookup(tables, forged, settings.queue_directory)
    if unknown := [host for field, host in forged.items() if field not in known]:
        yield warning(f"SMTP mail can forge idmx=pass in the name of {unknown[0]}", RUN_SETUP)
        return
    files = editor.read_files(subject.postfix)
    checking = {s.name for s in files.services if forged_results.has_check(s, files.main)}
    for service in forged_results.places_for_check(settings):
        smtpd, danger = settings.seen_by(service), f"mail to {service.key} can forge idmx=pass"
        if smtpd["smtpd_proxy_filter"]:
            yield warning(danger, "have its proxy filter remove such Authentication-Results")
        elif smtpd["cleanup_service_name"] not in checking:
            yield warning(danger, RUN_SETUP)
        elif "no_header_body_checks" in smtpd.items("receive_override_options"):
            mend = f"move receive_override_options from main.cf to that service, then {RUN_SETUP}"
            yield warning(f"{danger}: it has no_header_body_checks", mend)
        elif forged_results.can_be_evaded(
            settings.seen_by(settings.service(smtpd["cleanup_service_name"]))
        ):
            mend = f"{RUN_SETUP}; if a filter hands mail back on that port, do without both"
            yield warning(f"{danger}, after a PASS or REDIRECT in header_checks", mend)


def _lost_results(subject: Subject) -> Iterator[Finding]:
    inbound, settings = subject.config.inbound, subject.settings
    assert inbound
    smtpd = settings.seen_by(settings.service(names.INBOUND_SMTPD))
    if tables := smtpd.items("smtpd_milter_maps"):
        yield note(
            f"for a client that {tables[0]} lists, idmx=pass is not put back if a milter removes it"
        )
    cleanup = settings.seen_by(settings.service(smtpd["cleanup_service_name"]))
    # With milters, the bridge is the last of them and puts the field back.
    restored = has_their_milters(smtpd)
    if restored or "no_header_body_checks" in smtpd.items("receive_override_options"):
        return
    true = [
        f"Authentication-Results: {host}; idmx=pass header.d=example.net header.s=s1"
        for host in authserv_ids(inbound, settings)
    ]
    found = subject.postfix.lookup(cleanup.items("header_checks"), true, settings.queue_directory)
    if any(action.upper().startswith(("IGNORE", "STRIP")) for action in found.values()):
        yield warning(
            "header_checks removes the bridge's Authentication-Results, so no mail has idmx=pass",
            "put this rule before yours: /^Authentication-Results: [^;]+; idmx=pass / DUNNO",
        )


def _rival_listeners(settings: Settings) -> Iterator[Finding]:
    listeners = public_listeners(settings)
    smtpds = [settings.seen_by(smtpd_of(listener, settings.services)) for listener in listeners]
    for listener, smtpd in zip(listeners, smtpds, strict=True):
        if differing := [name for name in _RULES if smtpd.items(name) != smtpds[0].items(name)]:
            yield warning(
                f"{listeners[0].name} and {listener.name} differ in {differing[0]},"
                " and IDMX mail follows only the first",
                f"put the one that your MX record leads to first in master.cf, then {RUN_SETUP}",
            )


def restrictions(subject: Subject) -> list[Finding]:
    settings = subject.settings
    smtpd = settings.seen_by(settings.service(names.INBOUND_SMTPD))
    public = settings.seen_by(public_smtpd(settings))
    findings = [
        warning(
            f"{name} of {names.INBOUND_SMTPD} differs from port 25's, so {effect}",
            f"remove -o {name} from {names.INBOUND_SMTPD} in master.cf, then {RUN_SETUP}",
        )
        for name, effect in _AS_ON_PORT_25.items()
        if smtpd[name] != public[name]
    ]
    findings += _rival_listeners(settings)
    if problem := insiders_problem(subject.postfix, settings):
        findings.append(warning(f"hosts in mynetworks may get 503: {problem}", RUN_SETUP))
    findings += [
        note(f"{parameter} has {word}: {effect}")
        for parameter in RESTRICTION_LISTS
        for word, effect in _DEFERRING.items()
        if word in smtpd.items(parameter)
    ]
    return [
        *or_ok(findings, "your restrictions treat IDMX mail like mail on port 25"),
        *_trust(subject),
    ]


def _trust(subject: Subject) -> Iterator[Finding]:
    inbound, settings = subject.config.inbound, subject.settings
    assert inbound
    smtpd, front = settings.seen_by(public_smtpd(settings)), port_25(settings)
    services, skips = policy_services(smtpd), set(map(service_name, inbound.trust_skips))
    if unknown := sorted(skips.difference(services)):
        known = f"it asks {', '.join(services) or 'none'}"
        yield warning(f"inbound.trust_skips names {unknown[0]}, which port 25 does not ask", known)
    if not inbound.trust:
        return
    if problem := trust_problem(subject.postfix, settings, inbound):
        yield error(problem.partition("; ")[0], RUN_SETUP)
    kept = for_trusted(smtpd, inbound.trust_skips)
    skipped = ["postscreen"] if front and front.command == "postscreen" else []
    for name, rules in restriction_lists(smtpd).items():
        changed = (rule for rule in rules if rule not in kept[name])
        skipped += [f"refusals by {rule}" if rule.is_host_table else str(rule) for rule in changed]
    yield note(f"mail from inbound.trust skips {', '.join(dict.fromkeys(skipped)) or 'no rule'}")
    if asked := [service for service in services if service not in skips]:
        yield note(
            f"mail from inbound.trust is still judged by {', '.join(asked)}. To skip all, set"
            f" trust_skips = {json.dumps(services)} and {RUN_SETUP}. Leave out a quota service"
        )

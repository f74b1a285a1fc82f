"""Checks of how the bridge hands mail to Postfix."""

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
from idmx_milter.admin.wiring import editor, forged_results
from idmx_milter.admin.wiring.receiving import public_smtpd
from idmx_milter.inbound.authserv import authserv_ids
from idmx_milter.inbound.inject.choice import postfix_problem
from idmx_milter.inbound.inject.clients import STAND_IN, Client
from idmx_milter.inbound.inject.entrance import entrance, entrance_problem
from idmx_milter.postfix import names
from idmx_milter.postfix.settings import RESTRICTION_LISTS

_DEFERRING = {
    "check_policy_service": "if that service greylists, IDMX mail waits too",
    "reject_unverified_sender": "IDMX mail waits while its sender is probed by SMTP",
}
# What restrictions need of the session, and what happens without it.
_AS_ON_PORT_25 = {
    "smtpd_tls_security_level": "rules that demand TLS can refuse IDMX mail",
    "smtpd_sasl_auth_enable": "rules about logins can be skipped, with a warning for each message",
}


def injection(subject: Subject) -> list[Finding]:
    faults = as_account(accounts.BRIDGE, _injection_faults, subject)
    return [
        *or_ok(faults, "Postfix takes mail from the bridge, up to 25 MiB"),
        *_forgeries(subject),
    ]


def _injection_faults(subject: Subject) -> Iterator[Finding]:
    inbound, settings = subject.config.inbound, subject.settings
    assert inbound
    if problem := postfix_problem(inbound, settings):
        yield error(problem, "the bridge does not start until that is mended")
    if not (service := entrance(settings)):
        return
    if problem := entrance_problem(settings):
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


def restrictions(subject: Subject) -> list[Finding]:
    settings = subject.settings
    smtpd = settings.seen_by(settings.service(names.INBOUND_SMTPD))
    public = settings.seen_by(public_smtpd(settings.services))
    findings = [
        warning(
            f"{name} of {names.INBOUND_SMTPD} differs from port 25's, so {effect}",
            f"remove -o {name} from {names.INBOUND_SMTPD} in master.cf, then {RUN_SETUP}",
        )
        for name, effect in _AS_ON_PORT_25.items()
        if smtpd[name] != public[name]
    ]
    findings += [
        note(f"{parameter} has {word}: {effect}")
        for parameter in RESTRICTION_LISTS
        for word, effect in _DEFERRING.items()
        if word in smtpd.items(parameter)
    ]
    return or_ok(findings, "your restrictions treat IDMX mail like mail on port 25")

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
from idmx_milter.inbound.inject.choice import postfix_problem
from idmx_milter.postfix import names
from idmx_milter.postfix.settings import RESTRICTION_LISTS

_DEFERRING = {
    "check_policy_service": "if that service greylists, IDMX mail waits too",
    "reject_unverified_sender": "IDMX mail waits while its sender is probed by SMTP",
    "reject_unknown_helo_hostname": "it defers a sending domain that has no address or MX record",
    "reject_unknown_client_hostname": "it defers IDMX senders without matching reverse DNS",
    "reject_unknown_reverse_client_hostname": "it defers IDMX senders without reverse DNS",
}


def injection(subject: Subject) -> list[Finding]:
    faults = as_account(accounts.BRIDGE, _injection_faults, subject)
    return or_ok(faults, "Postfix takes mail from the bridge, up to 25 MiB")


def _injection_faults(subject: Subject) -> Iterator[Finding]:
    inbound, settings = subject.config.inbound, subject.settings
    assert inbound
    if problem := postfix_problem(inbound, settings):
        yield error(problem, "the bridge does not start until that is mended")
    with socket.socket(socket.AF_UNIX) as link:
        try:
            link.connect(str(settings.queue_directory / "public" / names.INBOUND_SMTPD))
        except OSError as failure:
            mend = f"{RUN_SETUP} and start Postfix; the bridge's user needs the group postdrop"
            yield error(f"the bridge cannot reach {names.INBOUND_SMTPD}: {failure.strerror}", mend)


def restrictions(subject: Subject) -> list[Finding]:
    smtpd = subject.settings.seen_by(subject.settings.service(names.INBOUND_SMTPD))
    findings = []
    for parameter in RESTRICTION_LISTS:
        mend = f"override {parameter} for {names.INBOUND_SMTPD} in master.cf, without it"
        for word in dict.fromkeys(smtpd.items(parameter)):
            if word == "reject_plaintext_session":
                findings.append(error(f"{word} defers all IDMX mail: TLS ends at the bridge", mend))
            elif word == "check_policy_service":
                findings.append(note(f"{parameter} has {word}: {_DEFERRING[word]}"))
            elif word in _DEFERRING:
                findings.append(warning(f"{parameter} has {word}: {_DEFERRING[word]}", mend))
    return or_ok(findings, "no restriction defers IDMX mail for how it arrives")

"""Whether each domain's SVCB record leads here, and should."""

from collections.abc import Iterator
from dataclasses import dataclass

from idmx_milter.admin.doctor import mta_sts
from idmx_milter.admin.doctor.endpoint import endpoint_findings
from idmx_milter.admin.doctor.finding import (
    RUN_SETUP,
    Finding,
    Level,
    Subject,
    condensed,
    error,
    note,
    ok,
    warning,
)
from idmx_milter.admin.domains import exchangers_of, receiving_domains
from idmx_milter.admin.publication import ask_all
from idmx_milter.admin.records import service_data
from idmx_milter.config.model import Inbound
from idmx_milter.discovery.endpoint import Endpoint
from idmx_milter.discovery.svcb import Lookup, look_up
from idmx_milter.net.exchangers import Exchangers, Standing
from idmx_milter.net.resolver import DnsError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.domain import Domain


@dataclass(frozen=True)
class _Published:
    domain: Domain
    lookup: Lookup
    ours: list[Endpoint]


def svcb(subject: Subject) -> Iterator[Finding]:
    config, inbound = subject.config, subject.config.inbound
    assert inbound
    snapshot = PostfixSnapshot(subject.postfix)
    listing = receiving_domains(inbound, snapshot)

    async def ask(domain: Domain) -> _Published:
        found = await look_up(domain)
        served = found.advertisement.endpoints
        ours = [e for e in served if str(e).removesuffix(":443") in inbound.hostnames]
        return _Published(domain, found, ours)

    answers, findings = ask_all(ask, listing.domains), []
    exchangers = exchangers_of(listing, config, snapshot).items()
    for each, (domain, found) in zip(answers, exchangers, strict=True):
        if isinstance(each, DnsError) or isinstance(found, DnsError):
            report = warning if domain in listing.relayed else error  # it may be somebody else's
            failure = each if isinstance(each, DnsError) else found
            mend = "check the resolver and the name servers"
            findings.append(report(f"DNS gave no answer: {failure}", mend))
        elif finding := _judge(inbound, each, found):
            findings.append(finding)
    sound = [finding for finding in findings if finding.level is Level.OK]
    if sound[1:]:
        yield ok(f"the SVCB records of {len(sound)} of {len(findings)} domains lead to this host")
    else:
        yield from sound
    faults = (finding for finding in findings if finding.level is not Level.OK)
    yield from condensed(faults, f"{RUN_SETUP}, which prints every record")
    if listing.unlistable:
        yield note("Postfix has tables of domains that cannot be listed, so not all are checked")
    leading_here = [each for each in answers if isinstance(each, _Published) and each.ours]
    yield from condensed(_against_mta_sts(subject, leading_here), "do the same for each")
    host, _, port = inbound.hostnames[0].partition(":")
    in_use = list(dict.fromkeys(endpoint for each in leading_here for endpoint in each.ours))
    yield from endpoint_findings(config, in_use or [Endpoint(host, int(port or 443))])


def _judge(inbound: Inbound, found: _Published, exchangers: Exchangers) -> Finding | None:
    domain, ours, endpoints = found.domain, found.ours, found.lookup.advertisement.endpoints
    standing, first = exchangers.standing, exchangers.first
    if standing is Standing.BEHIND:
        if not ours:
            return note(f"{domain} gets no IDMX here, since that would bypass its MX {first}")
        return error(
            f"_idmx.{domain} leads here, so IDMX mail bypasses the domain's MX {first}",
            f"delete that record. If {first} is this host, add its address to proxy_interfaces",
        )
    if standing is Standing.BACKUP:
        if not ours:
            return note(f"{domain} gets no IDMX here, where it has only a backup MX")
        if endpoints[0] in ours:
            return warning(
                f"_idmx.{domain} leads here first, though this host is only its backup MX",
                f"give {first} a record of priority 1 and this host one of 2, or delete the record",
            )
    if ours:
        return ok(f"_idmx.{domain} leads to {ours[0]}")
    if standing is Standing.HOST_NAME:
        return None
    mend = f"publish _idmx.{domain}. IN SVCB {service_data(inbound, domain)}"
    if endpoints:
        fault = f"_idmx.{domain} leads to {endpoints[0]}, which is not in inbound.hostnames"
        return error(fault, f"{mend}\nor, if that is this host, put it in inbound.hostnames")
    if not inbound.pin_max_age:
        return note(f"{found.lookup.absence}; with pin_max_age 0s, receiving is being stopped")
    report = error if inbound.domains else warning  # a hosted domain need not take part
    return report(f"{found.lookup.absence}, so no mail arrives over IDMX", mend)


def _against_mta_sts(subject: Subject, published: list[_Published]) -> Iterator[Finding]:
    ca_file = subject.config.outbound.ca_file
    policies = ask_all(lambda each: mta_sts.enforced_names(each.domain, ca_file), published)
    for each, names in zip(published, policies, strict=True):
        if isinstance(names, list) and not any(mta_sts.allows(names, e.target) for e in each.ours):
            yield warning(
                f"{each.domain} enforces MTA-STS for names other than {each.ours[0].target},"
                " so senders that honour the policy stay with SMTP",
                f"add 'mx: {each.ours[0].target}' to the policy and change its id,"
                " or let the SVCB record name the MX",
            )

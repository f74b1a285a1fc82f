"""SPF for the addresses from which IDMX requests leave this host."""

import asyncio
import ipaddress
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from idmx_milter.admin import accounts
from idmx_milter.admin.doctor.finding import (
    Finding,
    Subject,
    as_account,
    condensed,
    error,
    note,
    ok,
    warning,
)
from idmx_milter.admin.doctor.receivers import reached_by_version
from idmx_milter.admin.doctor.senders import Senders, ruling_for_all
from idmx_milter.admin.domains import name_some, signing_domains
from idmx_milter.admin.publication import ask_all
from idmx_milter.net import resolver
from idmx_milter.net.addresses import address_records, is_internal, source_towards
from idmx_milter.net.resolver import DnsError
from idmx_milter.net.spf import spf_result
from idmx_milter.postfix.routing.rulings import general_ruling
from idmx_milter.postfix.routing.sender_routes import SmtpRoute, routes_of
from idmx_milter.postfix.settings.egress import Egress
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.domain import Domain

_ANYWHERE = {4: "192.0.2.1", 6: "2001:db8::1"}
_HARMFUL = ("fail", "softfail", "permerror")
_UNSEEN = "the address from which this host is seen cannot be found from here"


@dataclass(frozen=True)
class _Objection:
    domain: Domain
    address: str
    result: str
    is_usual: bool  # the address is the one that is tried first

    def __str__(self) -> str:
        return f"the SPF record of {self.domain} gives '{self.result}' for {self.address}"

    @property
    def version(self) -> int:
        return ipaddress.ip_address(self.address).version

    @property
    def mend(self) -> str:
        if self.result == "permerror":
            return "mend that record"
        return f"add ip{self.version}:{self.address} to that record"


@dataclass(frozen=True)
class _Survey:
    addresses: list[str]
    objections: list[_Objection]
    unanswered: list[Domain]


def spf(subject: Subject) -> Iterator[Finding]:
    return as_account(accounts.SENDER, _spf, subject)


def _spf(subject: Subject) -> Iterator[Finding]:
    config, snapshot = subject.config, PostfixSnapshot(subject.postfix)
    if config.outbound.rollout.mode == "off" or ruling_for_all(config, snapshot):
        return
    if not (domains := Senders(config, snapshot).usable):
        return
    # Where SMTP leaves from this host too, it fares no better.
    routes = _routes(domains, snapshot)
    all_relayed = bool(general_ruling(snapshot, False))
    relayed = {d for d in domains if all_relayed or _is_relay(routes[d], snapshot)}
    survey = _survey(domains, snapshot)
    if not survey.addresses:
        mend = "make sure that SPF allows it; proxy_interfaces or myhostname would tell it"
        yield warning(_UNSEEN, mend) if relayed else note(f"SPF is not checked: {_UNSEEN}")
        return
    findings = []
    reached = {} if all(o.is_usual for o in survey.objections) else reached_by_version(subject)
    for each in survey.objections:
        receiver = reached.get(each.version)
        in_use = each.is_usual or receiver
        bounces = each.result == "fail" and in_use and config.outbound.rollout.mode == "on"
        if each.domain in relayed:
            findings.append(
                (error if bounces else warning)(
                    f"{each}, so receivers may refuse by IDMX what they take from your relay",
                    f"{each.mend}, or remove outbound.override_relayhost",
                )
            )
        elif each.is_usual:
            findings.append(warning(f"{each}, by IDMX as by SMTP", each.mend))
        elif receiver:
            message = f"{each}, from which IDMX reaches {receiver}, although SMTP may not"
            findings.append((error if bounces else warning)(message, each.mend))
        else:
            findings.append(note(f"{each}, which no endpoint in use needs so far"))
    yield from condensed(findings, "do the same for each")
    if survey.unanswered:
        unanswered = f"DNS gave no answer about the SPF of {name_some(survey.unanswered)}"
        yield warning(unanswered, "check the resolver and the name servers")
    elif not survey.objections:
        yield ok(f"no SPF record objects to {' or '.join(survey.addresses)}")


def override_advice(subject: Subject, snapshot: PostfixSnapshot) -> str:
    """For a host that sends through a relay, whose address may be all that SPF allows."""
    survey = _survey(signing_domains(subject.config).all, snapshot)
    lead = "IDMX would leave from this host and not from the relay"
    if survey.objections:
        first = survey.objections[0]
        return f"{lead}, but {first}.\nTo use IDMX, {first.mend}, then run doctor again"
    if survey.unanswered:
        return f"{lead}; run doctor again once DNS answers, so that it can check SPF"
    if not survey.addresses:
        return (
            f"{lead}. SPF cannot be checked, since {_UNSEEN}.\n"
            "To use IDMX, put it in proxy_interfaces, then run doctor again"
        )
    return (
        f"no SPF record objects to {' or '.join(survey.addresses)}, so to use IDMX anyway,"
        " add 'override_relayhost = true' under [outbound]"
    )


def _routes(domains: Sequence[Domain], snapshot: PostfixSnapshot) -> dict[Domain, SmtpRoute]:
    found = routes_of([f"doctor@{domain}" for domain in domains], snapshot)
    return {domain: found[f"doctor@{domain}"] for domain in domains}


def _is_relay(route: SmtpRoute, snapshot: PostfixSnapshot) -> bool:
    service = snapshot.settings.service(route.transport)
    return bool(route.next_hop) or not service or service.command != "smtp"


def _survey(domains: Sequence[Domain], snapshot: PostfixSnapshot) -> _Survey:
    routes = _routes(domains, snapshot)
    transports = dict.fromkeys(route.transport for route in routes.values())
    sources = {name: _public_addresses(snapshot.egress(name), snapshot) for name in transports}

    async def ask(domain: Domain) -> list[_Objection]:
        addresses = sources[routes[domain].transport]
        records, _ = await resolver.query_txt(domain)
        policies = [words for r in records if (words := r.lower().split())[:1] == [b"v=spf1"]]
        if policies in ([], [[b"v=spf1", b"-all"]]):  # the latter sends no mail at all
            return []
        results = await asyncio.gather(*(spf_result(address, domain) for address in addresses))
        if "temperror" in results:
            raise DnsError(f"SPF of {domain}")
        return [
            _Objection(domain, address, result, address == addresses[0])
            for address, result in zip(addresses, results, strict=True)
            if result in _HARMFUL
        ]

    answers = dict(zip(domains, ask_all(ask, domains), strict=True))
    return _Survey(
        list(dict.fromkeys(address for each in sources.values() for address in each)),
        [each for found in answers.values() if isinstance(found, list) for each in found],
        [domain for domain, found in answers.items() if isinstance(found, DnsError)],
    )


def _public_addresses(egress: Egress, snapshot: PostfixSnapshot) -> list[str]:
    """One for each IP version that it sends by, the preferred first."""
    found = []
    for version in egress.versions:
        bound = _of_version(egress.sources, version)
        source = bound[0] if bound else source_towards(_ANYWHERE[version])
        if source and not is_internal(ipaddress.ip_address(source)):
            found.append(source)
        elif source or (version == 4 and not found):
            found += _of_version(_behind_nat(snapshot), version)[:1]
    return found


def _behind_nat(snapshot: PostfixSnapshot) -> list[str]:
    """Receivers expect the HELO name to lead to the address that they see."""
    names = [*snapshot.settings.items("proxy_interfaces"), snapshot.smtp["smtp_helo_name"]]

    async def ask(name: str) -> list[str]:
        try:
            return [str(ipaddress.ip_address(name.strip("[]")))]
        except ValueError:
            return (await address_records(name))[0]

    found = [a for each in ask_all(ask, names) if isinstance(each, list) for a in each]
    return [address for address in found if not is_internal(ipaddress.ip_address(address))]


def _of_version(addresses: Sequence[str], version: int) -> list[str]:
    return [address for address in addresses if ipaddress.ip_address(address).version == version]

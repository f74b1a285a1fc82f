"""The domains that a configuration signs and receives for, as far as they can be named."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from idmx_milter.admin.publication import ask_all
from idmx_milter.config.model import Config, Inbound
from idmx_milter.net import resolver
from idmx_milter.net.exchangers import Exchangers, Standing, Survey
from idmx_milter.net.resolver import DnsError
from idmx_milter.outbound.unsigned import unsigned_domains
from idmx_milter.postfix.routing import hosting
from idmx_milter.postfix.routing.hosting import DomainListing
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.domain import Domain, parents
from idmx_milter.protocol.key_id import KeyId

_NAMED = 3


@dataclass(frozen=True)
class SigningDomains:
    named: list[Domain]
    hosted: list[Domain]  # under [signing."*"]
    more: bool  # whether [signing."*"] is among the tables asked about
    unlistable: Sequence[str] = ()  # tables that may hold more domains under [signing."*"]

    @property
    def all(self) -> list[Domain]:
        return self.named + self.hosted


def signing_domains(config: Config) -> SigningDomains:
    """Asks Postfix only if there is a [signing."*"]."""
    named = list(config.signing)
    if not config.signing.wildcard:
        return SigningDomains(named, [], False)
    found = own_domains(config, PostfixSnapshot(Postfix(config.postfix_dir)))
    hosted = [domain for domain in found.domains if domain not in config.signing.named]
    return SigningDomains(named, hosted, True, found.unlistable)


def keyless_advice(config: Config, snapshot: PostfixSnapshot, ask_dns: bool = True) -> str | None:
    """Names hosted domains without a key. `setup` makes none: they may be left out by choice."""
    if config.signing.wildcard:
        return None
    listing = own_domains(config, snapshot) if ask_dns else hosted_domains(snapshot)
    hosted = [domain for domain in listing.domains if ask_dns or domain not in listing.relayed]
    if not (keyless := [domain for domain in hosted if domain not in config.signing]):
        return None
    return (
        f"mail from {name_some(keyless)} goes by SMTP for want of a signing key; to use IDMX,"
        f" run 'postfix-idmx key new {keyless[0]}'{', and so on' if keyless[1:] else ''}"
    )


def name_some(domains: Sequence[str]) -> str:
    more = f" and {len(domains) - _NAMED} more" if domains[_NAMED:] else ""
    return ", ".join(domains[:_NAMED]) + more


def receiving_domains(inbound: Inbound, snapshot: PostfixSnapshot) -> DomainListing:
    return (
        DomainListing(sorted(inbound.domains), []) if inbound.domains else hosted_domains(snapshot)
    )


def hosted_domains(snapshot: PostfixSnapshot, seen: Sequence[Domain] = ()) -> DomainListing:
    """A table that cannot be listed can still be asked for the likely names."""
    settings, listing = snapshot.settings, hosting.list_hosted(snapshot)
    likely = [settings.origin, settings["mydomain"], *parents(settings["myhostname"]), *seen]
    guesses = hosting.public_domains(likely)
    confirmed = hosting.hosted(snapshot, guesses) if listing.unlistable else set()
    domains = [*(domain for domain in guesses if domain in confirmed), *listing.domains]
    # Nobody writes to or from the bare host name, unless that is myorigin.
    host = {settings["myhostname"].lower()} - {settings.origin.lower()}
    return replace(listing, domains=[d for d in dict.fromkeys(domains) if d not in host])


def own_domains(config: Config, snapshot: PostfixSnapshot) -> DomainListing:
    """Of relay_domains, only those whose first MX this host is, or that it sends for."""
    seen = [row.domain for row in unsigned_domains(config.outbound_dir)]
    listing, shared = hosted_domains(snapshot, seen), config.signing.wildcard
    survey = _survey(config, snapshot)
    unsure = list(listing.relayed.difference(seen, config.signing))

    async def is_foreign(domain: Domain) -> bool:
        for key in shared.keys if shared else ():
            if (await resolver.query_txt(str(KeyId(key.key_id.selector, domain))))[0]:
                return False
        with contextlib.suppress(DnsError):
            return (await survey.ask(domain, implicit=True)).standing is not Standing.FIRST
        return True

    # A key that DNS may hold must not be forgotten, or its rotation would seem finished.
    answers = zip(unsure, ask_all(is_foreign, unsure), strict=True)
    foreign = {domain for domain, answer in answers if answer is True}
    return replace(listing, domains=[d for d in listing.domains if d not in foreign])


def exchangers_of(
    listing: DomainListing, config: Config, snapshot: PostfixSnapshot
) -> dict[Domain, Exchangers | DnsError]:
    survey = _survey(config, snapshot)
    answers = ask_all(lambda domain: survey.ask(domain, domain in listing.relayed), listing.domains)
    return dict(zip(listing.domains, answers, strict=True))


def _survey(config: Config, snapshot: PostfixSnapshot) -> Survey:
    served = config.inbound.hostnames if config.inbound else ()
    return Survey([snapshot.settings["myhostname"], *served], snapshot.is_own_address)

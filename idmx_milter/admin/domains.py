"""The domains that a configuration signs and receives for, as far as they can be named."""

from collections.abc import Sequence
from dataclasses import dataclass

from idmx_milter.config.model import Config, Inbound
from idmx_milter.outbound.unsigned import unsigned_domains
from idmx_milter.postfix.routing import hosting
from idmx_milter.postfix.routing.hosting import DomainListing
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.domain import Domain, parents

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
    snapshot = PostfixSnapshot(Postfix(config.postfix_dir))
    seen = [row.domain for row in unsigned_domains(config.outbound_dir)]
    found = _with_guesses(snapshot, hosting.list_hosted(snapshot), seen)
    hosted = [domain for domain in found.domains if domain not in config.signing.named]
    return SigningDomains(named, hosted, True, found.unlistable)


def keyless_advice(config: Config, snapshot: PostfixSnapshot) -> str | None:
    """Names hosted domains without a key. `setup` makes none: they may be left out by choice."""
    if config.signing.wildcard:
        return None
    hosted = hosted_domains(snapshot).domains
    if not (keyless := [domain for domain in hosted if domain not in config.signing]):
        return None
    return (
        f"mail from {name_some(keyless)} goes by SMTP for want of a signing key; to use IDMX,"
        f" run 'postfix-idmx key new {keyless[0]}'{', and so on' if keyless[1:] else ''}"
    )


def name_some(domains: Sequence[Domain]) -> str:
    more = f" and {len(domains) - _NAMED} more" if domains[_NAMED:] else ""
    return ", ".join(domains[:_NAMED]) + more


def hosted_domains(snapshot: PostfixSnapshot) -> DomainListing:
    return _with_guesses(snapshot, hosting.list_hosted(snapshot), [])


def receiving_domains(inbound: Inbound, snapshot: PostfixSnapshot) -> DomainListing:
    return (
        DomainListing(sorted(inbound.domains), []) if inbound.domains else hosted_domains(snapshot)
    )


def relayed_domains(inbound: Inbound, snapshot: PostfixSnapshot) -> list[Domain]:
    """The bridge takes their mail too. Whether they announce this host is for their owners."""
    return [] if inbound.domains else hosting.list_hosted(snapshot, ["relay_domains"]).domains


def _with_guesses(
    snapshot: PostfixSnapshot, listing: DomainListing, seen: list[Domain]
) -> DomainListing:
    """A table that cannot be listed can still be asked for the likely names."""
    settings = snapshot.settings
    likely = [settings.origin, settings["mydomain"], *parents(settings["myhostname"]), *seen]
    guesses = hosting.public_domains(likely)
    confirmed = hosting.hosted(snapshot, guesses) if listing.unlistable else set()
    domains = [*(domain for domain in guesses if domain in confirmed), *listing.domains]
    # Nobody writes to or from the bare host name, unless that is myorigin.
    host = {settings["myhostname"].lower()} - {settings.origin.lower()}
    return DomainListing([d for d in dict.fromkeys(domains) if d not in host], listing.unlistable)

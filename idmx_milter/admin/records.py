"""The DNS records that a configuration needs, as lines of a zone file.

A record starts in the first column: in a zone file, an indented line has no name of its own.
"""

from collections.abc import Iterator

import dns.rdata

from idmx_milter.admin.domains import (
    SigningDomains,
    exchangers_of,
    receiving_domains,
    signing_domains,
)
from idmx_milter.config.model import WILDCARD, Config, Inbound, KeyFile
from idmx_milter.net.exchangers import Exchangers, Standing
from idmx_milter.net.resolver import DnsError
from idmx_milter.outbound.keys import Keyring
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.domain import Domain, is_within
from idmx_milter.protocol.key_record import format_record


def key_text(key_file: KeyFile, keyring: Keyring) -> str:
    return format_record(keyring.signer(key_file).key.public_key())


def key_record(key_file: KeyFile, keyring: Keyring) -> str:
    """For the key of [signing."*"] itself, a comment that shows the pattern."""
    key_id, data = key_file.key_id, f'IN TXT "{key_text(key_file, keyring)}"'
    if key_id.domain == WILDCARD:
        return f"; {key_id.selector}._idmxkey.DOMAIN. {data}"
    return f"{key_id}. {data}"


def wildcard_advice(config: Config, domains: SigningDomains, keyring: Keyring) -> Iterator[str]:
    if domains.more and (wildcard := config.signing.wildcard):
        yield f"; For each {'other ' if domains.all else ''}domain that Postfix hosts:"
        yield key_record(wildcard.current, keyring)
        if domains.hosted:
            first = config.signing[domains.hosted[0]].current.key_id
            yield f"; or: {first.selector}._idmxkey.DOMAIN. IN CNAME {first}."


def key_records(config: Config, domains: SigningDomains) -> Iterator[str]:
    keyring = Keyring(config)
    yield from (key_record(config.signing[domain].current, keyring) for domain in domains.all)
    yield from wildcard_advice(config, domains, keyring)


def service_data(inbound: Inbound, domain: Domain, priority: int = 1) -> str:
    """Prefers a host name inside the domain, which senders trust most."""
    inside = [name for name in inbound.hostnames if is_within(name.partition(":")[0], domain)]
    host, _, port = (inside or inbound.hostnames)[0].partition(":")
    return f"{priority} {host}." + (f" port={port}" if port else "")


def service_records(config: Config, inbound: Inbound) -> Iterator[str]:
    snapshot = PostfixSnapshot(Postfix(config.postfix_dir))
    listing = receiving_domains(inbound, snapshot)
    examples: dict[str, str] = {}
    declined = False
    for domain, found in exchangers_of(listing, config, snapshot).items():
        standing = found.standing if isinstance(found, Exchangers) else None
        if standing is Standing.HOST_NAME:
            continue
        if isinstance(found, DnsError):
            yield f"; Only if this host is the first MX of {domain}, for which DNS gave no answer:"
        elif standing is Standing.BEHIND:
            yield f"; No record for {domain}: IDMX mail would bypass its MX, {found.first}."
            declined = True
            continue
        elif standing is Standing.BACKUP:
            yield f"; This host is only a backup MX of {domain}. Publish this only beside a record"
            yield f"; of priority 1 for {found.first}. Unless the two bridges share idempotency"
            yield "; records (inbound.store), a retry at the other one may double a message."
        data = service_data(inbound, domain, 2 if standing is Standing.BACKUP else 1)
        examples.setdefault(data, domain)
        yield f"_idmx.{domain}. IN SVCB {data}"
    if listing.unlistable or not (examples or declined):
        examples.setdefault(data := service_data(inbound, WILDCARD), "DOMAIN")
        yield "; For each further domain whose first MX is this host:"
        yield f"; _idmx.DOMAIN. IN SVCB {data}"
    for data, name in examples.items():
        wire = dns.rdata.from_text("IN", "SVCB", data).to_wire() or b""
        yield f"; Where the DNS host does not know SVCB, '{data}' is written like this:"
        yield f"; _idmx.{name}. IN TYPE64 \\# {len(wire)} {wire.hex()}"


def print_records(config: Config) -> None:
    if config.signing:
        print("\n; DNS needs these keys. Until it shows a domain's key, its mail goes by SMTP.")
        print("\n".join(key_records(config, signing_domains(config))))
    if config.inbound:
        if config.inbound.pin_max_age:
            print("\n; Once the bridge runs and its port is open, DNS needs these to receive.")
        else:
            print("\n; pin_max_age is 0s. If that is to stop receiving, delete these records.")
        print("\n".join(service_records(config, config.inbound)))

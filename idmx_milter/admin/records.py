"""The DNS records that a configuration needs, ready to paste into a zone file."""

import dns.rdata

from idmx_milter.config.model import Config, Inbound, KeyFile
from idmx_milter.outbound.keys import load_signer
from idmx_milter.protocol.domain import Domain, is_within
from idmx_milter.protocol.key_record import format_record


def key_record(key_file: KeyFile) -> str:
    return f'{key_file.key_id}. IN TXT "{format_record(load_signer(key_file).key.public_key())}"'


def service_data(inbound: Inbound, domain: Domain) -> str:
    """Prefers a host name inside the domain, which senders trust most."""
    inside = [name for name in inbound.hostnames if is_within(name.partition(":")[0], domain)]
    host, _, port = (inside or inbound.hostnames)[0].partition(":")
    return f"1 {host}." + (f" port={port}" if port else "")


def print_records(config: Config) -> None:
    if config.signing:
        print("\nDNS needs these keys. Until it shows a domain's key, its mail goes by SMTP.\n")
        for signing in config.signing.values():
            print(f"  {key_record(signing.current)}")
    if config.inbound:
        print("\nOnce the bridge runs and its port is open, DNS needs these to receive.\n")
        for domain in sorted(config.inbound.domains):
            data = service_data(config.inbound, domain)
            wire = dns.rdata.from_text("IN", "SVCB", data).to_wire() or b""
            print(f"  _idmx.{domain}. IN SVCB {data}")
            print("  ; or, where the DNS host does not know SVCB:")
            print(f"  ; _idmx.{domain}. IN TYPE64 \\# {len(wire)} {wire.hex()}")

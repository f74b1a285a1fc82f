"""DNS lookups that tell "there is none" from "there is no answer"."""

import ipaddress
from dataclasses import dataclass
from typing import Any

import dns.asyncresolver
import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.rdatatype
import dns.resolver

from idmx_milter.protocol.text import sanitize

TIMEOUT = 5
_TTL_WITHOUT_SOA = 30


class DnsError(Exception):
    """A timeout, SERVFAIL or unreadable answer. It says nothing about the name."""

    def __init__(self, cause: str, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.timed_out = timed_out


@dataclass(frozen=True)
class Records:
    values: list[Any]  # dnspython rdata; empty for NXDOMAIN and NODATA
    ttl: float  # of the answer, or of its absence
    owner: str  # where the CNAME chain ends
    validated: bool  # by DNSSEC


async def query(name: str, record_type: str) -> Records:
    try:
        absolute = dns.name.from_text(name)
    except dns.exception.DNSException:
        return Records([], _TTL_WITHOUT_SOA, name, False)  # too long to exist
    try:
        resolver = dns.asyncresolver.Resolver()  # anew, so a changed resolv.conf counts
        resolver.flags = dns.flags.RD | dns.flags.AD  # RFC 6840 §5.7
        resolver.use_edns(0, 0, 1232)
        try:
            answer = await resolver.resolve(
                absolute, record_type, raise_on_no_answer=False, lifetime=TIMEOUT
            )
        except dns.resolver.NXDOMAIN as missing:
            return _records(missing.kwargs["responses"][absolute], trust_ad=False)
        # The AD bit is only as good as the path that it came by.
        return _records(answer.response, ipaddress.ip_address(answer.nameserver or 0).is_loopback)
    except dns.resolver.LifetimeTimeout:
        raise DnsError(
            f"{record_type} {name}: no usable answer in {TIMEOUT} s", timed_out=True
        ) from None
    except dns.resolver.NoNameservers as failure:
        causes = sorted({str(error[3]) for error in failure.kwargs["errors"]})
        raise DnsError(sanitize(f"{record_type} {name}: {', '.join(causes)}")) from None
    except (dns.exception.DNSException, OSError) as error:
        raise DnsError(sanitize(f"{record_type} {name}: {error}")) from None


async def query_txt(name: str) -> tuple[list[bytes], float]:
    """Each TXT record with its strings joined, and the TTL."""
    records = await query(name, "TXT")
    return [b"".join(record.strings) for record in records.values], records.ttl


def _records(response: dns.message.QueryMessage, trust_ad: bool) -> Records:
    chain = response.resolve_chaining()
    has_ttl = chain.answer or any(rrset.rdtype == dns.rdatatype.SOA for rrset in response.authority)
    return Records(
        list(chain.answer or ()),
        chain.minimum_ttl if has_ttl else _TTL_WITHOUT_SOA,
        chain.canonical_name.to_text(omit_final_dot=True).lower(),
        trust_ad and bool(response.flags & dns.flags.AD),
    )

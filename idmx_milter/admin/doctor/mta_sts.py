"""The host names that a domain's MTA-STS policy allows (RFC 8461)."""

import asyncio
import contextlib
import http.client
import ssl
from pathlib import Path

from idmx_milter.net import resolver
from idmx_milter.protocol.domain import Domain

_TIMEOUT, _LARGEST = 5, 64 * 1024


async def enforced_names(domain: Domain, ca_file: Path | None) -> list[str] | None:
    """None if it enforces no policy that can be fetched. Raises DnsError."""
    records, _ = await resolver.query_txt(f"_mta-sts.{domain}")
    if not any(record.startswith(b"v=STSv1") for record in records):
        return None
    lines = (await asyncio.to_thread(_fetch, domain, ca_file)).lower().splitlines()
    fields = [(key.strip(), value.strip()) for key, _, value in (x.partition(":") for x in lines)]
    return [v for key, v in fields if key == "mx"] if ("mode", "enforce") in fields else None


def allows(names: list[str], host: str) -> bool:
    """§4.1: a wildcard stands for one whole label."""
    return host in names or f"*.{host.partition('.')[2]}" in names


def _fetch(domain: Domain, ca_file: Path | None) -> str:
    """Not with our own client: a policy host need speak neither TLS 1.3 nor HTTP/2."""
    context = ssl.create_default_context()
    if ca_file:
        context.load_verify_locations(ca_file)
    link = http.client.HTTPSConnection(f"mta-sts.{domain}", timeout=_TIMEOUT, context=context)
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(link):
        link.request("GET", "/.well-known/mta-sts.txt")
        if (response := link.getresponse()).status == 200:
            return response.read(_LARGEST).decode(errors="replace")
    return ""

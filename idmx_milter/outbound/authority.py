"""Asks a zone's own name servers, since our resolver may hold a record that is gone."""

import asyncio
import contextlib

import dns.exception
import dns.flags
import dns.message
import dns.name

from idmx_milter.net import resolv_conf, resolver
from idmx_milter.net.nameserver import Nameserver, NoAnswer

_TIMEOUT = 2
_MOST_SERVERS = 3
_MOST_ALIASES = 4


async def query_txt(name: str) -> tuple[list[bytes], float]:
    """As `resolver.query_txt`, which answers if they do not, as behind a firewall."""
    with contextlib.suppress(TimeoutError, NoAnswer, resolver.DnsError, dns.exception.DNSException):
        async with asyncio.timeout(_TIMEOUT):
            asked = dns.name.from_text(name)
            for _ in range(_MOST_ALIASES):
                chain = (await _ask(asked)).resolve_chaining()
                if chain.answer or chain.canonical_name == asked:
                    return [b"".join(r.strings) for r in chain.answer or ()], chain.minimum_ttl
                asked = chain.canonical_name  # it may be in another zone
    return await resolver.query_txt(name)


async def _ask(name: dns.name.Name) -> dns.message.QueryMessage:
    question = dns.message.make_query(name, "TXT", use_edns=0, payload=1232, flags=0)
    conf = resolv_conf.parse(resolv_conf.read())
    servers = [Nameserver(address, conf) for address in await _addresses(name)]
    tasks = [asyncio.create_task(server.ask(question)) for server in servers]
    try:
        for answering in asyncio.as_completed(tasks):
            with contextlib.suppress(NoAnswer):
                if (response := await answering).flags & dns.flags.AA:
                    return response
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    raise NoAnswer(f"no server of {name} answers")


async def _addresses(name: dns.name.Name) -> list[str]:
    """Of the servers of the zone that holds `name`."""
    while True:
        found = await resolver.query(name.to_text(), "NS")
        if found.values and dns.name.from_text(found.owner) == name:
            break
        name = name.parent()
    hosts = [record.target.to_text() for record in found.values[:_MOST_SERVERS]]
    answers = await asyncio.gather(
        *(resolver.query(host, kind) for host in hosts for kind in ("A", "AAAA")),
        return_exceptions=True,
    )
    answered = (answer for answer in answers if isinstance(answer, resolver.Records))
    return [record.address for answer in answered for record in answer.values]

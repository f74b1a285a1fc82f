"""DNS lookups that tell "there is none" from "there is no answer"."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.rdatatype

from idmx_milter.net import resolv_conf
from idmx_milter.net.nameserver import Nameserver, NoAnswer
from idmx_milter.protocol.text import sanitize

TIMEOUT = 5
_TTL_WITHOUT_SOA = 30
_PROBE_AFTER = 0.15
_PROBE_TIMEOUT = 0.25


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
    question = dns.message.make_query(
        absolute,
        record_type,
        use_edns=0,
        payload=1232,
        flags=dns.flags.RD | dns.flags.AD,  # RFC 6840 §5.7
    )
    try:
        async with asyncio.timeout(TIMEOUT):
            server, response = await _servers(resolv_conf.read()).ask(question)
        # The AD bit is only as good as the path that it came by.
        return _records(response, server.is_local and response.rcode() == dns.rcode.NOERROR)
    except TimeoutError:
        raise DnsError(f"{record_type} {name}: no answer in {TIMEOUT} s", timed_out=True) from None
    except (NoAnswer, dns.exception.DNSException, OSError) as error:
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


class _Servers:
    """Asked in their order, since the first may know names, or validate, where others do not."""

    def __init__(self, content: bytes) -> None:
        conf = resolv_conf.parse(content)
        self._servers = [Nameserver(address, conf) for address in conf.servers]
        self._turn = min(conf.timeout, TIMEOUT / len(conf.servers))

    async def ask(
        self, question: dns.message.QueryMessage
    ) -> tuple[Nameserver, dns.message.QueryMessage]:
        if len(self._servers) == 1:
            return self._servers[0], await self._servers[0].ask(question)
        for server in self._servers:
            server.recheck()
        waiting = sorted(self._servers, key=lambda server: server.is_down)
        asked: dict[asyncio.Task[Any], Nameserver] = {}
        failures = []
        with contextlib.ExitStack() as tasks:

            def start(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
                tasks.callback(_abandon, task := asyncio.create_task(work))
                return task

            while waiting or asked:  # one whose turn is over may still answer
                turn = []
                if waiting:
                    server = waiting.pop(0)
                    asked[start(server.ask(question))] = server
                    turn = [start(self._wait_out(server))] if waiting else []
                await asyncio.wait([*asked, *turn], return_when=asyncio.FIRST_COMPLETED)
                for task in [task for task in asked if task.done()]:
                    server = asked.pop(task)
                    try:
                        return server, task.result()
                    except NoAnswer as failure:
                        failures.append(str(failure))
        raise NoAnswer(", ".join(dict.fromkeys(failures)))

    async def _wait_out(self, server: Nameserver) -> None:
        """Returns when the server's turn is over, which is soon if it answers nothing at all."""
        started = time.monotonic()
        await asyncio.sleep(_PROBE_AFTER)
        if server.heard_at < started:
            await server.probe(_PROBE_TIMEOUT)
        if server.heard_at < started:
            server.is_down = True
        else:
            await asyncio.sleep(started + self._turn - time.monotonic())


_servers = functools.lru_cache(maxsize=1)(_Servers)  # what we know lasts until the file changes


def _abandon(task: asyncio.Task[Any]) -> None:
    if not task.cancel() and not task.cancelled():
        task.exception()  # or asyncio would log it

"""Where this host stands among a domain's mail exchangers."""

import asyncio
import enum
from collections.abc import Sequence
from dataclasses import dataclass

from idmx_milter.admin.publication import ask_all
from idmx_milter.config.model import Config
from idmx_milter.net import resolver
from idmx_milter.net.addresses import address_records
from idmx_milter.net.resolver import DnsError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.domain import Domain

_MOST = 10


class Standing(enum.Enum):
    FIRST = enum.auto()  # or there is no MX record
    BACKUP = enum.auto()
    BEHIND = enum.auto()  # SMTP mail goes elsewhere, as to a gateway
    HOST_NAME = enum.auto()  # no mail domain, but a name of this host without an MX record


@dataclass(frozen=True)
class Exchangers:
    standing: Standing
    first: str  # the name of the most preferred
    others: dict[str, str]  # the name for each address that is not this host's


def exchangers_of(
    domains: Sequence[Domain], config: Config, snapshot: PostfixSnapshot
) -> dict[Domain, Exchangers | DnsError]:
    return dict(zip(domains, ask_all(_Survey(config, snapshot).ask, domains), strict=True))


class _Survey:
    def __init__(self, config: Config, snapshot: PostfixSnapshot) -> None:
        self._snapshot = snapshot
        # Behind NAT, only the addresses of these names tell which public one is ours.
        served = config.inbound.hostnames if config.inbound else ()
        self._own_names = {snapshot.settings["myhostname"].lower()}
        self._own_names |= {name.partition(":")[0] for name in served}
        self._lookups: dict[str, asyncio.Task[tuple[list[str], float]]] = {}

    async def ask(self, domain: Domain) -> Exchangers:
        records = (await resolver.query(domain, "MX")).values
        if not records:
            standing = Standing.HOST_NAME if domain in self._own_names else Standing.FIRST
            return Exchangers(standing, domain, {})
        ranked = sorted((r.preference, r.exchange.to_text(True).lower()) for r in records)[:_MOST]
        names = [*{name for _, name in ranked} | self._own_names]
        answers = await asyncio.gather(*map(self._addresses, names), return_exceptions=True)
        found = {n: a if isinstance(a, list) else [] for n, a in zip(names, answers, strict=True)}
        own = {address for name in self._own_names for address in found[name]}
        own |= {a for each in found.values() for a in each if self._snapshot.is_own_address(a)}
        ranks = [rank for rank, n in ranked if n in self._own_names or own.intersection(found[n])]
        others = {a: name for _, name in ranked for a in found[name] if a not in own}
        if ranks and ranks[0] == ranked[0][0]:
            return Exchangers(Standing.FIRST, ranked[0][1], others)
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer  # that name may be this host
        return Exchangers(Standing.BACKUP if ranks else Standing.BEHIND, ranked[0][1], others)

    async def _addresses(self, name: str) -> list[str]:
        if name not in self._lookups:
            self._lookups[name] = asyncio.create_task(address_records(name))
        return (await self._lookups[name])[0]

"""Where this host stands among a domain's mail exchangers."""

import asyncio
import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from idmx_milter.net import resolver
from idmx_milter.net.addresses import address_records
from idmx_milter.protocol.domain import Domain

_MOST = 10


class Standing(enum.Enum):
    FIRST = enum.auto()  # or DNS names none yet
    BACKUP = enum.auto()
    BEHIND = enum.auto()  # SMTP mail goes elsewhere, as to a gateway
    HOST_NAME = enum.auto()  # no mail domain, but a name of this host without an MX record


@dataclass(frozen=True)
class Exchangers:
    standing: Standing
    first: str  # the name of the most preferred
    others: dict[str, str]  # the name for each address that is not this host's


class Survey:
    def __init__(
        self, own_names: Iterable[str], is_own_address: Callable[[str], bool] = lambda _: False
    ) -> None:
        """Behind NAT, only the addresses of `own_names` tell which public one is ours."""
        self._own_names = {name.partition(":")[0].lower() for name in own_names}
        self._is_own_address = is_own_address
        self._lookups: dict[str, asyncio.Task[tuple[list[str], float]]] = {}

    async def ask(self, domain: Domain, implicit: bool) -> Exchangers:
        """With `implicit`, a domain that has an address but no MX record is its own exchanger."""
        records = (await resolver.query(domain, "MX")).values
        ranked = sorted((r.preference, r.exchange.to_text(True).lower()) for r in records)[:_MOST]
        if not ranked:
            if domain in self._own_names:
                return Exchangers(Standing.HOST_NAME, domain, {})
            if not (implicit and await self._addresses(domain)):
                return Exchangers(Standing.FIRST, domain, {})
            ranked = [(0, domain)]
        names = [*{name for _, name in ranked} | self._own_names]
        answers = await asyncio.gather(*map(self._addresses, names), return_exceptions=True)
        found = {n: a if isinstance(a, list) else [] for n, a in zip(names, answers, strict=True)}
        own = {address for name in self._own_names for address in found[name]}
        own |= {a for each in found.values() for a in each if self._is_own_address(a)}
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

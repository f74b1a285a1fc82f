"""The routes table: the coarse filter that keeps other mail away from the policy daemon."""

import asyncio
from collections.abc import Iterable

from idmx_milter.postfix.instance import Postfix
from idmx_milter.protocol.domain import Domain, spellings


class RoutesTable:
    """Written only through postmap, which knows Postfix's locking."""

    def __init__(self, postfix: Postfix, name: str) -> None:
        self._postfix = postfix
        self._name = name
        self.lock = (
            asyncio.Lock()
        )  # held while the table and the stored routes are changed together

    async def add(self, domains: Iterable[Domain]) -> None:
        lines = [f"{spelling} {domain}" for domain in domains for spelling in spellings(domain)]
        await self._postmap("-i", "-r", lines=lines)

    async def remove(self, domains: Iterable[Domain]) -> None:
        lines = [spelling for domain in domains for spelling in spellings(domain)]
        await self._postmap("-d", "-", lines=lines)

    async def domains(self) -> set[Domain]:
        listing = await self._postmap("-s", lines=[])
        return {Domain(line.split()[-1]) for line in listing.splitlines()}

    async def _postmap(self, *options: str, lines: list[str]) -> str:
        return await asyncio.to_thread(
            self._postfix.run, "postmap", *options, self._name, lines=lines, quiet_statuses=(0, 1)
        )

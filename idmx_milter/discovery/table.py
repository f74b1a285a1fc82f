"""The routes table: the coarse filter that keeps other mail away from the policy daemon."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

from idmx_milter.discovery import table_file
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.protocol.domain import Domain, spellings


class RoutesTable:
    """Written only through postmap, which knows Postfix's locking."""

    def __init__(self, postfix: Postfix, name: str) -> None:
        self._postfix = postfix
        self._name = name
        self.path = Path(f"{name.removeprefix('lmdb:')}.lmdb")
        self.lock = asyncio.Lock()  # held while the table and the stored routes change together

    async def add(self, domains: Iterable[Domain]) -> None:
        await self._change("-i", "-r", lines=table_file.entries(domains))

    async def remove(self, domains: Iterable[Domain]) -> None:
        lines = [spelling for domain in domains for spelling in spellings(domain)]
        await self._change("-d", "-", lines=lines)

    async def domains(self) -> set[Domain]:
        return await asyncio.to_thread(table_file.read, self._postfix, self.path)

    async def _change(self, *options: str, lines: list[str]) -> None:
        table_file.require(self.path)  # or postmap would start a table of these lines alone
        await asyncio.to_thread(
            self._postfix.run, "postmap", *options, self._name, lines=lines, quiet_statuses=(0, 1)
        )

"""Whether the milter sees all that Postfix does to mail that is submitted on a port."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from idmx_milter.postfix.direct.header_checks import Disclosure, disclosure
from idmx_milter.postfix.direct.hold_reasons import reasons_for, submission_services, tables_of
from idmx_milter.postfix.direct.rewriting import Addressing, RewritingTables
from idmx_milter.postfix.direct.table_results import files_of
from idmx_milter.postfix.direct.vouching import vouched
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.threads import ask_tables
from idmx_milter.runtime.caches import BatchCache, LookupCache
from idmx_milter.runtime.stamps import Stamps, stamps_of

_RECHECK = 10  # an earlier milter can change without any file of Postfix changing


@dataclass(frozen=True)
class Port:
    """The smtpd services that may be listening there."""

    clear: bool  # none of them has a step that we cannot see
    rewritten: BatchCache[Addressing, set[str]] | None = None  # if it has such tables
    # What our Received field may tell, by the strictest of them.
    told_of_login: Disclosure = Disclosure.NOTHING
    told_of_others: Disclosure = Disclosure.NOTHING


class _Question(NamedTuple):
    postfix: PostfixSnapshot
    number: int | None
    despite: frozenset[str]
    stamps: Stamps  # so that a new HOLD in a table counts from the next message


class PortChecks:
    def __init__(self) -> None:
        self._ports = LookupCache(_look_up)

    async def check(
        self, postfix: PostfixSnapshot, number: int | None, despite: frozenset[str]
    ) -> Port:
        stamps = stamps_of(_table_files(postfix))
        return await self._ports.get(_Question(postfix, number, despite, stamps))

    def is_held(
        self, postfix: PostfixSnapshot, number: int | None, despite: frozenset[str]
    ) -> bool:
        """Whether its mail was lately found to need the queue. For any thread."""
        asked = postfix, number, despite
        return any(known[:3] == asked and not port.clear for known, port in self._ports.items())


@functools.lru_cache(1)
def _table_files(postfix: PostfixSnapshot) -> list[Path]:
    settings = postfix.settings
    tables = {table for s in submission_services(settings) for table in tables_of(settings, s)}
    return [file for table in tables for file in files_of(table)]


async def _look_up(question: _Question) -> tuple[Port, float]:
    return await ask_tables(lambda: _judge(question)), _RECHECK


def _judge(question: _Question) -> Port:
    postfix = question.postfix
    services = submission_services(postfix.settings, question.number)
    exempt = vouched(question.despite, postfix.settings)
    if not services or any(next(reasons_for(postfix, s, exempt), None) for s in services):
        return Port(False)
    tables = RewritingTables.of(postfix, services)
    lookups = BatchCache(lambda messages: ask_tables(lambda: tables.rewritten(messages)), 0)
    told = (min(disclosure(postfix, s, login) for s in services) for login in (True, False))
    return Port(True, lookups if tables else None, *told)

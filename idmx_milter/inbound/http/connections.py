"""Closes connections that are silent, or too many. granian only stops accepting at a total."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from idmx_milter.config.model import Inbound
from idmx_milter.inbound.http.descriptors import Descriptors, Peer, usual_limit
from idmx_milter.inbound.request import Address, parse_address, source_of
from idmx_milter.runtime.listen import Listen

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 10_000
CONNECTIONS_PER_SOURCE = 256
FIRST_REQUEST_WITHIN = 10
# Longer than clients keep an idle connection, so that closing seldom crosses a request.
LONGEST_IDLE = 300
_CROWDED_PAUSE = 0.05


def connection_limit() -> int:
    """Half of the descriptors are left for spool files, DNS, Postfix and the store."""
    return min(MAX_CONNECTIONS, usual_limit() // 2)


@dataclass(eq=False, slots=True)
class Connection:
    source: str
    idle_since: float
    requests: int = 0  # under way
    used: bool = False

    def end_request(self) -> None:
        self.requests -= 1
        self.idle_since = time.monotonic()


def surplus(connections: Collection[Connection], limit: int, now: float) -> dict[Connection, str]:
    """Those to close, each with the reason. One with a request under way is never among them."""
    closing = {}
    held = Counter(connection.source for connection in connections if connection.requests)
    places = []  # of each idle connection, its place among those of its source
    for connection in sorted(connections, key=lambda c: c.idle_since, reverse=True):
        if connection.requests:
            continue
        if now - connection.idle_since > (
            LONGEST_IDLE if connection.used else FIRST_REQUEST_WITHIN
        ):
            closing[connection] = "idle" if connection.used else "silent"
        elif held[connection.source] >= CONNECTIONS_PER_SOURCE:
            closing[connection] = "share"
        else:
            held[connection.source] += 1
            places.append((held[connection.source], connection))
    if (excess := held.total() - limit) > 0:
        places.sort(key=lambda entry: entry[0])
        closing |= {connection: "total" for _, connection in places[-excess:]}
    return closing


class Connections:
    def __init__(self, descriptors: Descriptors) -> None:
        self._descriptors = descriptors
        self._open: dict[tuple[Address, int], Connection] = {}

    def begin_request(self, peer: Peer) -> Connection:
        connection = self._connection(peer)
        connection.requests += 1
        connection.used = True
        return connection

    async def thin(self, inbound: Inbound) -> None:
        """Call this every second. It goes on for as long as newcomers wait for room."""
        if not isinstance(inbound.listen, Listen):
            return
        closed: Counter[tuple[str, str]] = Counter()
        for _ in range(20):
            closing = await self._close_surplus(inbound, inbound.listen.port)
            closed.update((reason, connection.source) for connection, reason in closing.items())
            if not self._descriptors.exhausted and not {"total", "share"} & set(closing.values()):
                break
            await asyncio.sleep(_CROWDED_PAUSE)
        _log(closed)

    async def _close_surplus(self, inbound: Inbound, port: int) -> dict[Connection, str]:
        began = time.monotonic()
        accepted = {
            self._connection(link.peer): link
            for link in await asyncio.to_thread(self._descriptors.accepted_on, port)
            if not inbound.trusts(parse_address(link.peer[0]))
        }
        self._open = {
            peer: connection
            for peer, connection in self._open.items()
            if connection in accepted or connection.requests or connection.idle_since > began
        }
        closing = surplus(accepted, connection_limit(), time.monotonic())
        reserve_begins = usual_limit()
        for connection, link in accepted.items():
            if link.descriptor >= reserve_begins and not connection.requests:
                closing[connection] = "total"
        # On the event loop, so that none of them begins a request meanwhile.
        self._descriptors.shut_down(accepted[connection] for connection in closing)
        self._descriptors.manage_reserve()
        return closing

    def _connection(self, peer: Peer) -> Connection:
        key = parse_address(peer[0]), peer[1]
        if (connection := self._open.get(key)) is None:
            connection = self._open[key] = Connection(source_of(key[0]), time.monotonic())
        return connection


def _log(closed: Counter[tuple[str, str]]) -> None:
    """One line for each reason, however many sources there are."""
    for reason, level, text in (
        ("silent", logging.INFO, "closed {count} connections without a request, most from {most}"),
        ("share", logging.WARNING, "{most} has too many connections; closed {count}"),
        ("total", logging.WARNING, "at the limit of connections; closed {count}, most from {most}"),
    ):
        if sources := Counter({source: n for (why, source), n in closed.items() if why == reason}):
            log.log(
                level, "%s", text.format(count=sources.total(), most=sources.most_common(1)[0][0])
            )

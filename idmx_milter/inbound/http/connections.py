"""Which connections are closed, because they are silent or too many."""

import logging
import resource
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 10_000
CONNECTIONS_PER_SOURCE = 256
FIRST_REQUEST_WITHIN = 10
# Longer than clients keep an idle connection, so that closing seldom crosses a request.
LONGEST_IDLE = 300


def connection_limit() -> int:
    """The other descriptors are for newcomers, spool files, DNS, Postfix and the store."""
    return min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 8)


@dataclass(eq=False, slots=True)
class Connection:
    source: str
    idle_since: float
    requests: int = 0  # under way
    used: bool = False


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


def log_closed(closed: Counter[tuple[str, str]]) -> None:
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

"""The domains that send to us: whether a list names one, and how its mail has fared."""

import time
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from idmx_milter.inbound.counts import KEPT_DAYS
from idmx_milter.inbound.notes import read_notes, write_notes
from idmx_milter.protocol.domain import Domain, parents

MOST_SENDERS = 2000
_FILE = "senders.json"


def is_listed(domain: Domain, listed: Set[str]) -> bool:
    """An entry with a leading dot stands for its subdomains."""
    return domain in listed or any(f".{parent}" in listed for parent in parents(domain))


@dataclass(slots=True)
class SenderCounts:
    accepted: int = 0  # messages, for at least one recipient
    refused: int = 0  # for good, and for all
    last_seen: int = 0


def read_senders(directory: Path) -> dict[str, SenderCounts]:
    """The busiest first."""
    rows = read_notes(directory / _FILE, "domains", lambda row: SenderCounts(*map(int, row)))
    return _foremost(rows, MOST_SENDERS)


class Senders:
    def __init__(self, directory: Path) -> None:
        self._path = directory / _FILE
        self._counts = read_senders(directory)
        self._changed = False

    def count(self, domain: Domain, accepted: bool) -> None:
        if domain not in self._counts and len(self._counts) >= MOST_SENDERS:
            # Anybody can invent subdomains. They push out only each other, and the least busy.
            self._counts = _foremost(self._counts, MOST_SENDERS * 3 // 4)
        counts = self._counts.setdefault(domain, SenderCounts())
        counts.accepted += accepted
        counts.refused += not accepted
        counts.last_seen = int(time.time())
        self._changed = True

    def save(self) -> None:
        if self._changed:
            self._counts = _foremost(self._counts, MOST_SENDERS)
            rows = {name: (c.accepted, c.refused, c.last_seen) for name, c in self._counts.items()}
            write_notes(self._path, "domains", rows)
            self._changed = False


def _foremost(senders: dict[str, SenderCounts], most: int) -> dict[str, SenderCounts]:
    oldest = time.time() - KEPT_DAYS * 86_400
    recent = [(name, counts) for name, counts in senders.items() if counts.last_seen >= oldest]
    recent.sort(key=lambda entry: (entry[1].accepted, entry[1].refused), reverse=True)
    return dict(recent[:most])

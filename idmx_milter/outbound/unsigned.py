"""Our sender domains whose mail went by SMTP for want of a published key."""

import contextlib
import json
import time
from dataclasses import astuple, dataclass
from pathlib import Path

from idmx_milter.protocol.domain import Domain, parse_domain
from idmx_milter.protocol.text import sanitize

MOST_DOMAINS = 200
NO_KEY_FOR = "there is no signing key for "
_FILE = "unsigned.json"
_KEPT_FOR = 7 * 86_400
_REFRESHED_AFTER = 3600


@dataclass(frozen=True)
class UnsignedDomain:
    domain: Domain
    seen_at: float  # at most an hour before its last such message
    reason: str


def no_key(domain: Domain) -> str:
    return (
        f"{NO_KEY_FOR}{domain}; for a domain of yours, run 'postfix-idmx key new {domain}',"
        " or 'postfix-idmx setup' if config.toml covers it already"
    )


def unsigned_domains(directory: Path) -> list[UnsignedDomain]:
    """Those of the last week, the latest first. The file is only a hint, and may be lost."""
    try:
        rows = [
            UnsignedDomain(parse_domain(domain), float(seen_at), sanitize(reason, 400))
            for domain, seen_at, reason in json.loads((directory / _FILE).read_text())
        ]
    except (OSError, ValueError, TypeError, AttributeError):
        return []
    return [row for row in rows if row.seen_at > time.time() - _KEPT_FOR]


class UnsignedLog:
    """Writes only when something is new, so not for each message."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / _FILE
        self._rows = {row.domain: row for row in unsigned_domains(directory)}

    def note(self, domain: Domain, reason: str) -> None:
        known, now = self._rows.get(domain), time.time()
        if not known or known.seen_at < now - _REFRESHED_AFTER:
            self._rows.pop(domain, None)
            self._rows = {domain: UnsignedDomain(domain, now, reason), **self._rows}
            while len(self._rows) > MOST_DOMAINS:
                self._rows.popitem()
            self._save()

    def forget(self, domain: Domain) -> None:
        if self._rows.pop(domain, None):
            self._save()

    def _save(self) -> None:
        draft = self._path.with_suffix(".new")
        with contextlib.suppress(OSError):
            draft.write_text(json.dumps([astuple(row) for row in self._rows.values()]))
            draft.replace(self._path)

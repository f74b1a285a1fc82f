"""What was lately wrong with some domains, in a small file for `status`. It may be lost."""

import contextlib
import json
import time
from dataclasses import astuple, dataclass
from pathlib import Path

from idmx_milter.protocol.domain import Domain, parse_domain
from idmx_milter.protocol.text import sanitize

REHEARSAL_FILE = "rehearsal.json"  # the domains for which IDMX would have failed in observe mode
MOST_DOMAINS = 200
_KEPT_FOR = 7 * 86_400
_REFRESHED_AFTER = 3600


@dataclass(frozen=True)
class Note:
    domain: Domain
    seen_at: float  # at most an hour before it was last seen
    reason: str


def read_notes(path: Path) -> list[Note]:
    """Those of the last week, the latest first."""
    try:
        rows = [
            Note(parse_domain(domain), float(seen_at), sanitize(reason, 400))
            for domain, seen_at, reason in json.loads(path.read_text())
        ]
    except (OSError, ValueError, TypeError, AttributeError):
        return []
    return [row for row in rows if row.seen_at > time.time() - _KEPT_FOR]


class Notes:
    """Writes only when something is new, so not for each message."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows = {row.domain: row for row in read_notes(path)}

    def note(self, domain: Domain, reason: str) -> None:
        known, now = self._rows.get(domain), time.time()
        if not known or known.seen_at < now - _REFRESHED_AFTER:
            self._rows.pop(domain, None)
            self._rows = {domain: Note(domain, now, reason), **self._rows}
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

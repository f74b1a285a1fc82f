"""Since when the border has been closed, kept across restarts in border.json."""

import hashlib
import json
import logging
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from idmx_milter.postfix.border import processes as border_processes
from idmx_milter.postfix.border.backlog import Backlog, list_messages
from idmx_milter.postfix.border.gaps import RUN_SETUP, Border, Gap
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.domain import Domain, spellings

log = logging.getLogger(__name__)

RECORD_FILE = "border.json"
_RETRY_AFTER_ERROR = 5
_SURVEY_WHEN_IDLE = 5
_SURVEY_SHARE = 20  # listing the queue unasked takes at most this fraction of the time
_ON_ITS_WAY = 10  # seconds that the first message of a new domain may take to reach us
_MOST_ADMITTED = 20_000


@dataclass(frozen=True)
class BorderRecord:
    """It exists only while the border is closed. Losing it makes a backlog of the queue."""

    terms: str
    rules_changed_at: float
    backlog: list[tuple[str, int, int, int]]
    admitted: list[str] = field(default_factory=list)  # see BorderWatch.admit


def read_record(directory: Path, snapshot: PostfixSnapshot) -> BorderRecord | None:
    """None too if Postfix's files have changed since, for the rule may have been away."""
    try:
        record = BorderRecord(**json.loads((directory / RECORD_FILE).read_text()))
        Backlog(record.backlog)
        set(map(str.lower, record.admitted))
    except (OSError, ValueError, TypeError):
        return None
    return record if record.rules_changed_at == snapshot.rules_changed_at else None


class BorderWatch:
    """Its methods block, apart from `is_due`, and must not run at the same time."""

    def __init__(self, directory: Path, snapshot: PostfixSnapshot) -> None:
        self._path = directory / RECORD_FILE
        self._saved = read_record(directory, snapshot)
        self._terms = self._saved.terms if self._saved else None  # None while there is a gap
        self.backlog = Backlog(self._saved.backlog if self._saved else [])
        self.admitted = set(self._saved.admitted if self._saved else [])
        self.border: Border | None = None
        self.gap: Gap | None = None
        self.snapshot = snapshot  # the last one reviewed
        self.surveyed_at = 0.0  # when the last listing of the queue began
        self.queue_length = 0  # in that listing
        self._due = 0.0
        self.review(snapshot)

    def is_due(self) -> bool:
        return time.monotonic() >= self._due or (self.gap is None and not self._path.exists())

    def review(self, snapshot: PostfixSnapshot, missed_edits: bool = False) -> None:
        self._due = float("inf")
        if missed_edits:
            self._terms = None
        try:
            gap = self._find_gap(snapshot)
        except (PostfixError, OSError) as error:
            gap = Gap(str(error), "see 'postfix-idmx doctor'")
            self._due = time.monotonic() + _RETRY_AFTER_ERROR
        if gap and gap != self.gap:
            log.warning("signing nothing, so all mail goes by SMTP: %s; %s", gap.cause, gap.remedy)
        elif self.gap and not gap:
            log.info("signing again: Postfix marks mail from outside")
        if gap:
            self._terms = None
        self.gap, self.snapshot = gap, snapshot
        if not gap and self.backlog.has(None):
            try:
                self.survey()
            except PostfixError:  # whoever needs the answer asks again
                self._due = time.monotonic() + _RETRY_AFTER_ERROR
        self._save()

    def survey(self) -> None:
        """Brings the backlog up to date. Raises PostfixError."""
        assert self.border
        started = time.monotonic()
        listing = list_messages(self.snapshot.postfix)
        self.backlog.follow(listing, self.border.changes_senders)
        self.surveyed_at, self.queue_length, now = started, listing.length, time.monotonic()
        pause = max(_SURVEY_WHEN_IDLE, (now - started) * _SURVEY_SHARE)
        self._due = now if self.backlog.is_delivering(None) and now - started < 0.5 else now + pause
        self._save()

    def admit(self, domain: Domain) -> None:
        """For a domain that has turned up in a table. Raises PostfixError.

        Nobody knows since when it is there, so its queued mail may lack the mark.
        """
        listing = list_messages(self.snapshot.postfix)
        self.backlog.add(listing, spellings(domain), time.time() - _ON_ITS_WAY)
        self.admitted = {domain, *(self.admitted if len(self.admitted) < _MOST_ADMITTED else ())}
        if self.backlog.has(None):
            self._due = min(self._due, time.monotonic() + _SURVEY_WHEN_IDLE)
        self._save()

    def dismiss(self, domain: Domain) -> None:
        """For a domain that has left its table."""
        self.admitted = self.admitted - {domain}
        self._save()

    def _find_gap(self, snapshot: PostfixSnapshot) -> Gap | None:
        if not self.border or self.border.snapshot is not snapshot:
            self.border = Border(snapshot)
        if self.border.gaps:
            return self.border.gaps[0]
        terms = hashlib.sha256(self.border.terms.encode(errors="replace")).hexdigest()
        if terms == self._terms:
            return None
        if gap := listing_gap(snapshot):
            return gap
        if gap := border_processes.lag(snapshot):
            self._due = 0
            return gap
        self.backlog, self._terms = Backlog.of(list_messages(snapshot.postfix)), terms
        self.admitted = set()
        return None

    def _save(self) -> None:
        changed_at, rows = self.snapshot.rules_changed_at, self.backlog.rows()
        admitted = sorted(self.admitted)
        record = BorderRecord(self._terms, changed_at, rows, admitted) if self._terms else None
        try:
            if record is None:
                self._path.unlink(missing_ok=True)
            elif record != self._saved or not self._path.exists():
                self._path.unlink(missing_ok=True)  # better none than an old one
                self._path.write_text(json.dumps(asdict(record)))
            self._saved = record
        except OSError:
            self._due = min(self._due, time.monotonic() + _RETRY_AFTER_ERROR)


def listing_gap(snapshot: PostfixSnapshot) -> Gap | None:
    name = snapshot.settings["showq_service_name"]
    if snapshot.settings.service(name):
        return None
    return Gap(f"master.cf lacks the service {name}, so the queue cannot be listed", RUN_SETUP)

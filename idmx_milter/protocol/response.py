"""An HTTP response, and the fields in it that speak of time (RFC 9110)."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime

from idmx_milter.protocol import documents
from idmx_milter.protocol.problems import TYPE_PREFIX, Problem

LONGEST_WAIT = 2**31  # seconds; far past give-up, and small enough to store
_SECONDS = re.compile(r"[0-9]{1,30}")


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    fields: Mapping[str, str]  # by lower-case name
    body: bytes  # empty if it broke off or was too long

    def problem(self) -> Problem:
        return Problem.read(self._document())

    def has_problem_document(self) -> bool:
        """Of IDMX's (errors §1). One of another type is a proxy's."""
        return self.problem().uri.startswith(TYPE_PREFIX)

    def _document(self) -> object:
        try:
            return documents.decode_object(self.body)
        except ValueError:
            return None

    def age(self) -> int:
        value = self.fields.get("age", "")
        return int(value) if _SECONDS.fullmatch(value) else 0

    def clock_offset(self, now: float) -> float:
        """How far the peer's clock is ahead of ours; 0 if it does not say.

        A cache may keep the origin's Date or write a new one, so Age only widens what is on time.
        """
        date = parse_date(self.fields.get("date", ""))
        return 0 if date is None else max(date - now, min(0, date + self.age() - now))

    def retry_after(self, now: float) -> float:
        """Seconds to wait (§10.2.3). A date is read on the peer's clock."""
        value = self.fields.get("retry-after", "").strip()
        if _SECONDS.fullmatch(value):
            return min(int(value), LONGEST_WAIT)
        date = parse_date(value)
        return 0 if date is None else min(max(0, date - now - self.clock_offset(now)), LONGEST_WAIT)


def parse_date(text: str) -> float | None:
    """An HTTP or mail date as Unix time."""
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return (date if date.tzinfo else date.replace(tzinfo=UTC)).timestamp()

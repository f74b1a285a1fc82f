"""The bridge's daily counts, for `status`."""

import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from idmx_milter.inbound.notes import read_notes, write_notes

KEPT_DAYS = 30
_FILE = "counts.json"


def read_counts(directory: Path) -> Counter[str]:
    return sum(_recent_days(directory / _FILE).values(), Counter())


class DailyCounts:
    """`totals` gives the counts since the process started, so a request costs nothing more."""

    def __init__(self, directory: Path, totals: Callable[[], Counter[str]]) -> None:
        self._path = directory / _FILE
        self._totals = totals
        self._saved = Counter[str]()

    def save(self) -> None:
        totals = self._totals()
        if new := totals - self._saved:
            days = _recent_days(self._path)
            days.setdefault(str(_today()), Counter()).update(new)
            write_notes(self._path, "days", days)
            self._saved = totals


def _recent_days(path: Path) -> dict[str, Counter[str]]:
    days = read_notes(path, "days", lambda day: Counter({k: int(n) for k, n in day.items()}))
    oldest = _today() - KEPT_DAYS
    return {day: counts for day, counts in days.items() if day.isdecimal() and int(day) >= oldest}


def _today() -> int:
    return int(time.time() // 86_400)

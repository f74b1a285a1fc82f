"""The bridge's daily counts, for `status`. They are kept on this host, whatever the store is."""

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

log = logging.getLogger(__name__)

KEPT_DAYS = 30
_FILE = "counts.json"
_SAVE_EVERY = 2

Days = dict[int, Counter[str]]


def read_counts(directory: Path) -> Counter[str]:
    return sum(_recent(_read(directory / _FILE)).values(), Counter())


class DailyCounts:
    """`totals` gives the counts since the process started, so a request costs nothing more."""

    def __init__(self, directory: Path, totals: Callable[[], Counter[str]]) -> None:
        self._path = directory / _FILE
        self._totals = totals
        self._saved = Counter[str]()

    async def keep(self) -> None:
        """One round of a chore. It also saves when it is cancelled, as the bridge stops."""
        try:
            await asyncio.sleep(_SAVE_EVERY)
        except asyncio.CancelledError:
            try:
                self._save()
            except OSError as error:
                log.warning("the counts: %s", error)
            raise
        self._save()

    def _save(self) -> None:
        totals = self._totals()
        if new := totals - self._saved:
            days = _recent(_read(self._path))
            days.setdefault(_today(), Counter()).update(new)
            draft = self._path.with_suffix(".new")
            draft.write_text(json.dumps({"version": 1, "days": days}))
            draft.replace(self._path)
            self._saved = totals


def _read(path: Path) -> Days:
    try:
        stored = json.loads(path.read_text())["days"]
        return {
            int(day): Counter({name: int(count) for name, count in counts.items()})
            for day, counts in stored.items()
        }
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError, AttributeError):
        log.warning("%s is damaged; the counts of received mail start at zero", path)
        return {}


def _recent(days: Days) -> Days:
    return {day: counts for day, counts in days.items() if day >= _today() - KEPT_DAYS}


def _today() -> int:
    return int(time.time() // 86_400)

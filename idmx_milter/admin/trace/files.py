"""A log file and those that it was rotated to, searched a page at a time from either end."""

import contextlib
import itertools
import re
import time
import zlib
from collections.abc import Collection, Generator, Iterator
from datetime import datetime
from pathlib import Path

from idmx_milter.admin.trace.log import Line, UnreadableLog, printable
from idmx_milter.admin.trace.pages import Page, pages_of

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
# Matched at the start of a line, so that no text within a line can pass for another.
_TIME = re.compile(
    r"(?:(?P<rfc3339>\d{4}-\d\d-\d\dT\S+)"
    rf"|(?P<month>{'|'.join(_MONTHS)}) +(?P<day>\d\d?) (?P<clock>\d\d:\d\d:\d\d)\S*) "
)
_HOST = r"\S+ (?:mail\.\w+ )?"  # BusyBox adds the priority
_LINE = re.compile(rf"{_TIME.pattern}{_HOST}(?P<program>[^\s\[]+)\[\d+\]: (?P<text>.*)")
_FIRST_TIME = re.compile(f"(?m)^{_TIME.pattern}")
_DAY = 86_400


class LogFiles:
    """Page 0 is the newest. An older file is opened only once a search gets that far."""

    def __init__(self, path: Path, since: float, open_files: contextlib.ExitStack) -> None:
        self.name = str(path)
        self.unread: list[str] = []
        self._since = since
        self._open_files = open_files
        self._pages: list[Page] = []
        rotations = _rotations_of(path, since)
        try:
            # Postfix makes the file anew only when it next has something to log.
            newest = self._open(path) if path.exists() or not rotations else []
        except (OSError, zlib.error) as error:
            raise UnreadableLog(_failure(path, error)) from None
        self._older = self._recent(itertools.chain(newest, self._rotated(rotations)))

    def find(
        self,
        words: Collection[str],
        first_page: int | None = None,
        last_page: int | None = None,
        newest_first: bool = False,
    ) -> Generator[Line, None, None]:
        needles = {word.encode().lower() for word in words}
        pages = self._back_from(min(last_page or 0, 0), first_page)
        for number, page in pages if newest_first else reversed(list(pages)):
            text = page.read()
            for start in sorted(_line_starts(text.lower(), needles), reverse=newest_first):
                found = _LINE.match(printable(text[start : text.index(b"\n", start)].rstrip()))
                if found and (at := _time_of(found, page.modified)) >= self._since:
                    yield Line(number, start, at, found["program"], found["text"])

    def _back_from(self, last: int, first: int | None) -> Iterator[tuple[int, Page]]:
        for number in itertools.count(last, -1) if first is None else range(last, first - 1, -1):
            self._pages += itertools.islice(self._older, max(0, 1 - number - len(self._pages)))
            if -number >= len(self._pages):
                return
            yield number, self._pages[-number]

    def _recent(self, pages: Iterator[Page]) -> Iterator[Page]:
        for page in pages:
            yield page
            if 0 < _beginning_of(page) < self._since:
                return

    def _open(self, path: Path) -> list[Page]:
        """Newest first. The file stays open, and so the same to us if it is rotated meanwhile."""
        pages = pages_of(self._open_files.enter_context(path.open("rb")))[::-1]
        if pages and pages[0].head() and not any(map(_beginning_of, pages[:2])):
            raise OSError("its lines are in no format that syslog or Postfix writes by default")
        return pages

    def _rotated(self, files: list[Path]) -> Iterator[Page]:
        for file in files:
            try:
                yield from self._open(file)
            except (OSError, zlib.error) as error:
                self.unread.append(_failure(file, error))


def _rotations_of(path: Path, since: float) -> list[Path]:
    """Newest first: logrotate's .1, .2.gz and -20270102, and Postfix's .20270102-120000.gz."""
    name = re.compile(rf"{re.escape(path.name)}[.-](?:(?P<count>\d{{1,4}})(?:\.\D\w*)?|.*\d.*)")
    files = []
    for file in path.parent.glob("*"):
        being_compressed = file.suffix == ".gz" and file.with_suffix("").exists()
        if (found := name.fullmatch(file.name)) and not being_compressed:
            with contextlib.suppress(FileNotFoundError):
                files.append((-int(found["count"] or 0), file.stat().st_mtime, file))
    return [file for _, modified, file in sorted(files, reverse=True) if modified >= since]


def _line_starts(text: bytes, needles: Collection[bytes]) -> set[int]:
    starts = set()
    for needle in needles:
        at = 0
        while (at := text.find(needle, at)) >= 0:
            starts.add(text.rfind(b"\n", 0, at) + 1)
            at += len(needle)
    return starts


def _beginning_of(page: Page) -> float:
    found = _FIRST_TIME.search(page.head().decode(errors="replace"))
    return _time_of(found, page.modified) if found else 0


def _time_of(found: re.Match[str], modified: float) -> float:
    """0 if it is no time. One without a year is the latest that its file can hold."""
    if found["rfc3339"]:
        try:
            return datetime.fromisoformat(found["rfc3339"]).timestamp()
        except ValueError:
            return 0
    month, day = _MONTHS.index(found["month"]) + 1, int(found["day"])
    hour, minute, second = map(int, found["clock"].split(":"))
    latest = time.localtime(modified + _DAY)  # a container may log in another time zone
    year = latest.tm_year - ((month, day) > (latest.tm_mon, latest.tm_mday))
    return time.mktime((year, month, day, hour, minute, second, 0, 0, -1))


def _failure(path: Path, error: OSError | zlib.error) -> str:
    advice = "; run it as root" if isinstance(error, PermissionError) else ""
    return f"{path}: {getattr(error, 'strerror', None) or error}{advice}"

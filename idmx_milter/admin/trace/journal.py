"""The mail log in systemd's journal."""

import json
import re
import subprocess
import tempfile
from collections.abc import Collection, Generator
from contextlib import closing

from idmx_milter.admin.trace.log import Line, UnreadableLog, printable

PAGE_SECONDS = 30
_LONGEST_PATTERN = 16_000  # journalctl's PCRE2 compiles none of twice that length
_MAIL = ("--system", "--quiet", "--no-pager", "--all", "SYSLOG_FACILITY=2")
_FORMAT = ("--output=json", "--output-fields=SYSLOG_IDENTIFIER,MESSAGE")


class Journal:
    name = "the journal"

    def __init__(self, journalctl: str, since: float) -> None:
        self.unread: list[str] = []
        self._journalctl = journalctl
        self._since = int(since)

    def last_written(self) -> float | None:
        with closing(self._lines("--lines=1")) as lines:
            return next((line.time for line in lines), None)

    def find(
        self,
        words: Collection[str],
        first_page: int | None = None,
        last_page: int | None = None,
        newest_first: bool = False,
    ) -> Generator[Line, None, None]:
        since = max(self._since, (first_page or 0) * PAGE_SECONDS)
        options = [f"--since=@{since}"]
        if last_page is not None:
            if last_page < since // PAGE_SECONDS:
                return
            options.append(f"--until=@{(last_page + 1) * PAGE_SECONDS - 1}.999999")
        options += ["--reverse"] * newest_first
        pattern = "|".join(map(re.escape, words))
        if len(pattern) <= _LONGEST_PATTERN:
            yield from self._lines(*options, f"--grep={pattern}", "--case-sensitive=no")
        else:
            holds_word = re.compile(pattern, re.IGNORECASE).search
            with closing(self._lines(*options)) as lines:
                yield from (line for line in lines if holds_word(line.text))

    def _lines(self, *options: str) -> Generator[Line, None, None]:
        command = [self._journalctl, *_MAIL, *_FORMAT, *options]
        with (
            tempfile.TemporaryFile() as errors,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as journalctl,
        ):
            try:
                yield from map(_line, journalctl.stdout or ())
            except BaseException:  # the caller may have read enough
                journalctl.kill()
                raise
            status = journalctl.wait()  # also 1, but silently, if no line matches
            errors.seek(0)
            if status and (said := printable(b" ".join(errors.read(500).split()))):
                raise UnreadableLog(f"journalctl: {said.rstrip('.')}")


def _line(printed: bytes) -> Line:
    entry = json.loads(printed)
    microseconds = int(entry["__REALTIME_TIMESTAMP"])
    program, text = (_text(entry.get(field)) for field in ("SYSLOG_IDENTIFIER", "MESSAGE"))
    page, offset = divmod(microseconds, PAGE_SECONDS * 1_000_000)
    return Line(page, offset, microseconds / 1e6, program, text)


def _text(value: object) -> str:
    """journalctl gives what is not printable as a list of bytes."""
    if isinstance(value, list) and all(isinstance(each, int) for each in value):
        return printable(bytes(value))
    return printable(value.encode()) if isinstance(value, str) else ""

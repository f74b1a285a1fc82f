"""Finds where Postfix's log is kept."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from idmx_milter.admin.trace.files import LogFiles
from idmx_milter.admin.trace.journal import Journal
from idmx_milter.admin.trace.log import Log, UnreadableLog

SYSLOG_FILES = ("/var/log/mail.log", "/var/log/maillog", "/var/log/mail/mail.log")
_SYSLOG_LAG = 10


@contextlib.contextmanager
def open_log(file: str, since: float) -> Iterator[Log]:
    """What was logged since then, in that file or else by syslog. Raises UnreadableLog."""
    with contextlib.ExitStack() as open_files:
        source = _regular_file(Path(file)) if file else _syslog(since)
        yield LogFiles(source, since, open_files) if isinstance(source, Path) else source


def _regular_file(path: Path) -> Path:
    # In a container it is often /dev/stdout, which to us means our own output.
    if path.is_relative_to("/dev") or (path.exists() and not path.is_file()):
        raise UnreadableLog(f"{path} is no regular file")
    return path


def _syslog(since: float) -> Path | Journal:
    """A file is quicker to search, but may be left over from a syslog daemon that is gone."""
    files = [(file.stat().st_mtime, file) for file in map(Path, SYSLOG_FILES) if file.is_file()]
    modified, file = max(files, default=(0, None))
    cause = "journalctl is not installed"
    if journalctl := shutil.which("journalctl"):
        journal, cause = Journal(journalctl, since), "the journal has no line about mail"
        try:
            if (journal.last_written() or 0) > modified + _SYSLOG_LAG:
                return journal
        except UnreadableLog as error:
            cause = str(error)
    if not file:
        raise UnreadableLog(f"maillog_file is not set, there is no {SYSLOG_FILES[0]}, and {cause}")
    return file

"""Logs to where Postfix logs, so that one grep finds a message's whole story."""

import contextlib
import logging
import os
import queue
import re
import select
import socket
import threading
import time
from pathlib import Path

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_LOG_MAIL = 2
_SEVERITY = {logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}
_BACKLOG = 10_000  # lines kept for a log daemon that is not reading; later ones are dropped


def start_logging(daemon: str, hostname: str, postlog: Path | None) -> None:
    mail_log = MailLog(f"postfix-idmx/{daemon}[{os.getpid()}]", hostname, postlog)
    standard_error = _StandardError()
    if "JOURNAL_STREAM" in os.environ and not postlog:
        # Each line would reach the journal a second time.
        standard_error.addFilter(lambda record: bool(record.exc_info))
    # The logging HOWTO's "Optimization": nothing is gathered that no line shows.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None
    logging.basicConfig(level=logging.WARNING, handlers=[mail_log, standard_error], force=True)
    for package in ("idmx_milter", "policy_service"):
        logging.getLogger(package).setLevel(logging.INFO)


def _line(record: logging.LogRecord) -> str:
    prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
    cause = f": {record.exc_info[1]!r}" if record.exc_info else ""
    return prefix + _CONTROL.sub("?", record.getMessage() + cause)


class _NeverBlocking(logging.Handler):
    """Writes at once if the reader has room. If not, a thread waits for it, so that mail flows."""

    def __init__(self) -> None:
        super().__init__()
        self._backlog: queue.Queue[bytes] = queue.Queue(_BACKLOG)
        threading.Thread(target=self._write_backlog, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        line = self._render(record).encode(errors="replace")
        if self._backlog.unfinished_tasks or not self._try(line, wait=False):
            with contextlib.suppress(queue.Full):
                self._backlog.put_nowait(line)

    def _write_backlog(self) -> None:
        while True:
            self._try(self._backlog.get(), wait=True)
            self._backlog.task_done()

    def _try(self, line: bytes, wait: bool) -> bool:
        try:
            self._write(line, wait)
        except BlockingIOError:
            return False
        except OSError:
            pass  # the reader is down, and there is nowhere else to say so
        return True

    def _render(self, record: logging.LogRecord) -> str:
        raise NotImplementedError

    def _write(self, line: bytes, wait: bool) -> None:
        raise NotImplementedError


class _StandardError(_NeverBlocking):
    def _render(self, record: logging.LogRecord) -> str:
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        return "\n".join(filter(None, [_line(record), trace])) + "\n"

    def _write(self, line: bytes, wait: bool) -> None:
        # The descriptor is shared with other processes, so it stays in blocking mode.
        if not wait and (len(line) > select.PIPE_BUF or not select.select([], [2], [], 0)[1]):
            raise BlockingIOError
        os.write(2, line)


class MailLog(_NeverBlocking):
    """Sends to postlogd(8) if `maillog_file` is set, and to syslog if not."""

    def __init__(self, tag: str, hostname: str, postlog: Path | None) -> None:
        super().__init__()
        self._tag = tag
        self._host = hostname.partition(".")[0]
        self._postlog = postlog
        self._path = str(postlog or "/dev/log")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)

    def _render(self, record: logging.LogRecord) -> str:
        if self._postlog:
            lead = f"{time.strftime('%b %d %H:%M:%S')} {self._host} "
        else:
            lead = f"<{_LOG_MAIL * 8 + _SEVERITY.get(record.levelno, 3)}>"
        return f"{lead}{self._tag}: {_line(record)[:2000]}"

    def _write(self, line: bytes, wait: bool) -> None:
        self._socket.sendto(line, 0 if wait else socket.MSG_DONTWAIT, self._path)

"""Logs to where Postfix logs, so that one grep finds a message's whole story."""

import contextlib
import errno
import logging
import os
import queue
import re
import select
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_LOG_MAIL = 2
_SEVERITY = {logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}
_BACKLOG = 10_000  # lines kept for a log daemon that is not reading; later ones are dropped


def start_logging(daemon: str, hostname: str, postlog: Path | None) -> None:
    standard_error = _StandardError()
    # In a container or the journal, each line would arrive a second time.
    once = "IDMX_LOG_ONCE" in os.environ or ("JOURNAL_STREAM" in os.environ and not postlog)
    if once:
        standard_error.addFilter(lambda record: bool(record.exc_info))
    tag = f"postfix-idmx/{daemon}[{os.getpid()}]"
    mail_log = MailLog(tag, hostname, postlog, standard_error.put if once else None)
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
        self.put(self._render(record).encode(errors="replace"))

    def put(self, line: bytes) -> None:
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

    def __init__(
        self,
        tag: str,
        hostname: str,
        postlog: Path | None,
        while_down: Callable[[bytes], None] | None = None,
    ) -> None:
        super().__init__()
        self._tag = tag
        self._host = hostname.partition(".")[0]
        self._postlog = postlog
        self._path = str(postlog or "/dev/log")
        self._while_down = while_down
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._stream: socket.socket | None = None

    def _render(self, record: logging.LogRecord) -> str:
        if self._postlog:
            lead = f"{time.strftime('%b %d %H:%M:%S')} {self._host} "
        else:
            lead = f"<{_LOG_MAIL * 8 + _SEVERITY.get(record.levelno, 3)}>"
        return f"{lead}{self._tag}: {_line(record)[:2000]}"

    def _write(self, line: bytes, wait: bool) -> None:
        try:
            self._send(line, wait)
        except BlockingIOError:
            raise
        except OSError:
            if self._while_down:
                self._while_down(line[line.index(self._tag.encode()) :] + b"\n")

    def _send(self, line: bytes, wait: bool) -> None:
        flags = 0 if wait else socket.MSG_DONTWAIT
        if self._stream:
            try:
                # As syslog(3) ends a line. Linux takes so short a write whole or not at all.
                self._stream.sendall(line + b"\0", flags)
                return
            except ConnectionError:  # the log daemon has restarted
                self._stream.close()
                self._stream = None
        try:
            self._socket.sendto(line, flags, self._path)
        except OSError as error:
            if error.errno != errno.EPROTOTYPE:
                raise
            if not wait:  # connecting may block
                raise BlockingIOError from None
            stream = socket.socket(socket.AF_UNIX)
            stream.connect(self._path)
            stream.sendall(line + b"\0")
            self._stream = stream

"""Logs to where Postfix logs, so that one grep finds a message's whole story."""

import logging
import os
import re
import socket
import sys
import time
from pathlib import Path

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_LOG_MAIL = 2
_SEVERITY = {logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}
_SEND_TIMEOUT = 0.05  # a stuck log daemon must not stop mail


def start_logging(daemon: str, hostname: str, postlog: Path | None) -> None:
    # Under systemd, standard error would put each line into the journal a second time.
    tag = f"postfix-idmx/{daemon}[{os.getpid()}]"
    handlers: list[logging.Handler] = [_MailLog(tag, hostname, postlog)]
    handlers.append(logging.StreamHandler(sys.stderr))
    handlers[1].setFormatter(_OneLine())
    if "JOURNAL_STREAM" in os.environ and not postlog:
        handlers[1].addFilter(lambda record: bool(record.exc_info))
    # The logging HOWTO's "Optimization": nothing is gathered that no line shows.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None
    logging.basicConfig(level=logging.WARNING, handlers=handlers, force=True)
    for package in ("idmx_milter", "policy_service"):
        logging.getLogger(package).setLevel(logging.INFO)


def _line(record: logging.LogRecord) -> str:
    prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
    cause = f": {record.exc_info[1]!r}" if record.exc_info else ""
    return prefix + _CONTROL.sub("?", record.getMessage() + cause)


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        trace = f"\n{self.formatException(record.exc_info)}" if record.exc_info else ""
        return _line(record) + trace


class _MailLog(logging.Handler):
    """Sends to postlogd(8) if `maillog_file` is set, and to syslog if not."""

    def __init__(self, tag: str, hostname: str, postlog: Path | None) -> None:
        super().__init__()
        self._tag = tag
        self._host = hostname.partition(".")[0]
        self._postlog = postlog is not None
        self._path = str(postlog) if self._postlog else "/dev/log"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(_SEND_TIMEOUT)

    def emit(self, record: logging.LogRecord) -> None:
        if self._postlog:
            lead = f"{time.strftime('%b %d %H:%M:%S')} {self._host} "
        else:
            lead = f"<{_LOG_MAIL * 8 + _SEVERITY.get(record.levelno, 3)}>"
        datagram = f"{lead}{self._tag}: {_line(record)[:2000]}".encode(errors="replace")
        try:
            # Only a connected socket waits for room in the receiver's queue.
            self._socket.connect(self._path)
            self._socket.send(datagram)
        except OSError:
            pass  # Postfix or syslog is down; there is nowhere else to say so

"""A wall clock that the test moves, so that the product keeps its real schedule."""

import sys
import time

_PROGRAM = """
import pathlib, time
real, file = time.time, pathlib.Path({!r})
time.time = lambda: real() + float(file.read_text())
from idmx_milter.cli.main import main
main()
"""
REAL_SCHEDULE = {"testing": {"first_retry": None, "fallback_window": None}}


class Clock:
    """Give `command` to `lab.host`, with `config=REAL_SCHEDULE`.

    Only `time.time` moves, and only in the product. Timeouts, Postfix and receivers keep real time.
    """

    def __init__(self, lab, name="clock"):
        self._file = lab.directory / name
        self.command = (sys.executable, "-c", _PROGRAM.format(str(self._file)))
        self.set_ahead(0)

    def now(self):
        return time.time() + self._ahead

    def set_ahead(self, seconds):
        self._ahead = seconds
        (new := self._file.with_suffix(".new")).write_text(str(seconds))
        new.replace(self._file)

    def advance(self, seconds):
        self.set_ahead(self._ahead + seconds)

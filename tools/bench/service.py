"""Runs one of our modules in a process of its own, so that it does not share the caller's GIL."""

import sys
from pathlib import Path

from tests.lab.process import Process


class Service(Process):
    """The module prints "listening" when it is ready, and a word for each signal that it obeys."""

    def __init__(self, lab, module, name, *arguments):
        command = [sys.executable, "-m", module, *arguments]
        super().__init__(command, lab.directory / f"{name}.output", cwd=Path(__file__).parents[2])
        lab.on_exit(self.stop)
        self.start()

    def start(self):
        self._expect("listening", self.launch)

    def command_by(self, number, word):
        self._expect(word, lambda: self.signal(number))

    def _expect(self, word, action):
        seen = self.output().count(word)
        action()
        self.wait_until(lambda: self.output().count(word) > seen)

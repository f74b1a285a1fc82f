"""An operator's spam filter, steered by the mail itself. Run as a program, it is the milter."""

import contextlib
import sys
import time
from pathlib import Path

import Milter

from tests.lab import wait_for
from tests.lab.opendkim import listens
from tests.lab.process import Process

PORT = 11332


class SpamFilter:
    """Puts the milter on port 25 of a host that has not been set up."""

    def __init__(self, lab, host):
        self._directory = host.directory
        command = [sys.executable, "-m", __name__, host.address, host.directory]
        process = Process(command, host.directory / "spam.output", cwd=Path(__file__).parents[3])
        lab.on_exit(process.kill)
        process.launch()
        process.wait_until(lambda: listens(host.address, PORT))
        host.postconf("-P", f"smtp/inet/smtpd_milters=inet:{host.address}:{PORT}")

    @contextlib.contextmanager
    def holding(self, tag):
        """Keeps that message from being queued. Gives a function that waits until it is held."""
        hold = self._directory / f"{tag}.hold"
        hold.touch()
        try:
            yield lambda: wait_for(hold.read_text, "the filter to get the message")
        finally:
            hold.unlink()


class _Judge(Milter.Base):
    def connect(self, name, family, address):
        self.client = f"{name} {address[0]}"
        return Milter.REJECT if name.startswith("banned.") else Milter.CONTINUE

    def hello(self, name):
        self.helo = name
        return Milter.REJECT if name.startswith("banned.") else Milter.CONTINUE

    def envfrom(self, *arguments):
        self.fields = {}
        return Milter.CONTINUE

    def header(self, name, value):
        self.fields[name] = value
        return Milter.CONTINUE

    def eom(self):
        hold = Path(sys.argv[2]) / f"{self.fields['Subject']}.hold"
        with contextlib.suppress(FileNotFoundError), hold.open("r+") as file:
            file.write("held")
        while hold.exists():
            time.sleep(0.02)
        if reply := self.fields.get("X-Reply"):
            self.setreply(*reply.split(" ", 2))
            return Milter.REJECT if reply.startswith("5") else Milter.TEMPFAIL
        self.addheader("X-Seen", f"{self.client} {self.helo}")
        return Milter.ACCEPT


if __name__ == "__main__":
    Milter.factory = _Judge
    Milter.runmilter("spam", f"inet:{PORT}@{sys.argv[1]}")

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from tests.lab.waiting import wait_for


def children_of(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def command_line(pid):
    """Empty once the process has ended."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


def is_busy(pid, *names):
    """Whether the process has one of the names, and runs or waits for a processor or a disk."""
    try:
        name, _, rest = Path(f"/proc/{pid}/stat").read_text().partition("(")[2].rpartition(") ")
    except OSError:  # it has just ended
        return False
    return name in names and rest[0] in "RD"


def kill_group(leader):
    """Returns whether anything was left of it."""
    try:
        os.killpg(leader, signal.SIGKILL)
    except ProcessLookupError:
        return False
    return True


class Process:
    """A program that the lab started, with its output in a file."""

    def __init__(self, command, output, **options):
        self.command = [str(word) for word in command]
        self._output = output
        self._options = options
        self._started_at = 0
        self.popen = None

    @property
    def pid(self):
        return self.popen.pid

    @property
    def running(self):
        return self.popen is not None and self.popen.poll() is None

    def output(self):
        """All that it printed, over every start."""
        return self._output.read_text(errors="replace") if self._output.exists() else ""

    def launch(self):
        assert not self.running
        self._started_at = len(self.output())
        with self._output.open("ab") as output:
            self.popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **self._options,
            )

    def wait_until(self, ready):
        def started():
            assert self.running, f"{self.command} ended:\n{self.output()[self._started_at :]}"
            return ready()

        wait_for(started, f"{self.command} to start", timeout=60)

    def signal(self, number):
        self.popen.send_signal(number)

    @contextlib.contextmanager
    def frozen(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def stop(self):
        """Returns the exit status."""
        if self.running:
            self.signal(signal.SIGCONT)
            self.popen.terminate()
            try:
                self.popen.wait(timeout=40)
            except subprocess.TimeoutExpired:
                self.kill()
        return self.popen and self.popen.returncode

    def memory(self, field="VmRSS"):
        """Bytes in use now, or at the peak with `VmHWM`."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024

    def descriptors(self):
        return len(list(Path(f"/proc/{self.pid}/fd").iterdir()))

    def nameless_files(self, under):
        """Those that it holds open below a directory."""
        targets = []
        for descriptor in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                targets.append(str(descriptor.readlink()))
        return [
            name for name in targets if name.startswith(f"{under}/") and name.endswith("(deleted)")
        ]


class Daemon(Process):
    """One of the product's daemons."""

    def start(self):
        self.launch()
        self.wait_until_ready()

    def wait_until_ready(self):
        self.wait_until(lambda: "started, version" in self.output()[self._started_at :])

    def reload(self):
        """Sends SIGHUP. Returns whether the new settings were taken."""
        seen = len(self.output())
        self.signal(signal.SIGHUP)
        verdicts = ("reloaded ", "keeping the old settings")
        wait_for(lambda: any(v in self.output()[seen:] for v in verdicts), "the reload")
        return "reloaded " in self.output()[seen:]

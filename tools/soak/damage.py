"""Damages the sender's files under its running daemons."""

import contextlib
import shutil
import threading
from pathlib import Path

from idmx_milter.runtime.recovery import note_path
from tests.lab import wait_for


class Damage:
    """Each method returns when the product has noticed, so that the fault's time covers that."""

    def __init__(self, sender):
        self._outbound = sender.state_dir / "outbound"
        self._one_at_a_time = threading.Lock()

    def corrupt(self, name):
        database = self._outbound / name
        with self._until_noticed(database, 60):
            for path in (database, Path(f"{database}-wal")):
                with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                    file.write(b"garbage!" * (path.stat().st_size // 8))

    def empty_outbound(self):
        with self._until_noticed(self._outbound / "ledger.sqlite", 10):
            for path in self._outbound.iterdir():
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _until_noticed(self, path, timeout):
        note = note_path(path)
        with self._one_at_a_time:
            note.unlink(missing_ok=True)
            yield
            # A milter that starts without the file leaves no note. Damage that stays is found
            # at the end of the run.
            with contextlib.suppress(AssertionError):
                wait_for(note.exists, timeout=timeout)

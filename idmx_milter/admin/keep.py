"""`setup --keep`: wires Postfix again whenever something else has rewritten its files."""

import collections
import contextlib
import fcntl
import os
import signal
import time
from pathlib import Path

from idmx_milter.admin import systemd
from idmx_milter.admin.border import close_border
from idmx_milter.admin.layout import make_directories
from idmx_milter.admin.trials.ports import apply_and_prove
from idmx_milter.admin.wiring import editor, edits
from idmx_milter.config.load import load_config
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.stamps import Stamps, stamps_of

_WATCH, _SERVICE = "idmx-keep.path", "idmx-keep.service"
_OTHER_FILES = Path(f"/etc/systemd/system/{_WATCH}.d/config-dir.conf")
_QUIET = 2
_MOST_FAILURES = 3
_MOST_REWIRINGS, _PERIOD = 10, 600


def require_systemd(config: Config) -> None:
    if not systemd.manages(config):
        raise OperatorError(
            "--keep needs the Debian package under systemd, and the default configuration file."
            " Elsewhere, run 'postfix-idmx setup' after whatever rewrites Postfix's files"
        )


def start_watching(config: Config) -> None:
    _OTHER_FILES.unlink(missing_ok=True)
    if config.postfix_dir != Path("/etc/postfix"):
        watched = "".join(f"PathChanged={path}\n" for path in _files(config))
        _OTHER_FILES.parent.mkdir(exist_ok=True)
        _OTHER_FILES.write_text(f"[Path]\nPathChanged=\n{watched.replace('%', '%%')}")
    systemd.start_unit(_WATCH)
    print(f"\n{_WATCH} now wires Postfix again whenever its files are rewritten.")


def stop_watching(config: Config) -> None:
    if systemd.manages(config):
        systemd.stop_unit(_WATCH)
        systemd.stop_unit(_SERVICE)
        _OTHER_FILES.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            _OTHER_FILES.parent.rmdir()


def follow_writer(path: Path) -> None:
    """What the path unit starts. It is blind meanwhile, so this ends only with files at rest."""
    files, checked, failures, pace = _files(load_config(path)), None, 0, _Pace()
    while stamps_of(files) != checked:
        pace.wait()
        checked = _wait_for_rest(files)
        try:
            changed = restore_wiring(config := load_config(path))
        except OperatorError:
            # The writer may only have paused. But an edit that we took back is a change too.
            if stamps_of(files) == checked or (failures := failures + 1) == _MOST_FAILURES:
                raise
            continue
        if changed:
            print(f"{config.postfix_dir} was rewritten; wired again: {changed}", flush=True)
            pace.count()


def restore_wiring(config: Config) -> str:
    """Leaves keys and daemons alone. Returns the names of what it has changed."""
    postfix = Postfix(config.postfix_dir)
    plan = editor.plan(postfix, config)
    current, wanted = plan.current, edits.with_fallback_transport(plan.wired, plan.current)
    changed = sorted(
        {name for name, _ in current.main.items() ^ wanted.main.items()}
        | {service.key for service in {*current.services} ^ {*wanted.services}}
    )
    make_directories(config, postfix, plan.settings)
    if changed:
        apply_and_prove(postfix, plan, wanted)
    if config.signing:
        close_border(config, postfix)
    return ", ".join(changed)


def _files(config: Config) -> list[Path]:
    return [config.postfix_dir / "main.cf", config.postfix_dir / "master.cf"]


def _wait_for_rest(files: list[Path]) -> Stamps:
    while True:
        before = stamps_of(files)
        time.sleep(_QUIET)
        if not _is_being_written(files) and stamps_of(files) == before:
            return before


def _is_being_written(files: list[Path]) -> bool:
    """The kernel grants no lease on a file that is open for writing."""
    signal.signal(signal.SIGIO, signal.SIG_IGN)  # by which it would ask for a lease back
    try:
        for path in files:
            with path.open("rb") as file:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except (BlockingIOError, FileNotFoundError):
        return True
    except OSError:
        pass  # a file system without leases
    return False


class _Pace:
    """Holds back in a fight with a program that answers each of our edits with its own."""

    def __init__(self) -> None:
        directory = os.environ.get("RUNTIME_DIRECTORY")  # the unit's, which outlives one run
        self._file = Path(directory, "rewired") if directory else None
        earlier = self._file.read_text() if self._file and self._file.exists() else ""
        self._times = collections.deque(map(float, earlier.split()), _MOST_REWIRINGS)

    def wait(self) -> None:
        is_full = len(self._times) == _MOST_REWIRINGS
        if is_full and (rest := self._times[0] + _PERIOD - time.monotonic()) > 0:
            print(
                f"warning: Postfix was wired {_MOST_REWIRINGS} times in {_PERIOD // 60} minutes,"
                f" as something keeps rewriting its files; waiting {rest:.0f} s",
                flush=True,
            )
            time.sleep(rest)

    def count(self) -> None:
        self._times.append(time.monotonic())
        if self._file:
            self._file.write_text(" ".join(map(str, self._times)))

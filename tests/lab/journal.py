"""A real systemd-journald, which only the lab's namespace sees."""

from pathlib import Path

from tests.lab.namespace import bind, run
from tests.lab.process import Process

_SETTINGS = """\
[Journal]
Storage=persistent
RateLimitIntervalSec=0
ReadKMsg=no
Audit=
ForwardToWall=no
"""


def replace_logs(lab):
    """Gives the lab an empty /var/log and an empty journal."""
    for name in ("run/systemd", "run/log", "var/log"):
        (directory := lab.directory / "logs" / name).mkdir(parents=True)
        bind(directory, f"/{name}")
    (machine_id := lab.directory / "machine-id").write_text("1d" * 16 + "\n")
    bind(machine_id, "/etc/machine-id")


def start_journal(lab, *wrapper):
    """From then on it takes what is sent to /dev/log."""
    replace_logs(lab)
    _replace_devices(lab.directory / "dev")
    Path("/run/systemd/journald.conf.d").mkdir()
    Path("/run/systemd/journald.conf.d/lab.conf").write_text(_SETTINGS)
    Path("/run/systemd/journal").mkdir()
    Path("/run/systemd/journal/flushed").touch()  # or it would write to /run/log
    journald = Process(
        [*wrapper, "/lib/systemd/systemd-journald"], lab.directory / "journald.output"
    )
    journald.launch()
    lab.on_exit(journald.stop)
    journald.wait_until(Path("/dev/log").exists)


def _replace_devices(directory):
    directory.mkdir()
    for name in ("null", "zero", "random", "urandom"):
        (directory / name).touch()
        bind(f"/dev/{name}", directory / name)
    (directory / "shm").mkdir()
    (directory / "shm").chmod(0o1777)
    (directory / "log").symlink_to("/run/systemd/journal/dev-log")
    run("mount", "--rbind", directory, "/dev")

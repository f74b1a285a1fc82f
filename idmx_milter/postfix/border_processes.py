"""Whether the running Postfix has caught up with its files, by the age of its processes."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from idmx_milter.postfix.border import Gap
from idmx_milter.postfix.snapshot import PostfixSnapshot
from idmx_milter.postfix.sockets import listening_process

_TICKS = os.sysconf("SC_CLK_TCK")
_RELOAD = "run 'postfix reload'"


def lag(snapshot: PostfixSnapshot) -> Gap | None:
    """Why mail may still come in under earlier settings. It can tell only what /proc shows."""
    settings = snapshot.settings
    public = settings.queue_directory / "public"
    # Old installations have a FIFO for pickup.
    sockets = (public / name for name in ("pickup", settings["showq_service_name"]))
    if not (master := next(filter(None, map(listening_process, sockets)), None)):
        return None
    master_cf = (snapshot.postfix.config_dir / "master.cf").stat().st_ctime
    children = list(_children(master))
    # A reload replaces the queue manager.
    if any(name in ("qmgr", "oqmgr") and started < master_cf for name, started in children):
        return Gap("Postfix has not been reloaded since master.cf changed", _RELOAD)
    changed = snapshot.rules_changed_at
    if any(name in ("smtpd", "cleanup") and started < changed for name, started in children):
        return Gap(
            "some of Postfix's processes still run with earlier settings",
            f"{_RELOAD}; each then ends with its SMTP session",
        )
    return None


def _children(parent: int) -> Iterator[tuple[str, float]]:
    """The name of each, and the end of the clock tick in which it started."""
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    for process in Path("/proc").glob("[0-9]*"):
        try:
            status = (process / "stat").read_text(errors="replace")
        except OSError:
            continue  # it has ended
        name, _, rest = status.partition("(")[2].rpartition(")")
        fields = rest.split()  # proc(5), from the third on
        if int(fields[1]) == parent and fields[0] != "Z":
            yield name, booted + (int(fields[19]) + 1) / _TICKS

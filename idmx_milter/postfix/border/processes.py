"""Whether the running Postfix has caught up with its files, by the age of its processes."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from idmx_milter.postfix.border.gaps import Gap
from idmx_milter.postfix.border.rule import is_return_port
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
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
    # A filter keeps its session with the return port open, and no stranger comes in there.
    inner = {s.name for s in settings.services if is_return_port(s, settings)}
    children = [
        (name, started) for name, service, started in _children(master) if service not in inner
    ]
    # A reload replaces the queue manager.
    if any(name in ("qmgr", "oqmgr") and started < master_cf for name, started in children):
        return Gap("Postfix has not been reloaded since master.cf changed", _RELOAD)
    changed = snapshot.rules_changed_at
    if any(name in ("smtpd", "cleanup") and started < changed for name, started in children):
        return Gap(
            "some of Postfix's processes still run with earlier settings",
            f"{_RELOAD}; signing starts once the open SMTP sessions have ended",
        )
    return None


def _children(parent: int) -> Iterator[tuple[str, str, float]]:
    """The program and service of each, and the end of the clock tick in which it started."""
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    for process in Path("/proc").glob("[0-9]*"):
        try:
            status = (process / "stat").read_text(errors="replace")
        except OSError:
            continue  # it has ended
        name, _, rest = status.partition("(")[2].rpartition(")")
        fields = rest.split()  # proc(5), from the third on
        if int(fields[1]) == parent and fields[0] != "Z":
            yield name, _service_of(process), booted + (int(fields[19]) + 1) / _TICKS


def _service_of(process: Path) -> str:
    """master(8) names it with -n, unless it is called like its program."""
    try:
        words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
    except OSError:
        return ""
    return words[words.index("-n") + 1] if "-n" in words else ""

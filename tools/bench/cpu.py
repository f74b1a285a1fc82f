"""CPU time and wake-ups, from /proc."""

import contextlib
import os
import re
from collections import Counter
from pathlib import Path

_TICK = 1 / os.sysconf("SC_CLK_TCK")


def cpu_seconds(pids):
    """For each name in `pids`: the time of that process and its children, living or ended."""
    ticks = Counter()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # it has just ended
            fields = path.read_text().rpartition(")")[2].split()
            for pid in (path.parent.name, fields[1]):
                ticks[int(pid)] += sum(map(int, fields[11:15]))
    return Counter({name: ticks[pid] * _TICK for name, pid in pids.items()})


def wake_ups(pid):
    """How often each thread has slept."""
    slept = Counter()
    for path in Path(f"/proc/{pid}/task").glob("*/status"):
        with contextlib.suppress(OSError):
            found = re.search(r"(?m)^voluntary_ctxt_switches:\s*(\d+)", path.read_text())
            slept[path.parent.name] = int(found[1])
    return slept


def master_pid(host):
    return int((host.queue_dir / "pid" / "master.pid").read_text())

"""Checks that mail leaves the queue unaided, and that the daemons leave nothing behind."""

import contextlib
import re
import sqlite3
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

from idmx_milter.config.load import load_config
from idmx_milter.outbound.delivery import schema
from idmx_milter.runtime.recovery import damage_in
from tests.lab import wait_for
from tools.soak.logs import whole

STALLED_AFTER = 90  # the soak's schedule never waits longer than 72 s
MOST_BEHIND = 60  # seconds' worth of mail; two of the longest outages in a row
MORE_DESCRIPTORS = 4  # connections between the daemons come and go
MORE_MEMORY = 12 << 20  # SQLite's caches fill, and the allocator keeps some

_SMTP_REASON = re.compile(r"\bmx\.\w+\.test\[|Name service error|Host or domain name not found")
_TRACEBACK = re.compile(r"Traceback .*\n +(.*)\n(?: .*\n)*(.*)")
_KEPT_FILE = re.compile(
    r"(counts|unsigned|rehearsal|senders|served)\.json|\w+\.lock|.+\._idmxkey\..+"
    r"|.*\.(sqlite|db)(\.damaged|\.replaced)?(-wal|-shm)?"
)


def drain(scene):
    """Mail gets a push only when none of it is the product's to wake."""
    sender, fewest, progress_at = scene.sender, float("inf"), 0
    while queue := sender.queue():
        if len(queue) < fewest:
            fewest, progress_at = len(queue), time.monotonic()
        ours = [entry for entry in queue if not _waits_for_postfix(entry)]
        if time.monotonic() - progress_at > STALLED_AFTER:
            stalled = ours or queue
            raise AssertionError(f"{len(stalled)} messages are stalled, such as {stalled[:3]}")
        if not ours:
            sender.tool("postqueue", "-f")
        time.sleep(0.3 + len(queue) / 1000)
    for host in (scene.receiver, scene.legacy):
        host.tool("postqueue", "-f")
        wait_for(lambda host=host: not host.queue(), f"the queue of {host.domain} to empty", 90)
    if sender.queue():  # one listing can miss a message that is changing queues
        drain(scene)


def _waits_for_postfix(entry):
    if entry["queue_name"] == "incoming":  # it lingers there if a restart found it locked
        return True
    reasons = [to.get("delay_reason", "") for to in entry["recipients"]]
    ours = any("[idmx" in reason for reason in reasons)
    return entry["queue_name"] == "deferred" and not ours and any(map(_SMTP_REASON.search, reasons))


def readings_during(work, read, interval):
    readings = []
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        while not readings or not working.done():
            wait([working], timeout=interval)
            readings.append(read())
        working.result()
    return readings


def backlog(longest_queue, rate):
    if longest_queue > rate * MOST_BEHIND:
        yield f"it fell behind: {longest_queue:,} messages were queued"


@dataclass(frozen=True)
class Usage:
    descriptors: int
    memory: int


def usage_over(scene, work):
    """By daemon: its descriptors at rest after `work`, and its least memory in the second half.

    Large messages make memory swing by 15 MiB. A leak raises the floor.
    """
    daemons = scene.daemons.items()
    readings = readings_during(work, lambda: {name: each.memory() for name, each in daemons}, 0.5)
    _come_to_rest(scene)
    late = readings[len(readings) // 2 :]
    return {
        name: Usage(daemon.descriptors(), min(reading[name] for reading in late))
        for name, daemon in scene.daemons.items()
    }


def _come_to_rest(scene):
    """A reload makes Postfix's idle processes let go of their connections."""
    for host in (scene.sender, scene.receiver):
        host.reload_postfix()

    def steady():
        before = [daemon.descriptors() for daemon in scene.daemons.values()]
        time.sleep(1.2)  # the bridge keeps a session with Postfix for a second
        return before == [daemon.descriptors() for daemon in scene.daemons.values()]

    wait_for(steady, "the daemons to come to rest")


def growth(before, after):
    for name in before:
        if (more := after[name].descriptors - before[name].descriptors) > MORE_DESCRIPTORS:
            yield f"{name}: {more} more descriptors"
        if (more := after[name].memory - before[name].memory) > MORE_MEMORY:
            yield f"{name}: {more >> 20} MiB more memory"


def leftovers(scene):
    for host in (scene.sender, scene.receiver):
        for path in host.state_dir.rglob("*"):
            if path.is_file() and not _KEPT_FILE.fullmatch(path.name):
                yield f"leftover file: {path}"
    for name, daemon in scene.daemons.items():
        for target in daemon.nameless_files(scene.lab.directory):
            yield f"{name}: a spool file is still open: {target}"
        raised = Counter(_TRACEBACK.findall(whole(scene.log_of(name))))
        for (place, error), count in raised.items():
            yield f"{name}: {count} tracebacks from {place}: {error}"
    for path in scene.sender.state_dir.glob("outbound/*.sqlite"):
        if damage := damage_in(path):
            yield f"{path} is still damaged: {damage}"
    yield from _unfinished(scene.sender)


def _unfinished(sender):
    path = schema.ledger_path(load_config(sender.config_file))
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as ledger:
        ledger.row_factory = sqlite3.Row
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not list(schema.unfinished(ledger)))
        for delivery in schema.unfinished(ledger):
            yield f"the ledger still waits for {delivery.queue_id}: {delivery.recipients}"

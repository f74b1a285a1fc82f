"""Breaks things at seeded times, and keeps a record of when."""

import contextlib
import random
import shutil
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime

from tests.lab import wait_for
from tools.soak.damage import Damage
from tools.soak.logs import rotate
from tools.soak.scene import FALLBACK_WINDOW, REQUEST_TIMEOUT

MILTER, POLICY, BRIDGE = "milter killed", "policy killed", "bridge killed"
SENDING_POSTFIX, RECEIVING_POSTFIX = "sending Postfix stopped", "receiving Postfix stopped"
DNS, SLOW_DNS = "DNS down", "DNS slow"
CUT, FLAP = "connections cut", "flapping endpoint down"
LOST_ANSWERS, SILENCE = "answers lost, then connections cut", "open connections silent"
REQUEUE = "deferred mail requeued"
LEDGER, DISCOVERY, EMPTIED = "ledger corrupted", "discovery.sqlite corrupted", "outbound/ emptied"
MILTER_DEAD = "milter killed and left dead"
BLACKOUT = "all daemons killed and their files deleted"
KILLS = (MILTER, MILTER_DEAD, POLICY, BRIDGE)
DAMAGE = (LEDGER, DISCOVERY, EMPTIED, BLACKOUT)
_INCLUDES = {MILTER_DEAD: (MILTER,), BLACKOUT: (MILTER, POLICY, BRIDGE, EMPTIED)}


@dataclass(frozen=True)
class Fault:
    """It struck at some moment between the first two times."""

    kind: str
    began: float
    struck: float
    mended: float

    @property
    def ended(self):
        """The last moment at which it could catch a message on its way."""
        return self.mended if self.kind in (LOST_ANSWERS, SILENCE) else self.struck

    def is_one_of(self, kinds):
        return any(kind in kinds for kind in (self.kind, *_INCLUDES.get(self.kind, ())))

    def overlaps(self, start, end):
        return self.began <= end and self.mended >= start

    def __str__(self):
        began = f"{datetime.fromtimestamp(self.began):%T.%f}"[:-3]
        return f"{self.kind} at {began} for {self.mended - self.began:.1f} s"


@dataclass(frozen=True)
class _Kind:
    strike: Callable
    mend: Callable
    mean_pause: float | None = None  # None for one that does not strike by itself
    longest_outage: float = 0


class Faults:
    """`time_scale` shortens outages, for a short run."""

    def __init__(self, scene, seed, time_scale=1):
        self.record = []
        self._time_scale = time_scale
        sender, receiver, dns = scene.sender, scene.receiver, scene.lab.dns
        steady, flapping, damage = scene.steady_link, scene.flapping_link, Damage(sender)
        self.kinds = {
            MILTER: _Kind(*_kill_and_start(scene, "milter"), 10, 1),
            MILTER_DEAD: _Kind(*_kill_and_start(scene, "milter"), 60, 2 * FALLBACK_WINDOW),
            POLICY: _Kind(*_kill_and_start(scene, "policy"), 25, 1),
            BRIDGE: _Kind(*_kill_and_start(scene, "bridge"), 10, 1),
            SENDING_POSTFIX: _Kind(sender.stop_postfix, lambda: _restart(sender), 25, 1),
            RECEIVING_POSTFIX: _Kind(receiver.stop_postfix, lambda: _restart(receiver), 25, 2),
            DNS: _Kind(dns.stop, dns.publish, 40, 5),
            SLOW_DNS: _Kind(scene.resolver.congest, scene.resolver.relieve, 40, 10),
            CUT: _Kind(steady.cut, _nothing, 8, 0),
            LOST_ANSWERS: _Kind(steady.mute, steady.cut, 10, 1),
            SILENCE: _Kind(steady.mute, steady.cut, 60, 2.5 * REQUEST_TIMEOUT),
            FLAP: _Kind(flapping.kill, flapping.start, 20, 2 * FALLBACK_WINDOW),
            REQUEUE: _Kind(lambda: sender.requeue("ALL", "deferred"), _nothing, 10, 0),
            LEDGER: _Kind(lambda: damage.corrupt("ledger.sqlite"), _nothing, 60, 0),
            DISCOVERY: _Kind(lambda: damage.corrupt("discovery.sqlite"), _nothing, 60, 0),
            EMPTIED: _Kind(damage.empty_outbound, _nothing, 60, 0),
            BLACKOUT: _Kind(*_remove_and_restore(scene)),
        }
        # A cut would end a silence before any request has timed out.
        self._locks = dict.fromkeys((CUT, LOST_ANSWERS, SILENCE), threading.Lock())
        # postsuper cannot log while Postfix is down.
        self._locks |= dict.fromkeys((REQUEUE, SENDING_POSTFIX), threading.Lock())
        self._locks |= dict.fromkeys((MILTER, MILTER_DEAD), threading.Lock())
        self._chances = {name: random.Random(f"{seed} {name}") for name in self.kinds}

    @contextlib.contextmanager
    def striking(self, seconds, without=()):
        """Kinds overlap freely. Each strikes within `seconds`, and all is mended at the end."""
        over = threading.Event()
        with ThreadPoolExecutor(len(self.kinds)) as pool:
            names = [n for n, kind in self.kinds.items() if kind.mean_pause and n not in without]
            runs = [pool.submit(self._repeat, name, seconds, over) for name in names]
            try:
                yield
            finally:
                over.set()
                for run in runs:
                    run.result()

    @contextlib.contextmanager
    def lasting(self, name):
        with self._locks.get(name, contextlib.nullcontext()):
            began = time.time()
            self.kinds[name].strike()
            struck = time.time()
            yield
            self.kinds[name].mend()
            self.record.append(Fault(name, began, struck, time.time()))

    def _repeat(self, name, seconds, over):
        kind, chance = self.kinds[name], self._chances[name]
        time.sleep(chance.uniform(0, min(kind.mean_pause, seconds)))
        while True:
            with self.lasting(name):
                time.sleep(0.1 + chance.uniform(0, kind.longest_outage) * self._time_scale)
            if over.wait(chance.uniform(0.2, 1.8) * kind.mean_pause):
                return


def _nothing():
    pass


def _kill_and_start(scene, name):
    daemon = scene.daemons[name]

    def kill():
        assert daemon.running, f"{name} ended:\n{daemon.output()[-2000:]}"
        daemon.kill()
        rotate(scene.log_of(name))

    def start():
        """Once more, as a supervisor would: its files may vanish just as it opens them."""
        try:
            daemon.start()
        except AssertionError as error:
            print(f"starting the {name} again: {error}", file=sys.stderr)
            daemon.start()

    return kill, start


def _remove_and_restore(scene):
    hosts = (scene.sender, scene.receiver)
    kills, starts = zip(*(_kill_and_start(scene, name) for name in scene.daemons), strict=True)

    def remove():
        for kill in kills:
            kill()
        for host in hosts:
            for directory in (host.state_dir, *host.queue_dir.glob("idmx*")):
                shutil.rmtree(directory)

    def restore():
        for host in hosts:
            host.cli("setup")
        for start in starts:
            start()

    return remove, restore


def _restart(host):
    """A start soon after a stop can fail, as the old master's children may not all have ended."""

    def started():
        try:
            host.start_postfix()
        except AssertionError as error:
            print(f"starting Postfix again: {error}", file=sys.stderr)
            host.stop_postfix()
            return False
        return True

    rotate(host.maillog)
    wait_for(started, f"Postfix at {host.domain} to start", timeout=120)

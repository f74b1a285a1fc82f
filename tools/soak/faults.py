"""Breaks things at seeded times, and keeps a record of when."""

import contextlib
import random
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime

from tests.lab import wait_for
from tools.soak.scene import FALLBACK_WINDOW

MILTER, POLICY, BRIDGE = "milter killed", "policy killed", "bridge killed"
SENDING_POSTFIX, RECEIVING_POSTFIX = "sending Postfix stopped", "receiving Postfix stopped"
DNS, CUT, FLAP = "DNS down", "connections cut", "flapping endpoint down"
KILLS = (MILTER, POLICY, BRIDGE)


@dataclass(frozen=True)
class Fault:
    """It struck at some moment between the two times."""

    kind: str
    began: float
    struck: float

    def __str__(self):
        return f"{self.kind} at {datetime.fromtimestamp(self.began):%T.%f}"[:-3]


@dataclass(frozen=True)
class _Kind:
    strike: Callable
    mend: Callable
    mean_pause: float
    longest_outage: float


class Faults:
    """`time_scale` shortens outages, for a short run."""

    def __init__(self, scene, seed, time_scale=1):
        self.record = []
        self._time_scale = time_scale
        sender, receiver, dns = scene.sender, scene.receiver, scene.lab.dns
        self._kinds = {
            MILTER: _Kind(_killer(sender.milter), sender.milter.start, 10, 1),
            POLICY: _Kind(_killer(sender.policy), sender.policy.start, 25, 1),
            BRIDGE: _Kind(_killer(receiver.bridge), receiver.bridge.start, 10, 1),
            SENDING_POSTFIX: _Kind(sender.stop_postfix, lambda: _restart(sender), 25, 1),
            RECEIVING_POSTFIX: _Kind(receiver.stop_postfix, lambda: _restart(receiver), 25, 2),
            DNS: _Kind(dns.stop, dns.publish, 30, 5),
            CUT: _Kind(scene.steady_link.cut, lambda: None, 4, 0),
            FLAP: _Kind(
                scene.flapping_link.kill, scene.flapping_link.start, 10, 2 * FALLBACK_WINDOW
            ),
        }
        self._chances = {name: random.Random(f"{seed} {name}") for name in self._kinds}

    @contextlib.contextmanager
    def striking(self, seconds, without=()):
        """Kinds overlap freely. Each strikes within `seconds`, and all is mended at the end."""
        over = threading.Event()
        with ThreadPoolExecutor(len(self._kinds)) as pool:
            names = [name for name in self._kinds if name not in without]
            runs = [pool.submit(self._repeat, name, seconds, over) for name in names]
            try:
                yield
            finally:
                over.set()
                for run in runs:
                    run.result()

    def _repeat(self, name, seconds, over):
        kind, chance = self._kinds[name], self._chances[name]
        time.sleep(chance.uniform(0, min(kind.mean_pause, seconds)))
        while True:
            began = time.time()
            kind.strike()
            self.record.append(Fault(name, began, time.time()))
            time.sleep(0.1 + chance.uniform(0, kind.longest_outage) * self._time_scale)
            kind.mend()
            if over.wait(chance.uniform(0.2, 1.8) * kind.mean_pause):
                return


def _killer(daemon):
    def kill():
        assert daemon.running, f"{daemon.command[-1]} ended:\n{daemon.output()[-2000:]}"
        daemon.kill()

    return kill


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

    wait_for(started, f"Postfix at {host.domain} to start", timeout=120)

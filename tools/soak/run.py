"""One soak, from the first message to the report."""

import sys
import time
from collections import Counter
from functools import partial

from tools.soak import upkeep
from tools.soak.accounts import LOST, settle
from tools.soak.evidence import read_copies
from tools.soak.faults import KILLS, Faults
from tools.soak.scene import FALLBACK_WINDOW, Scene
from tools.soak.traffic import plan_messages, send_all
from tools.soak.windows import Witnesses


class Soak:
    def __init__(self, lab, count, seed, rate, time_scale=1):
        self.scene = Scene(lab, FALLBACK_WINDOW * time_scale)
        self.messages = plan_messages(seed, count)
        self.faults = Faults(self.scene, seed, time_scale)
        self.usage = []
        self._rate = rate

    def run(self):
        """A daemon that is killed cannot grow, so the kills end and the same processes go on."""
        count = len(self.messages)
        kills_end, warm = count * 60 // 100, count * 75 // 100
        self._send(0, kills_end, without=())
        for start, end in ((kills_end, warm), (warm, count)):
            self.usage.append(upkeep.usage_over(self.scene, partial(self._send, start, end, KILLS)))

    def _send(self, start, end, without):
        began = time.monotonic()
        with self.faults.striking((end - start) / self._rate, without):
            send_all(self.scene.sender, self.messages[start:end], self._rate)
        sent = time.monotonic()
        upkeep.drain(self.scene)
        took = f"sent in {sent - began:.0f} s, drained in {time.monotonic() - sent:.0f} s"
        print(f"messages {start + 1:,} to {end:,}: {took}", file=sys.stderr)

    def accounts(self):
        copies = read_copies(self.scene, self.messages)
        accounts = settle(self.messages, copies, Witnesses.of(self.scene, self.faults.record))
        accounts.problems += [*upkeep.growth(*self.usage), *upkeep.leftovers(self.scene)]
        return accounts

    def report(self, accounts):
        def counts(title, counter):
            yield f"\n{title}: {counter.total():,}"
            yield from (f"{count:9,}  {name}" for name, count in sorted(counter.items()))

        yield from counts("Faults", Counter(fault.kind for fault in self.faults.record))
        yield from counts("Recipients", Counter({LOST: 0, **accounts.fates}))
        yield from counts("Duplicates", Counter(window for _, window, _ in accounts.duplicates))
        yield from (f"{to}: {window} ({evidence})" for to, window, evidence in accounts.duplicates)
        yield "\nDescriptors at rest and least memory, in the last two stretches:"
        before, after = self.usage
        for name in before:
            yield (
                f"{name:>9}  {before[name].descriptors} and {after[name].descriptors} descriptors,"
                f" {before[name].memory / 2**20:.1f} and {after[name].memory / 2**20:.1f} MiB"
            )
        yield f"\nProblems: {len(accounts.problems):,}"
        yield from accounts.problems[:100]

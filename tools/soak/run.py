"""One soak, from the first message to the report."""

import sys
import time
from collections import Counter
from functools import partial

from tools.soak import upkeep
from tools.soak.accounts import LOST, settle, stood_aside
from tools.soak.evidence import read_copies
from tools.soak.faults import DAMAGE, KILLS, SENDING_POSTFIX, Faults
from tools.soak.messages import plan_messages
from tools.soak.scene import Scene
from tools.soak.traffic import Traffic
from tools.soak.windows import Witnesses


class Soak:
    def __init__(self, lab, count, seed, rate, time_scale=1, without=()):
        self.scene = Scene(lab, time_scale)
        self.messages = plan_messages(seed, count, time_scale)
        self.faults = Faults(self.scene, seed, time_scale)
        self.usage = []
        self._traffic = Traffic(self.scene, seed, rate)
        self._rate = rate
        self._without = tuple(without)
        self._kills_end, self._warm = count * 60 // 100, count * 75 // 100

    def run(self):
        """A daemon that is killed cannot grow, so the kills end and the same processes go on."""
        self._send(0, self._kills_end, without=())
        calmer = (*KILLS, *DAMAGE)
        for stretch in (
            # No restart, so that the longest pauses before DATA run their course.
            partial(self._send, self._kills_end, self._warm, (*calmer, SENDING_POSTFIX)),
            partial(self._send, self._warm, len(self.messages), calmer),
        ):
            self.usage.append(upkeep.usage_over(self.scene, stretch))

    def _send(self, start, end, without):
        began = time.monotonic()
        with self.faults.striking((end - start) / self._rate, without + self._without):
            self._traffic.send(self.messages[start:end])
        sent = time.monotonic()
        upkeep.drain(self.scene)
        took = f"sent in {sent - began:.0f} s, drained in {time.monotonic() - sent:.0f} s"
        print(f"messages {start + 1:,} to {end:,}: {took}", file=sys.stderr)

    def accounts(self):
        copies = read_copies(self.scene)
        accounts = settle(self.messages, copies, Witnesses.of(self.scene, self.faults.record))
        accounts.problems += stood_aside(self.messages[self._kills_end :], copies)
        accounts.problems += [*upkeep.growth(*self.usage), *upkeep.leftovers(self.scene)]
        return accounts

    def report(self, accounts):
        def counts(title, counter):
            yield f"\n{title}: {counter.total():,}"
            yield from (f"{count:9,}  {name}" for name, count in sorted(counter.items()))

        yield from counts("Faults", Counter(fault.kind for fault in self.faults.record))
        yield from counts("Messages", Counter(map(_describe, self.messages)))
        yield from counts("Recipients", Counter({LOST: 0, **accounts.fates}))
        yield f"Of these, {accounts.requeued:,} were requeued on the way."
        yield from counts("Duplicates", Counter(window for _, window, _ in accounts.duplicates))
        yield "\nDescriptors at rest and least memory, in the last two stretches:"
        before, after = self.usage
        for name in before:
            yield (
                f"{name:>9}  {before[name].descriptors} and {after[name].descriptors} descriptors,"
                f" {before[name].memory / 2**20:.1f} and {after[name].memory / 2**20:.1f} MiB"
            )
        yield f"\nProblems: {len(accounts.problems):,}"
        yield from accounts.problems[:30]


def _describe(message):
    if message.pause:
        return f"{message.kind} for {message.pause:g} s" + ", and cut off" * (
            len(message.answers) > 1
        )
    return f"{message.kind}, from {message.copied}" if message.copied else message.kind

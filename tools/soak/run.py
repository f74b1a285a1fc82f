"""One soak, from the first message to the report."""

import contextlib
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.lab import wait_for
from tools.soak import bystanders, faults, upkeep
from tools.soak.accounts import LOST, settle, stood_aside
from tools.soak.evidence import read_copies
from tools.soak.logs import whole
from tools.soak.messages import plan_messages
from tools.soak.scene import Scene
from tools.soak.traffic import Traffic
from tools.soak.windows import Witnesses

_TO_US = (*faults.KILLS, *faults.DAMAGE)
# They defer SMTP too, for minutes, and would hide whether mail flows without us.
_HINDER_SMTP = (faults.DNS, faults.SLOW_DNS, faults.RECEIVING_POSTFIX, faults.SENDING_POSTFIX)


class Soak:
    """Its stretches are given in percent of the messages."""

    def __init__(self, lab, count, seed, rate, blackout, time_scale=1, without=()):
        self.scene = Scene(lab, time_scale)
        self.messages = plan_messages(seed, count, time_scale)
        self.faults = faults.Faults(self.scene, seed, time_scale)
        self.usage = []
        self.due_without_us, self._back_at = [], 0
        self._longest_queue = 0
        self._traffic = Traffic(self.scene, seed)
        self._rate, self._blackout = rate, blackout
        self._without = tuple(without)

    def run(self):
        """A daemon that is killed cannot grow, so the kills end and the same processes go on."""
        # With a kill every few seconds, IDMX is down for most of the time.
        self._stretch(0, 40, without=(), share_of_rate=2 / 3)
        blackout = None if faults.BLACKOUT in self._without else self._send_through_blackout
        self._stretch(40, 60, (*_TO_US, *_HINDER_SMTP), blackout)
        for stretch in (
            # No restart, so that the longest pauses before DATA run their course.
            partial(self._stretch, 60, 75, (*_TO_US, faults.SENDING_POSTFIX)),
            partial(self._stretch, 75, 100, _TO_US),
        ):
            self.usage.append(upkeep.usage_over(self.scene, stretch))

    def _stretch(self, start, end, without, send=None, share_of_rate=1):
        began, messages = time.monotonic(), _part(self.messages, start, end)
        rate = self._rate * share_of_rate
        work = partial(send or partial(self._traffic.send, rate=rate), messages)
        with self.faults.striking(len(messages) / rate, without + self._without):
            queued = max(upkeep.readings_during(work, self.scene.sender.queue_length, 5))
        self._longest_queue = max(self._longest_queue, queued)
        sent = time.monotonic()
        upkeep.drain(self.scene)
        reached, draining = len(messages) / (sent - began), time.monotonic() - sent
        took = f"sent at {reached:.0f}/s, drained in {draining:.0f} s"
        print(f"{start} to {end} %: {took}, at most {queued:,} queued", file=sys.stderr)

    def _send(self, messages):
        self._traffic.send(messages, self._rate)

    def _send_through_blackout(self, messages):
        """It begins and ends amid flowing mail, and Postfix is restarted in its middle."""
        before, early, late, after = (_part(messages, at, at + 25) for at in range(0, 100, 25))
        slow_rate = (len(early) + len(late)) / self._blackout
        with ThreadPoolExecutor(1) as pool:
            flowing = pool.submit(self._send, before)
            time.sleep(len(before) / self._rate * 0.75)
            with self.faults.lasting(faults.BLACKOUT):
                gone_at = time.time()
                self._traffic.send(early, slow_rate)
                flowing.result()
                with self.faults.lasting(faults.SENDING_POSTFIX):
                    pass
                self._traffic.send(late, slow_rate)
                self.due_without_us = list(bystanders.sure_recipients(early + late, gone_at))
                self._let_arrive({to for _, to in self.due_without_us})
                self._back_at = time.time()
                flowing = pool.submit(self._send, after)
            flowing.result()

    def _let_arrive(self, recipients):
        def have_left(host):
            waiting = (to["address"] for entry in host.queue() for to in entry["recipients"])
            return recipients.isdisjoint(waiting)

        for host in self.scene.lab.hosts:  # the sender first
            with contextlib.suppress(AssertionError):  # the accounts name those that have not
                wait_for(lambda h=host: have_left(h) and have_left(h), timeout=upkeep.STALLED_AFTER)

    def accounts(self):
        copies, record = read_copies(self.scene), self.faults.record
        accounts = settle(self.messages, copies, Witnesses.of(self.scene, record))
        accounts.problems += bystanders.refused_clients(self.messages, record)
        for host in self.scene.lab.hosts:
            accounts.problems += bystanders.deferred_others(whole(host.maillog), record)
        accounts.problems += bystanders.held_up(self.due_without_us, copies, self._back_at)
        accounts.problems += stood_aside(_part(self.messages, 60, 100), copies)
        accounts.problems += upkeep.backlog(self._longest_queue, self._rate)
        accounts.problems += [*upkeep.growth(*self.usage), *upkeep.leftovers(self.scene)]
        return accounts

    def report(self, accounts):
        def counts(title, counter):
            yield f"\n{title}: {counter.total():,}"
            yield from (f"{count:9,}  {name}" for name, count in sorted(counter.items()))

        yield from counts("Faults", Counter(fault.kind for fault in self.faults.record))
        yield from counts("Messages", Counter(map(_describe, self.messages)))
        yield from counts("Recipients", Counter({LOST: 0, **accounts.fates}))
        yield f"Of these, {accounts.requeued:,} show a requeue in their header."
        yield f"{len(self.due_without_us):,} had to arrive while our daemons and files were gone."
        yield from counts("Duplicates", Counter(window for _, window, _ in accounts.duplicates))
        yield f"That is {1000 * len(accounts.duplicates) / accounts.fates.total():.1f} in 1,000."
        yield "\nDescriptors at rest and least memory, in the last two stretches:"
        before, after = self.usage
        for name in before:
            yield (
                f"{name:>9}  {before[name].descriptors} and {after[name].descriptors} descriptors,"
                f" {before[name].memory / 2**20:.1f} and {after[name].memory / 2**20:.1f} MiB"
            )
        yield f"\nProblems: {len(accounts.problems):,}"
        yield from accounts.problems[:30]


def _part(messages, start, end):
    return messages[len(messages) * start // 100 : len(messages) * end // 100]


def _describe(message):
    if message.pause:
        return f"{message.kind} for {message.pause:g} s" + ", and cut off" * (
            len(message.answers) > 1
        )
    return f"{message.kind}, from {message.copied}" if message.copied else message.kind

"""The waker and the survey on the real schedule, beside a Postfix and a clock that are ours."""

import asyncio
import contextlib
import sqlite3
import time
from types import SimpleNamespace

import pytest

from idmx_milter.outbound.delivery import events as e
from idmx_milter.outbound.delivery import schema
from idmx_milter.outbound.delivery.faults import LocalFaults
from idmx_milter.outbound.delivery.ledger import Entry, Ledger
from idmx_milter.outbound.delivery.machine import apply
from idmx_milter.outbound.delivery.outlook import outlook
from idmx_milter.outbound.delivery.runner import Runner
from idmx_milter.outbound.delivery.state import Delivery
from idmx_milter.outbound.delivery.waker import Waker
from idmx_milter.outbound.message.mail import Address
from idmx_milter.outbound.queue_survey import QueueSurvey
from idmx_milter.postfix.queue import Queued
from idmx_milter.protocol.outcome import Kind, Outcome
from idmx_milter.protocol.schedule import Schedule
from idmx_milter.runtime.database import Database

BOB, START, HOUR, USUAL = "bob@b.test", 1_800_000_000, 3600, Schedule()
CONFIG = SimpleNamespace(current=SimpleNamespace(outbound=SimpleNamespace(schedule=USUAL)))
ENDPOINT = "idmx.b.test"


class World:
    """Message `n` has row `n` and queue ID `Qn`. It comes when called, unless it is `absent`."""

    longest_backoff = 4000

    def __init__(self):
        self.elapsed, self.served, self.answer = 0, True, Kind.UNREACHABLE
        self.calls, self.deliveries, self.absent, self.listing = [], {}, set(), None
        self.waker = Waker(self, lambda: USUAL, lambda: self.served)
        self.chores = [self.waker.wake_due]

    async def may_retry(self):
        return True

    async def retry(self, queue_ids):
        for row in sorted(int(queue_id[1:]) for queue_id in queue_ids):
            self.calls.append((self.elapsed, row))
            if row not in self.absent:
                await self.bring(row)

    async def read(self, digest):
        return None if self.listing is None else digest(iter(self.listing))

    async def bring(self, row):
        now = time.time()
        delivery = self.deliveries.get(row) or Delivery(b"", "b.test", "", (0, 0), f"{row:016x}")
        outage = ENDPOINT if self.answer is Kind.UNREACHABLE else ""
        self.waker.brought(row)
        delivery = apply(delivery, e.Brought([BOB], f"Q{row}", now))
        outcomes = {BOB: Outcome(self.answer, "4.0.0", "")}
        delivery = apply(delivery, e.Attempted(outcomes, e.Timing(USUAL, now, now, 0.5), outage))
        if not outage:
            self.waker.answered(ENDPOINT)
        self.waker.follow(row, delivery)
        self.deliveries[row] = apply(delivery, e.Reported(delivery.recipients, f"Q{row}"))
        self.waker.follow(row, self.deliveries[row])

    async def wait(self, seconds, step=1):
        for _ in range(0, seconds, step):
            self.elapsed += step
            for chore in self.chores:
                await chore()

    def calls_for(self, row):
        return [elapsed for elapsed, called in self.calls if called == row]


@pytest.fixture
def world(monkeypatch):
    world = World()
    monkeypatch.setattr(time, "time", lambda: START + world.elapsed)
    return world


def in_a_loop(test):
    def run(world, tmp_path):
        asyncio.run(test(world, tmp_path))

    return run


@in_a_loop
async def test_one_message_tries_for_all_and_its_success_wakes_them(world, _):
    for row in range(200):
        await world.bring(row)
    await world.wait(1000)
    assert world.calls == [(60, 0), (180, 0), (420, 0), (900, 0)]
    ahead = outlook(world.deliveries[1], BOB, USUAL, time.time())
    assert ahead == ("fall back to SMTP", START + 2 * HOUR, ENDPOINT, START + 2 * HOUR)
    world.answer = Kind.ACCEPTED
    await world.wait(1000)
    assert sorted(world.calls[4:]) == [(1860, row) for row in range(200)]
    assert world.waker.alarms == {}


@in_a_loop
async def test_those_who_share_an_outage_are_woken_for_their_last_turn(world, _):
    for row in range(3):
        await world.bring(row)
    await world.wait(2 * HOUR, step=10)
    assert world.calls_for(1) == world.calls_for(2) == [2 * HOUR]


@in_a_loop
async def test_another_tries_in_place_of_a_message_that_does_not_come(world, _):
    for row in range(3):
        await world.bring(row)
    world.absent.add(0)
    await world.wait(200)
    assert (world.calls_for(1), world.calls_for(2)) == ([65, 185], [])


@in_a_loop
async def test_the_success_of_others_does_not_hurry_a_message_that_alone_fails(world, _):
    await world.bring(0)
    world.chores.append(lambda: asyncio.sleep(0, world.waker.answered(ENDPOINT)))
    await world.wait(1000)
    assert world.calls_for(0) == [60, 180, 420, 900]


@in_a_loop
async def test_throttled_mail_shares_nothing(world, _):
    world.answer = Kind.UNSETTLED
    for row in range(2):
        await world.bring(row)
    await world.wait(200)
    assert world.calls_for(0) == world.calls_for(1) == [60, 180]


@in_a_loop
async def test_calls_that_lead_nowhere_come_ever_more_rarely(world, _):
    """Such as for a message that comes, but without the recipient who is due."""
    await world.bring(0)

    async def come_in_vain(row):
        world.waker.brought(row)
        world.waker.follow(row, world.deliveries[row])

    world.bring = come_in_vain
    await world.wait(1000)
    assert world.calls_for(0) == [60, 65, 125, 245, 485, 965]


@in_a_loop
async def test_a_fault_before_the_ledger_doubles_the_wait(world, _):
    world.bring = lambda row: asyncio.sleep(0, world.waker.follow_fault(f"Q{row}"))
    await world.bring(0)
    await world.wait(1000)
    assert world.calls_for(0) == [60, 180, 420, 900]


@in_a_loop
async def test_an_unexpected_exception_on_a_full_disk_doubles_the_wait(world, tmp_path):
    def refuse(_):
        raise sqlite3.OperationalError("database or disk is full")

    database = Database(tmp_path / "ledger", schema.MIGRATIONS)
    ledger, entry = Ledger(database), Entry(0, Delivery(b"", "b.test", "", (0, 0), "token"))
    database.write, ledger.entry_for = refuse, lambda *_: entry
    reasons = SimpleNamespace(assess=lambda *_: 1 / 0)
    runner = Runner(CONFIG, ledger, world.waker, reasons, *[None] * 3, LocalFaults([], world.waker))
    mail = SimpleNamespace(identity=SimpleNamespace(queue_id="Q0", may_have_twins=False), queued=1)

    async def bring(_):
        report = await runner.run(mail, "b.test", [Address.parse(BOB)], lambda: True)
        assert "division by zero" in report.recipients[BOB].text
        runner.confirm(mail, report, [BOB])

    world.bring = bring
    await bring(0)
    await world.wait(1000)
    assert world.calls_for(0) == [60, 180, 420, 900]


@in_a_loop
async def test_a_postqueue_that_fails_is_run_ever_more_rarely(world, _):
    runs = []

    async def fail(_):
        runs.append(world.elapsed)
        raise OSError

    async def wake():
        with contextlib.suppress(OSError):
            await world.waker.wake_due()

    world.answer, world.retry, world.chores = Kind.UNSETTLED, fail, [wake]
    for row in range(1000):
        await world.bring(row)
    await world.wait(500)
    assert runs == [60, 62, 67, 127, 247, 487]


@in_a_loop
async def test_nothing_is_woken_while_routes_are_not_served(world, _):
    await world.bring(0)
    world.waker.wake_once(["Q1"])
    world.served, world.answer = False, Kind.ACCEPTED
    await world.wait(500)
    world.served = True
    await world.wait(500)
    assert world.calls == [(501, 0), (501, 1)]


@in_a_loop
async def test_each_free_slot_wakes_two(world, _):
    world.answer = Kind.UNSETTLED
    for row in range(9):
        await world.bring(row)
        world.waker.wait_for_slot("b.test", row)
    world.waker.slot_freed("b.test")
    await world.wait(30)
    assert world.calls == [(1, 0), (1, 1)]


@in_a_loop
async def test_a_clock_that_goes_back_wakes_what_it_had_put_off(world, _):
    world.elapsed = 6 * 86_400
    await world.bring(0)
    world.elapsed = 0
    await world.wait(1)
    assert world.calls == [(1, 0)]


async def surveyed(world, tmp_path, listing):
    """A process that starts with message 0 in its ledger."""
    await world.bring(0)
    world.waker.forget(0)
    ledger = Ledger(Database(tmp_path / "ledger", schema.MIGRATIONS))
    await ledger.save(Entry(0, world.deliveries[0]))
    world.chores += [QueueSurvey(CONFIG, ledger, world.waker, world).run, ledger.flush]
    world.listing = listing
    world.absent.update(range(9))
    return ledger


def deferred(row, reason, queue="deferred"):
    return Queued(f"Q{row}", queue, "", 0, [(BOB, reason)])


@in_a_loop
async def test_an_entry_ends_when_its_message_has_another_route(world, tmp_path):
    ledger = await surveyed(world, tmp_path, [deferred(0, "connect to relay.test: refused")])
    await world.wait(1000)
    assert (world.calls_for(0), ledger.unfinished()) == ([60], [])


@in_a_loop
async def test_an_entry_outlasts_a_hold_but_not_its_message(world, tmp_path):
    ledger = await surveyed(world, tmp_path, [deferred(0, "", "hold")])
    await world.wait(600)
    assert ledger.holds_route("b.test")
    world.listing = []
    await world.wait(130)
    assert not ledger.holds_route("b.test")


@in_a_loop
async def test_without_a_listing_an_entry_ends_when_postfix_would_have_brought_it(world, tmp_path):
    ledger = await surveyed(world, tmp_path, None)
    await world.wait(600)
    assert ledger.holds_route("b.test")
    world.waker.alarms[0].seen_at -= 4 * HOUR
    await world.wait(70)
    assert not ledger.holds_route("b.test")


@in_a_loop
async def test_mail_that_was_deferred_while_we_were_down_is_woken_once(world, tmp_path):
    reasons = [
        f"host a[idmx/to/b.test] said: 451 [idmx:{0:016x}]",
        f"host a[idmx/to/b.test] said: 451 [idmx:{1:016x}]",
        "connect to a[idmx/to/b.test]: No such file",
        "address resolver failure",
        "connect to mx.c.test: refused",
    ]
    await surveyed(world, tmp_path, [deferred(*each) for each in enumerate(reasons)])
    await world.wait(1000)
    assert [row for _, row in world.calls if row] == [1, 2, 3]

import asyncio
import time
from dataclasses import replace
from types import SimpleNamespace

from idmx_milter.outbound.delivery import schema
from idmx_milter.outbound.delivery.ledger import Entry, Ledger
from idmx_milter.outbound.delivery.pacing import Pacing
from idmx_milter.outbound.retries import RetryScheduler
from idmx_milter.runtime.database import Database
from tests.unit.outbound.test_ledger_format import restored

DAY = 86_400


def test_a_clock_that_went_back_also_wakes_what_is_not_saved_yet(tmp_path):
    with restored(tmp_path, "ledger-1.sql", schema.MIGRATIONS) as dump:
        [delivery] = schema.unfinished(dump)
    waiting = delivery.recipients["bob@example.net"]
    put_off = waiting._replace(history=replace(waiting.history, due=time.time() + 6 * DAY))
    schedule = SimpleNamespace(longest_delay=3600)
    config = SimpleNamespace(current=SimpleNamespace(outbound=SimpleNamespace(schedule=schedule)))
    woken = []

    class Scheduler(RetryScheduler):
        async def retry(self, queue_ids):
            woken.extend(queue_ids)

    async def run():
        ledger = Ledger(Database(tmp_path / "ledger", schema.MIGRATIONS))
        ledger.save_soon(Entry(1, delivery._replace(recipients={"bob@example.net": put_off})))
        await Scheduler(config, ledger, Pacing(), None, lambda: True).wake_due()

    asyncio.run(run())
    assert woken == [delivery.queue_id]

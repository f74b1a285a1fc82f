import asyncio
from contextlib import closing

import pytest

from idmx_milter.outbound import tallies
from idmx_milter.outbound.counts import NOT_ROUTED, Counts, MailPath
from idmx_milter.outbound.delivery import schema
from idmx_milter.outbound.unsigned import no_key
from idmx_milter.runtime.database import open_durable


@pytest.fixture
def ledger():
    with closing(open_durable(":memory:", schema.MIGRATIONS)) as connection:
        yield connection


def count(ledger, add, day=1):
    async def store(tally):
        tallies.add(ledger, day, tally)

    add(counts := Counts(store))
    asyncio.run(counts.flush())
    return tallies.read(ledger)


def test_reasons_are_counted_across_domains(ledger):
    def add(counts):
        for domain in ("a.test", "b.test"):
            for reason in (
                f"idmx.{domain} does not serve IDMX v1",
                f"IDMX failed throughout the fallback window: timeout at {domain}:443",
                "no IDMX key record at s1._idmxkey.data.test",
            ):
                counts.add(MailPath.FALLBACK, 1, domain, reason)
        counts.add(MailPath.SMTP, 3)

    tally = count(ledger, add)
    assert tally.reasons == {
        "idmx.DOMAIN does not serve IDMX v1": 2,
        "IDMX failed throughout the fallback window": 2,
        "no IDMX key record at s1._idmxkey.data.test": 2,
        NOT_ROUTED: 3,
    }
    assert tally.examples["idmx.DOMAIN does not serve IDMX v1"] == "b.test"
    assert tally.paths == {("fallback", "a.test"): 3, ("fallback", "b.test"): 3, ("smtp", ""): 3}


def test_senders_without_a_key_share_one_reason(ledger):
    def add(counts):
        for sender in ("b.test", *(f"stranger{number}.test" for number in range(300))):
            counts.add(MailPath.FALLBACK, 1, "b.test", no_key(sender))

    [(reason, recipients)] = count(ledger, add).reasons.items()
    assert ("key new" in reason, recipients) == (True, 301)


@pytest.mark.parametrize(
    ("seconds", "within"), [(-5, 10), (0.01, 10), (0.011, 20), (61, 100_000), (1e9, 500_000_000)]
)
def test_a_latency_is_rounded_up(ledger, seconds, within):
    tally = count(ledger, lambda counts: counts.add_accepted(MailPath.DIRECT, "a.test", seconds))
    assert tally.latencies == {("a.test", within): 1}


def test_a_flood_of_domains_and_reasons_keeps_the_totals_in_few_rows(ledger):
    def flood(counts):
        for number in range(6000):
            counts.add_accepted(MailPath.DIRECT, f"d{number}.test", 1)
            counts.add(MailPath.FALLBACK, 1, f"d{number}.test", f"reason {number}")

    count(ledger, flood)
    tally = count(ledger, flood)
    kinds = (tally.paths, tally.latencies, tally.reasons)
    assert [kind.total() for kind in kinds] == [24_000, 12_000, 12_000]
    assert list(map(len, kinds)) == [3002, 5001, 201]
    assert tally.paths["direct", "d0.test"] == 2


def test_old_days_are_forgotten(ledger):
    def add(counts):
        counts.add_accepted(MailPath.DIRECT, "a.test", 1)
        counts.add(MailPath.SMTP)

    first = count(ledger, add, day=1)
    assert count(ledger, add, day=2) != first
    tallies.forget(ledger, 2)
    assert tallies.read(ledger) == first


def test_senders_that_idmx_cannot_carry_share_one_reason(ledger):
    def add(counts):
        for text in ("a_1", "a_2"):
            counts.add(MailPath.FALLBACK, 1, "b.test", f"IDMX cannot carry the sender: '{text}'")

    assert count(ledger, add).reasons == {"IDMX cannot carry the sender": 2}

"""Records outlast releases; records, counters and keys are kept as long as they should be."""

import asyncio
import contextlib
import random
import sqlite3
import time

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from idmx_milter.inbound import verifier
from idmx_milter.inbound.admission import Pace
from idmx_milter.inbound.store.base import Record
from idmx_milter.inbound.store.sqlite_store import FILE_NAME, SqliteStore
from idmx_milter.net import resolver
from idmx_milter.protocol.key_id import KeyId
from idmx_milter.protocol.key_record import format_record
from idmx_milter.runtime.caches import LookupCache
from tests.formats.idempotency import FORMATS, RECORDS, UNKNOWN_USERS

DAY = 86_400


@pytest.fixture
def advance(monkeypatch):
    def advance(seconds):
        for name in ("time", "monotonic"):
            clock = getattr(time, name)
            monkeypatch.setattr(time, name, lambda clock=clock: clock() + seconds)

    return advance


@pytest.mark.parametrize("number", [1, 2])
def test_records_of_each_format_open_whole(tmp_path, number):
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection:
        connection.executescript((FORMATS / f"idempotency-{number}.sql").read_text())

    async def stored():
        async with contextlib.aclosing(SqliteStore(tmp_path)) as store:
            return {name: await store.claim(name) for name in RECORDS[number]}

    assert asyncio.run(stored()) == RECORDS[number]


def test_a_long_answer_takes_little_room_and_comes_back_whole(tmp_path):
    async def scenario():
        async with contextlib.aclosing(SqliteStore(tmp_path)) as store:
            empty = await store.fill(1)
            for number in range(20):
                await store.save(f"a.test/{number}", UNKNOWN_USERS)
            assert await store.claim("a.test/0") == UNKNOWN_USERS
            assert await store.fill(1) - empty < len(UNKNOWN_USERS.response) * 2

    asyncio.run(scenario())


def test_expired_records_make_room(tmp_path, advance):
    async def scenario():
        async with contextlib.aclosing(SqliteStore(tmp_path)) as store:
            empty = await store.fill(100_000)
            await store.save("a.test/key", Record(bytes(32), random.Random(1).randbytes(100_000)))
            await store.maintain()
            assert await store.fill(100_000) > 1
            advance(9 * DAY)
            await store.maintain()
            assert await store.fill(100_000) == empty

    asyncio.run(scenario())


def test_a_burst_is_paid_back_in_full(advance):
    pace = Pace()
    pace.charge(("a.test", "192.0.2.1"), 59)
    assert pace.wait(("a.test",)) == 0
    pace.charge(("a.test",), 601)
    advance(300)
    assert 290 < pace.wait(("a.test", "192.0.2.2")) <= 300
    assert pace.wait(("b.test", "192.0.2.1")) == 0
    advance(300)
    assert pace.wait(("a.test",)) == 0


def test_a_record_is_kept_for_seven_days_and_not_for_ever(tmp_path, advance):
    async def scenario():
        async with contextlib.aclosing(SqliteStore(tmp_path)) as store:
            await store.save("a.test/key", record := Record(bytes(32), b"{}"))
            advance(7 * DAY + 3600)
            await store.maintain()
            assert await store.claim("a.test/key") == record
            advance(DAY)
            await store.maintain()
            assert await store.claim("a.test/key") is None

    asyncio.run(scenario())


def test_a_counter_starts_again_after_a_minute(tmp_path, advance):
    async def scenario():
        async with contextlib.aclosing(SqliteStore(tmp_path)) as store:
            assert await store.count("a", 1) == (1, 60)
            advance(50)
            assert (await store.count("a", 1))[0] == 2
            advance(11)
            assert await store.count("a", 1) == (1, 60)

    asyncio.run(scenario())


@pytest.mark.parametrize(("published", "longest"), [(True, 3600), (False, 300)])
def test_a_key_is_asked_for_once_and_kept_no_longer_than_the_draft_allows(
    monkeypatch, advance, published, longest
):
    record, asked = format_record(Ed25519PrivateKey.generate().public_key()).encode(), []

    async def query_txt(name):
        asked.append(name)
        return [record] if published else [], DAY

    async def scenario():
        keys, key_id = LookupCache(verifier.look_up_key), KeyId.parse("s1._idmxkey.a.test")
        await asyncio.gather(keys.get(key_id), keys.get(key_id))
        advance(longest - 30)
        await keys.get(key_id)
        assert len(asked) == 1
        advance(31)
        await keys.get(key_id)
        assert len(asked) == 2

    monkeypatch.setattr(resolver, "query_txt", query_txt)
    asyncio.run(scenario())

"""Records outlast releases; records, counters and keys are kept as long as they should be."""

import asyncio
import contextlib
import sqlite3
import time
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from idmx_milter.inbound import verifier
from idmx_milter.inbound.store.base import Record
from idmx_milter.inbound.store.sqlite_store import FILE_NAME, SqliteStore
from idmx_milter.net import resolver
from idmx_milter.protocol.key_record import KeyId, format_record
from idmx_milter.runtime.caches import LookupCache

DAY = 86_400


@pytest.fixture
def advance(monkeypatch):
    def advance(seconds):
        for name in ("time", "monotonic"):
            clock = getattr(time, name)
            monkeypatch.setattr(time, name, lambda clock=clock: clock() + seconds)

    return advance


def test_records_of_format_1_open_whole(tmp_path):
    dump = Path(__file__).parents[2] / "formats" / "idempotency-1.sql"
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection:
        connection.executescript(dump.read_text())

    async def scenario():
        async with contextlib.aclosing(SqliteStore(tmp_path)) as store:
            return await store.claim("example.net/k1")

    response = b'{"results":[{"recipient":"bob@example.org","status":"accepted"}]}'
    assert asyncio.run(scenario()) == Record(bytes(range(32)), response)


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

"""What users have stored must open whole in every later release."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from idmx_milter.discovery import store
from idmx_milter.discovery.endpoint import Advertisement, Endpoint
from idmx_milter.outbound.delivery import schema
from idmx_milter.outbound.delivery.state import Recipient, State
from idmx_milter.protocol.schedule import History
from idmx_milter.runtime.database import Database, open_durable, open_read_only
from idmx_milter.runtime.errors import OperatorError

FORMATS = Path(__file__).parents[2] / "formats"


def restored(tmp_path, dump, migrations):
    """Dumps are never edited. A new format adds a migration, and a dump of its own."""
    path = tmp_path / "stored.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((FORMATS / dump).read_text())
    open_durable(path, migrations).close()
    return closing(open_read_only(path, migrations))


def test_a_ledger_of_format_1_opens_whole(tmp_path):
    with restored(tmp_path, "ledger-1.sql", schema.MIGRATIONS) as ledger:
        [delivery] = schema.unfinished(ledger)
        assert schema.holds_route(ledger, "example.net")
        stored = ledger.execute("SELECT state FROM deliveries").fetchone()[0]
    assert (delivery.queue_id, delivery.head) == ("4B1C2D", b"Subject: x\r\n\r\n")
    assert delivery.recipients == {
        "bob@example.net": Recipient(
            State.PENDING, History(100, 160, 130, 1, False), "k1", "4.7.0", "slow down", "4B1C2D"
        ),
        "carol@example.net": Recipient(State.ACCEPTED, None, None, "2.0.0", "accepted", None),
    }
    request = delivery.requests["k1"]
    assert request.framing.head.startswith(
        b'--b1\r\nContent-Type: application/json\r\n\r\n{"from":null,'
    )
    assert (request.recipients, request.unsure_at) == (("bob@example.net",), "idmx.example.net")
    assert schema.encode_state(delivery) == stored


def test_pins_and_routes_of_format_1_open_whole(tmp_path):
    with restored(tmp_path, "discovery-1.sql", store.MIGRATIONS) as discovery:
        pin, route = (
            store.read_pin(discovery, "example.net", 150),
            store.read_route(discovery, "example.net"),
        )
    endpoint = Endpoint("idmx.example.net", 8443, ("198.51.100.9",))
    assert pin == store.Pin("example.net", Advertisement((endpoint,), True), 100, 200)
    assert route == store.Route("example.net", "why", "basis", 100, 200, None, 150, 110, True)


def test_migrations_run_in_order_and_a_later_format_is_refused_untouched(tmp_path):
    path, first = tmp_path / "db", "CREATE TABLE t (a); INSERT INTO t VALUES (1)"
    open_durable(path, [first]).close()
    with closing(open_durable(path, [first, "ALTER TABLE t ADD b DEFAULT 2"])) as migrated:
        assert migrated.execute("SELECT * FROM t").fetchall() == [(1, 2)]
    before = path.read_bytes()
    with pytest.raises(OperatorError, match="format 2 is from a later release"):
        open_durable(path, [first])
    assert path.read_bytes() == before


def test_a_failed_commit_stores_nothing_of_its_batch_and_the_next_one_works(tmp_path):
    async def write():
        database = Database(tmp_path / "db", ["CREATE TABLE t (a UNIQUE)"])

        def insert(value):
            return database.write(lambda db: db.execute("INSERT INTO t VALUES (?)", [value]))

        failed = await asyncio.gather(insert(1), insert(1), return_exceptions=True)
        await insert(2)
        rows = [row["a"] for row in database.reader.execute("SELECT a FROM t")]
        await database.close()
        return [type(error) for error in failed], rows

    assert asyncio.run(write()) == ([sqlite3.IntegrityError] * 2, [2])

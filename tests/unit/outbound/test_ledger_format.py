"""What users have stored must open whole in every later release."""

import asyncio
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from idmx_milter.discovery import store
from idmx_milter.discovery.endpoint import Advertisement, Endpoint
from idmx_milter.outbound import tallies
from idmx_milter.outbound.delivery import schema
from idmx_milter.outbound.delivery.ledger import Ledger
from idmx_milter.outbound.delivery.state import Pause, Recipient, State
from idmx_milter.outbound.delivery.upload import RequestBody
from idmx_milter.outbound.message.content import MessageContent
from idmx_milter.outbound.message.identity import identify
from idmx_milter.outbound.message.mail import Address, Mail
from idmx_milter.outbound.message.trace import read_trace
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
    assert (request.recipients, request.in_doubt_at) == (("bob@example.net",), "idmx.example.net")


@pytest.mark.parametrize("keeps_received", [True, False])
def test_requests_that_format_1_left_open_keep_their_keys_and_bytes(tmp_path, keeps_received):
    """Release 0.1.0 wrote the ledger and the requests. The messages are as Postfix queued them."""
    captured = json.loads((FORMATS / "ledger-1-open.json").read_text())

    async def repeat(ledger, message):
        content, sender = MessageContent(tmp_path), Address.parse("alice@example.org")
        content.feed(message["queued"].encode())
        content.finish()
        trace = read_trace(content.fields(), captured["postfix_uid"])
        identity = identify(sender.name, content, trace, message["ident"], keeps_received)
        mail = Mail(sender, content, trace, identity, True, False, ())
        delivery = ledger.entry_for(mail, "example.net", [message["to"]]).delivery
        [request] = delivery.requests.values()
        assert (delivery.trusted, request.in_doubt_at) == (True, "idmx.example.net")
        body = RequestBody(request.framing, delivery.head, content.body)
        return request.key, (await body.digest_and_content(None))[1].decode()

    async def repeat_all():
        ledger = Ledger(Database(tmp_path / "stored.sqlite", schema.MIGRATIONS))
        return [await repeat(ledger, message) for message in captured["messages"]]

    with restored(tmp_path, "ledger-1-open.sql", schema.MIGRATIONS):
        assert asyncio.run(repeat_all()) == [(m["key"], m["posted"]) for m in captured["messages"]]


def test_a_ledger_of_format_2_opens_whole(tmp_path):
    with restored(tmp_path, "ledger-2.sql", schema.MIGRATIONS) as ledger:
        [delivery] = schema.unfinished(ledger)
        stored = ledger.execute("SELECT state FROM deliveries").fetchone()[0]
    recipient = delivery.recipients["bob@example.net"]
    assert (recipient.history.last_attempt, recipient.pause) == (101, Pause(220, 1))
    assert (delivery.submission_id, delivery.labels) == ("4B1C2D", "0123456789abcdef")
    assert schema.encode_state(delivery) == stored


def test_deferrals_and_the_outage_are_stored(tmp_path):
    with restored(tmp_path, "ledger-3.sql", schema.MIGRATIONS) as ledger:
        row = dict(ledger.execute("SELECT * FROM deliveries").fetchone())
    delivery = schema.decode(row)._replace(deferrals={"idmx-1": 2}, outage="idmx.example.net")
    assert schema.decode(row | {"state": schema.encode_state(delivery)}) == delivery


@pytest.mark.parametrize("migrated", [True, False])
def test_counts_of_format_2_are_read_before_and_after_the_migration(tmp_path, migrated):
    migrations = schema.MIGRATIONS if migrated else schema.MIGRATIONS[:2]
    with closing(open_durable(tmp_path / "db", schema.MIGRATIONS[:2])) as ledger:
        ledger.execute("INSERT INTO counts VALUES (1, 'direct', '', 7)")
    with closing(open_durable(tmp_path / "db", migrations)) as ledger:
        assert tallies.read(ledger) == tallies.Tally({("direct", ""): 7})


def test_a_ledger_of_format_3_opens_whole(tmp_path):
    with restored(tmp_path, "ledger-3.sql", schema.MIGRATIONS) as ledger:
        assert schema.tagged(ledger, "0123456789abcdef") == [(160, *schema.unfinished(ledger))]
        assert tallies.read(ledger) == tallies.Tally(
            {("direct", "example.net"): 2, ("fallback", "example.com"): 1},
            {("example.net", 50): 2},
            {"outbound.never names it": 1},
            {"outbound.never names it": "example.com"},
        )


@pytest.mark.parametrize("dump", ["discovery-1.sql", "discovery-2.sql"])
def test_pins_and_routes_open_whole(tmp_path, dump):
    with restored(tmp_path, dump, store.MIGRATIONS) as discovery:
        pin, route = (
            store.read_pin(discovery, "example.net", 150),
            store.read_route(discovery, "example.net"),
        )
        failure = store.read_failure(discovery, "example.net")
    assert failure == (store.Failure("example.net", 120, "refused") if "2" in dump else None)
    endpoint = Endpoint("idmx.example.net", 8443, ("198.51.100.9",))
    assert pin == store.Pin("example.net", Advertisement((endpoint,), True), 100, 200)
    assert route == store.Route("example.net", "why", "basis", 200, None, 150, 110)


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

"""How the ledger is stored. The policy daemon and the commands read it through this too."""

import json
import math
import sqlite3
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from idmx_milter.config.model import Config
from idmx_milter.outbound.delivery.state import Delivery, Pause, Recipient, Request, State
from idmx_milter.protocol.body import Framing
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.schedule import History

MIGRATIONS = (
    """
    CREATE TABLE deliveries (
        id INTEGER PRIMARY KEY,
        fingerprint BLOB NOT NULL,
        domain TEXT NOT NULL,
        token TEXT NOT NULL,
        queue_id TEXT NOT NULL,
        holds_route INTEGER NOT NULL,
        wake_at REAL,  -- NULL once it is finished, or its message has left the queue
        saved_at REAL NOT NULL,
        state TEXT NOT NULL,
        head BLOB
    );
    CREATE INDEX deliveries_by_fingerprint ON deliveries (fingerprint);
    CREATE INDEX deliveries_by_wake ON deliveries (wake_at) WHERE wake_at IS NOT NULL;
    CREATE INDEX deliveries_holding ON deliveries (domain) WHERE holds_route;
    CREATE TABLE authenticated (
        queue_id TEXT NOT NULL,
        client TEXT NOT NULL,
        noted_at REAL NOT NULL,
        PRIMARY KEY (queue_id, client)
    ) WITHOUT ROWID;
    CREATE TABLE counts (
        day INTEGER NOT NULL,
        path TEXT NOT NULL,
        domain TEXT NOT NULL,
        recipients INTEGER NOT NULL,
        PRIMARY KEY (day, path, domain)
    ) WITHOUT ROWID
    """,
    # In format 2, `state` also holds the identity, pauses and the time of the last attempt.
    "DROP TABLE authenticated",
    """
    ALTER TABLE deliveries ADD tag TEXT;  -- of a message from `send`
    CREATE INDEX deliveries_by_tag ON deliveries (tag) WHERE tag IS NOT NULL;
    CREATE TABLE latencies (
        day INTEGER NOT NULL,
        domain TEXT NOT NULL,
        within INTEGER NOT NULL,  -- milliseconds
        recipients INTEGER NOT NULL,
        PRIMARY KEY (day, domain, within)
    ) WITHOUT ROWID;
    CREATE TABLE smtp_reasons (
        day INTEGER NOT NULL,
        reason TEXT NOT NULL,
        example TEXT NOT NULL DEFAULT '',  -- the latest domain
        recipients INTEGER NOT NULL,
        PRIMARY KEY (day, reason)
    ) WITHOUT ROWID
    """,
)
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def ledger_path(config: Config) -> Path:
    return config.outbound_dir / "ledger.sqlite"


def holds_route(connection: sqlite3.Connection, domain: Domain) -> bool:
    query = "SELECT 1 FROM deliveries WHERE domain = ? AND holds_route LIMIT 1"
    return connection.execute(query, [domain]).fetchone() is not None


def held_domains(connection: sqlite3.Connection) -> set[Domain]:
    rows = connection.execute("SELECT DISTINCT domain FROM deliveries WHERE holds_route")
    return {row[0] for row in rows}


def committed(connection: sqlite3.Connection) -> Iterator[tuple[Domain, str]]:
    """Recipients for whom Postfix, left to itself, could double a message or bypass an answer."""
    return _committed_in(connection.execute("SELECT * FROM deliveries WHERE holds_route"))


def has_committed(connection: sqlite3.Connection, domain: Domain) -> bool:
    rows = connection.execute("SELECT * FROM deliveries WHERE domain = ? AND holds_route", [domain])
    return any(_committed_in(rows))


def _committed_in(rows: Iterable[sqlite3.Row]) -> Iterator[tuple[Domain, str]]:
    for delivery in map(decode, rows):
        for name, recipient in delivery.recipients.items():
            if delivery.is_committed(name) or (recipient.final and not recipient.finished):
                yield delivery.domain, name


def waiting(connection: sqlite3.Connection, queue_ids: Container[str]) -> Iterator[Delivery]:
    """The unfinished deliveries of these messages."""
    rows = connection.execute("SELECT * FROM deliveries WHERE wake_at IS NOT NULL")
    return (decode(row) for row in rows if row["queue_id"] in queue_ids)


def unfinished(
    connection: sqlite3.Connection, saved_before: float = math.inf
) -> Iterator[Delivery]:
    """The one that is due next comes first."""
    query = "SELECT * FROM deliveries WHERE wake_at IS NOT NULL AND saved_at < ? ORDER BY wake_at"
    return map(decode, connection.execute(query, [saved_before]))


def count_unfinished(connection: sqlite3.Connection) -> int:
    query = "SELECT count(*) FROM deliveries WHERE wake_at IS NOT NULL"
    return int(connection.execute(query).fetchone()[0])


def tagged(connection: sqlite3.Connection, tag: str) -> list[tuple[float, Delivery]]:
    """The deliveries of a message from `send`, each with the time when it was last saved."""
    rows = connection.execute("SELECT * FROM deliveries WHERE tag = ? ORDER BY id", [tag])
    return [(row["saved_at"], decode(row)) for row in rows]


def encode_state(delivery: Delivery) -> str:
    state: dict[str, object] = {
        "sender": delivery.sender,
        "arrived": delivery.arrived,
        "submission_id": delivery.submission_id,
        "labels": delivery.labels,
        "claimed_id": delivery.claimed_id,
        "trusted": delivery.trusted,
        "peer": delivery.peer,
        "recipients": {name: _encode_recipient(r) for name, r in delivery.recipients.items()},
        "requests": {key: _encode_request(request) for key, request in delivery.requests.items()},
    }
    if delivery.deferrals:
        state["deferrals"] = delivery.deferrals
    if delivery.outage:
        state["outage"] = delivery.outage
    if delivery.required:
        state["required"] = True
    return _ENCODER.encode(state)


def decode(row: sqlite3.Row) -> Delivery:
    state = json.loads(row["state"])
    return Delivery(
        fingerprint=row["fingerprint"],
        domain=row["domain"],
        sender=state["sender"],
        arrived=tuple(state["arrived"]),
        token=row["token"],
        submission_id=state.get("submission_id"),
        labels=state.get("labels"),
        queue_id=row["queue_id"],
        claimed_id=state["claimed_id"],
        in_queue=row["wake_at"] is not None,
        trusted=state["trusted"],
        peer=tuple(state["peer"]) if state["peer"] else None,
        head=row["head"],
        recipients={name: _decode_recipient(*r) for name, r in state["recipients"].items()},
        requests={key: _decode_request(key, *r) for key, r in state["requests"].items()},
        deferrals=state.get("deferrals", {}),
        outage=state.get("outage", ""),
        required=state.get("required", False),
    )


def _encode_recipient(recipient: Recipient) -> list[object]:
    past, pause = recipient.history, recipient.pause
    history = past and [
        *(past.first_attempt, past.due, past.not_before),
        *(past.failures, past.may_fall_back, past.last_attempt),
    ]
    return [
        *(recipient.state, history, recipient.request),
        *(recipient.dsn, recipient.text, recipient.reported_as),
        pause,
    ]


def _decode_recipient(
    state: str,
    history: list[Any] | None,
    request: str | None,
    dsn: str,
    text: str,
    reported_as: str | None,
    pause: list[Any] | None = None,
) -> Recipient:
    past, paused = History(*history) if history else None, Pause(*pause) if pause else None
    return Recipient(State(state), past, request, dsn, text, reported_as, paused)


def _encode_request(request: Request) -> list[object]:
    framing, head = request.framing, request.own_head
    return [
        *(framing.boundary, framing.envelope.decode(), request.recipients, request.in_doubt_at),
        *([head.decode("latin-1")] if head else []),
    ]


def _decode_request(
    key: str,
    boundary: str,
    envelope: str,
    recipients: list[str],
    in_doubt_at: str | None,
    head: str | None = None,
) -> Request:
    framing, own_head = (
        Framing(boundary, envelope.encode()),
        head.encode("latin-1") if head else None,
    )
    return Request(key, framing, tuple(recipients), in_doubt_at, own_head=own_head)

"""How the ledger is stored. The policy daemon and the commands read it through this too."""

import json
import math
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from idmx_milter.config.model import Config
from idmx_milter.outbound.delivery.state import Delivery, Recipient, Request, State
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
)


def ledger_path(config: Config) -> Path:
    return config.outbound_dir / "ledger.sqlite"


def holds_route(connection: sqlite3.Connection, domain: Domain) -> bool:
    query = "SELECT 1 FROM deliveries WHERE domain = ? AND holds_route LIMIT 1"
    return connection.execute(query, [domain]).fetchone() is not None


def unfinished(
    connection: sqlite3.Connection, saved_before: float = math.inf
) -> Iterator[Delivery]:
    """The one that is due next comes first."""
    query = "SELECT * FROM deliveries WHERE wake_at IS NOT NULL AND saved_at < ? ORDER BY wake_at"
    return map(decode, connection.execute(query, [saved_before]))


def encode_state(delivery: Delivery) -> str:
    state = {
        "sender": delivery.sender,
        "arrived": delivery.arrived,
        "claimed_id": delivery.claimed_id,
        "trusted": delivery.trusted,
        "peer": delivery.peer,
        "recipients": {name: _encode_recipient(r) for name, r in delivery.recipients.items()},
        "requests": {key: _encode_request(request) for key, request in delivery.requests.items()},
    }
    return json.dumps(state, separators=(",", ":"))


def decode(row: sqlite3.Row) -> Delivery:
    state = json.loads(row["state"])
    return Delivery(
        fingerprint=row["fingerprint"],
        domain=row["domain"],
        sender=state["sender"],
        arrived=tuple(state["arrived"]),
        token=row["token"],
        queue_id=row["queue_id"],
        claimed_id=state["claimed_id"],
        trusted=state["trusted"],
        peer=tuple(state["peer"]) if state["peer"] else None,
        head=row["head"],
        recipients={name: _decode_recipient(*r) for name, r in state["recipients"].items()},
        requests={key: _decode_request(key, *r) for key, r in state["requests"].items()},
        row=row["id"],
    )


def _encode_recipient(recipient: Recipient) -> list[object]:
    past = recipient.history
    history = past and [
        past.first_attempt,
        past.due,
        past.not_before,
        past.failures,
        past.may_fall_back,
    ]
    return [
        recipient.state,
        history,
        recipient.request,
        recipient.dsn,
        recipient.text,
        recipient.told,
    ]


def _decode_recipient(
    state: str,
    history: list[Any] | None,
    request: str | None,
    dsn: str,
    text: str,
    told: str | None,
) -> Recipient:
    return Recipient(State(state), History(*history) if history else None, request, dsn, text, told)


def _encode_request(request: Request) -> list[object]:
    framing = request.framing
    return [framing.boundary, framing.envelope.decode(), request.recipients, request.unsure_at]


def _decode_request(
    key: str, boundary: str, envelope: str, recipients: list[str], unsure_at: str | None
) -> Request:
    return Request(key, Framing(boundary, envelope.encode()), tuple(recipients), unsure_at)

"""Show routes, queued IDMX mail with its next step, and the counts of 30 days.

The counts tell how mail left, why some went by SMTP, how each domain fared, what
was received, and from which domains.
"""

import argparse
import contextlib
import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from idmx_milter.admin.health import sending_health
from idmx_milter.cli import statistics
from idmx_milter.cli.output import SHOWN, moment, section
from idmx_milter.config.load import load_config
from idmx_milter.config.model import Config
from idmx_milter.discovery import store
from idmx_milter.inbound.counts import read_counts
from idmx_milter.inbound.senders import read_senders
from idmx_milter.outbound import tallies
from idmx_milter.outbound.delivery import schema
from idmx_milter.outbound.delivery.outlook import outlook
from idmx_milter.outbound.delivery.state import Delivery
from idmx_milter.outbound.notes import REHEARSAL_FILE, read_notes
from idmx_milter.outbound.unsigned import unsigned_domains
from idmx_milter.protocol.schedule import Schedule
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.database import open_read_only

EXAMPLES = """\
  postfix-idmx status
  postfix-idmx status --json | jq '.held[].queue_id'
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with every row")


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config)
    report: dict[str, Any] = {"mode": config.outbound.rollout.mode, "routes": [], "held": []}
    tally, unread = tallies.Tally(), 0
    for connection in _opened(store.store_path(config), store.MIGRATIONS):
        report["routes"] = _routes(connection, config)
    for connection in _opened(schema.ledger_path(config), schema.MIGRATIONS):
        shown = list(islice(schema.unfinished(connection), None if arguments.json else SHOWN))
        report["held"] = [row for d in shown for row in _held(d, config.outbound.schedule)]
        unread = max(0, schema.count_unfinished(connection) - len(shown))
        tally = tallies.read(connection)
    report |= sending_health(config) | statistics.of_sending(tally)
    report["unsigned"] = [asdict(row) for row in unsigned_domains(config.outbound_dir)]
    rehearsal = read_notes(config.outbound_dir / REHEARSAL_FILE)
    report["would_fail"] = [asdict(note) for note in rehearsal if report["mode"] == "observe"]
    if config.inbound:
        report["inbound"] = statistics.of_receiving(read_counts(config.inbound_dir))
        senders = read_senders(config.inbound_dir).items()
        report["senders"] = [{"domain": domain, **asdict(counts)} for domain, counts in senders]
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        sending = _describe(report, unread) if config.signing else ["Sending is not set up."]
        print("\n".join([*sending, *statistics.describe_receiving(report)]))
    return 0


def _opened(path: Path, migrations: Sequence[str]) -> Iterator[sqlite3.Connection]:
    if connection := open_read_only(path, migrations):
        with contextlib.closing(connection):
            yield connection


def _routes(connection: sqlite3.Connection, config: Config) -> list[dict[str, Any]]:
    now = time.time()
    pins = {pin.domain: pin.expires for pin in store.read_pins(connection, now)}
    sends = config.outbound.rollout.sends
    return [
        {
            "domain": route.domain,
            "route": "idmx" if route.valid_until > now and sends(route.domain) else "smtp",
            "reason": config.outbound.rollout.exclusion(route.domain) or route.reason,
            "pinned_until": pins.get(route.domain),
        }
        for route in store.read_routes(connection, "1 ORDER BY used_at DESC")
    ]


def _held(delivery: Delivery, schedule: Schedule) -> Iterator[dict[str, Any]]:
    for name, recipient in delivery.recipients.items():
        if not recipient.finished:
            ahead = outlook(delivery, name, schedule, time.time())
            yield {
                "queue_id": delivery.queue_id or None,
                "recipient": sanitize(name, 320) if not name.isprintable() else name,
                "attempts": recipient.history.failures if recipient.history else 0,
                "last_answer": f"{recipient.dsn} {recipient.text}",
                "next_step": ahead.step,
                "due": ahead.due,
            }


def _describe(report: dict[str, Any], unread: int) -> Iterator[str]:
    mode = "in observe mode" if report["mode"] == "observe" else report["mode"]
    if obstacle := report["obstacle"]:
        yield f"Sending is {mode}, but {obstacle}. Run 'postfix-idmx doctor'."
    else:
        yield f"Sending is {mode}."
    if keyless := report["keyless"]:
        yield f"Note: {keyless}."
    routes = [
        [
            r["domain"],
            r["route"],
            moment(r["pinned_until"]) if r["pinned_until"] else "-",
            r["reason"],
        ]
        for r in report["routes"]
    ]
    yield from section("Routes", ["DOMAIN", "ROUTE", "PINNED UNTIL", "WHY"], routes)
    held = [
        [
            *(row["queue_id"] or "?", row["recipient"], str(row["attempts"])),
            row["next_step"] + (f" at {moment(row['due'])}" if row["due"] else ""),
            row["last_answer"],
        ]
        for row in report["held"]
    ]
    heads = ["QUEUE ID", "RECIPIENT", "TRIES", "NEXT STEP", "LAST ANSWER"]
    yield from section("Queued for IDMX", heads, held, unread)
    yield from _notes(
        "Sender domains without a published key, in the last 7 days", report["unsigned"]
    )
    yield from statistics.describe_sending(report)
    yield from _notes("Would have failed over IDMX", report["would_fail"])


def _notes(title: str, notes: list[dict[str, Any]]) -> Iterator[str]:
    if rows := [[note["domain"], moment(note["seen_at"]), note["reason"]] for note in notes]:
        yield from section(title, ["DOMAIN", "SEEN", "WHY"], rows)

"""Look domains up now, update their routes, and explain each decision.

The exit status is 1 if DNS gave no answer for one of them, which is not the
same as "no IDMX".
"""

import argparse
import asyncio
import json
import logging
import time
from typing import Any

from idmx_milter.admin.accounts import become_owner_of
from idmx_milter.cli.output import moment
from idmx_milter.config import values
from idmx_milter.config.load import load_config
from idmx_milter.config.model import Config
from idmx_milter.discovery import store
from idmx_milter.discovery.capabilities import Unusable
from idmx_milter.discovery.decision import Choice, Decision
from idmx_milter.discovery.discovery import Discovery
from idmx_milter.postfix.instance import Postfix
from idmx_milter.postfix.snapshot import SnapshotWatcher
from idmx_milter.protocol.capabilities import VERSION
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.errors import OperatorError

EXAMPLES = """\
  postfix-idmx discover example.net example.com
  postfix-idmx discover --drop-pin example.net    it has left IDMX for good
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("domains", nargs="+", metavar="DOMAIN")
    parser.add_argument("--drop-pin", action="store_true", help="forget the pin first")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config)
    try:
        domains = [values.domain(name.rpartition("@")[2]) for name in arguments.domains]
    except ValueError as error:
        raise OperatorError(str(error)) from None
    if not config.signing or not config.outbound_dir.is_dir():
        raise OperatorError(
            "sending is not set up; add a [signing] table and run 'postfix-idmx setup'"
        )
    become_owner_of(config.outbound_dir)
    logging.disable(logging.WARNING)  # the report says it all
    reports = asyncio.run(_discover(config, domains, arguments.drop_pin))
    print(json.dumps(reports, indent=2) if arguments.json else "\n".join(map(_describe, reports)))
    return int(any(report["dns"] == "error" for report in reports))


async def _discover(config: Config, domains: list[Domain], drop_pin: bool) -> list[dict[str, Any]]:
    discovery = Discovery(config, SnapshotWatcher(Postfix(config.postfix_dir)))
    try:
        return [await _report(discovery, domain, drop_pin) for domain in domains]
    finally:
        await discovery.close()


async def _report(discovery: Discovery, domain: Domain, drop_pin: bool) -> dict[str, Any]:
    dropped = drop_pin and await discovery.database.write(lambda db: store.delete_pin(db, domain))
    decision = await discovery.refresh(domain, used=True)
    announcement, route = decision.announcement, discovery.route(domain)
    receiver = await _ask_receiver(discovery, decision) if decision.choice is Choice.IDMX else None
    pin = store.read_pin(discovery.database.reader, domain, time.time())
    return {
        "domain": domain,
        "route": "idmx" if discovery.routed_since(domain) else "smtp",
        "reason": route.reason if route else decision.reason,
        "dns": "error" if announcement.dns_failed else "none" if announcement.absence else "found",
        "dnssec": announcement.advertisement.validated,
        "endpoints": [str(endpoint) for endpoint in announcement.advertisement.endpoints],
        "addresses": [peer.address for peer in decision.peers],
        "receiver": receiver,
        "pinned_until": pin and pin.expires,
        "pin_dropped": dropped,
    }


async def _ask_receiver(discovery: Discovery, decision: Decision) -> dict[str, Any]:
    try:
        peer, limits = await discovery.capabilities.fetch_from_any(decision)
    except Unusable as error:
        return {"error": f"{error}; mail would wait for it, then fall back to SMTP"}
    if VERSION not in limits.versions:
        return {
            "error": f"{peer.host} does not serve IDMX {VERSION}; mail falls back to SMTP at once"
        }
    return {
        "peer": str(peer),
        "max_message_size": limits.max_message_size,
        "max_recipients": limits.max_recipients,
        "abuse_contact": limits.abuse_contact and sanitize(limits.abuse_contact),
    }


def _describe(report: dict[str, Any]) -> str:
    lines = [f"{report['domain']}: {report['route'].upper()}: {report['reason']}"]
    if report["dns"] == "error":
        lines.append("  DNS gave no answer, so it is not known whether the domain has IDMX")
    if report["endpoints"]:
        signed = " (validated by DNSSEC)" if report["dnssec"] else ""
        lines.append(f"  endpoints  {', '.join(report['endpoints'])}{signed}")
    if receiver := report["receiver"]:
        takes = "{peer} takes {max_message_size} bytes and {max_recipients} recipients"
        lines.append(f"  receiver   {receiver.get('error') or takes.format(**receiver)}")
    if report["pin_dropped"]:
        lines.append("  pin        dropped")
    if report["pinned_until"]:
        lines.append(f"  pin        until {moment(report['pinned_until'])}")
    return "\n".join(lines)

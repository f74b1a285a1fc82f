"""Look domains up now, update their routes, and explain each decision.

With --selector it also shows the key that each domain has published under that
name. A host that only receives can ask for that too.

The exit status is 1 if DNS gave no answer for one of them, which is not the
same as "no IDMX".
"""

import argparse
import asyncio
import json
import logging
from typing import Any

from idmx_milter.admin.accounts import become_owner_of
from idmx_milter.cli.output import moment
from idmx_milter.config import values
from idmx_milter.config.live import LiveConfig
from idmx_milter.config.load import load_config
from idmx_milter.config.model import Config
from idmx_milter.outbound.control import ask_daemon
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.postfix.settings.snapshot import SnapshotWatcher
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.key_id import KeyId
from idmx_milter.protocol.key_record import KeyRecordError, format_record, select_key
from idmx_milter.runtime.errors import OperatorError

EXAMPLES = """\
  postfix-idmx discover example.net example.com
  postfix-idmx discover --drop-pin example.net    it has left IDMX for good
  postfix-idmx discover --selector s1 example.net
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("domains", nargs="+", metavar="DOMAIN")
    parser.add_argument("--drop-pin", action="store_true", help="forget the pin first")
    parser.add_argument("--selector", metavar="NAME", help="also show this signing key")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config)
    try:
        domains = [values.domain(name.rpartition("@")[2]) for name in arguments.domains]
        selector = arguments.selector
        key_ids = [] if selector is None else [KeyId(selector.strip().lower(), d) for d in domains]
    except ValueError as error:
        raise OperatorError(str(error)) from None
    logging.disable(logging.WARNING)  # the report says it all
    if config.signing and config.outbound_dir.is_dir():
        become_owner_of(config.outbound_dir)
        reports = _discover(config, domains, arguments.drop_pin)
    elif key_ids and not arguments.drop_pin:
        reports = [{"domain": domain} for domain in domains]
    else:
        raise OperatorError(
            "sending is not set up; add a [signing] table and run 'postfix-idmx setup'"
        )
    for report, key in zip(reports, _keys(key_ids) if key_ids else (), strict=False):
        report["key"] = key
    print(json.dumps(reports, indent=2) if arguments.json else "\n".join(map(_describe, reports)))
    return int(any("error" in (r.get("dns"), r.get("key", {}).get("dns")) for r in reports))


def _discover(config: Config, domains: list[Domain], drop_pin: bool) -> list[dict[str, Any]]:
    directory = Postfix(config.postfix_dir).settings().socket_directory
    reports = list(filter(None, (ask_daemon(directory, domain, drop_pin) for domain in domains)))
    if len(reports) == len(domains):
        return reports
    return asyncio.run(_discover_alone(config, domains, drop_pin))


async def _discover_alone(
    config: Config, domains: list[Domain], drop_pin: bool
) -> list[dict[str, Any]]:
    from idmx_milter.discovery.parts import open_discovery  # a costly import

    watcher = SnapshotWatcher(Postfix(config.postfix_dir))
    try:
        async with open_discovery(LiveConfig(config), watcher, wait=False) as parts:
            return [await parts.explainer.explain(domain, drop_pin) for domain in domains]
    except BlockingIOError:
        raise OperatorError("the milter is starting or stopping; try again in a moment") from None


def _keys(key_ids: list[KeyId]) -> list[dict[str, Any]]:
    from idmx_milter.admin.publication import ask_all, fault_text  # costly imports
    from idmx_milter.net.resolver import DnsError, query_txt

    keys = []
    for name, answer in zip(
        names := list(map(str, key_ids)), ask_all(query_txt, names), strict=True
    ):
        key: dict[str, Any] = {"name": name, "dns": "ok", "record": None, "error": None}
        if isinstance(answer, DnsError):
            key |= {"dns": "error", "error": fault_text(answer)}
        else:
            try:
                key["record"] = format_record(select_key(answer[0]))
            except KeyRecordError as error:
                key["error"] = str(error)
        keys.append(key)
    return keys


def _describe(report: dict[str, Any]) -> str:
    lines = _describe_route(report) if "route" in report else [f"{report['domain']}:"]
    if key := report.get("key"):
        lines.append(f"  key        {key['name']}: {key['record'] or key['error']}")
    return "\n".join(lines)


def _describe_route(report: dict[str, Any]) -> list[str]:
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
    return lines

"""Tell what became of recent mail, sent or received, by IDMX or by SMTP.

Give an address, a queue ID, a Message-ID, or the id that the other side's trace
shows. It reads the mail log, so run it as root; no daemon need be running. The
exit status is 1 if nothing was found.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from idmx_milter.admin.trace.log import UnreadableLog
from idmx_milter.admin.trace.query import Query
from idmx_milter.admin.trace.report import recipients_asked_for, report_on
from idmx_milter.admin.trace.search import find_timelines
from idmx_milter.admin.trace.source import open_log
from idmx_milter.admin.trace.waits import Waits
from idmx_milter.cli.arguments import whole_number
from idmx_milter.cli.output import columns, moment
from idmx_milter.config.load import load_config
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.runtime.errors import OperatorError

EXAMPLES = """\
  postfix-idmx trace bob@example.net
  postfix-idmx trace 284D8EB4740
  postfix-idmx trace '<ae2cf029@example.org>' --json | jq .messages
"""

_DAY = 86_400
_OUTCOMES = {
    "turned_away": "turned away for now; its sender may try again",
    "expired": "expired, and returned to the sender",
    "unknown": "the log does not say how it ended",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "query", type=_query, metavar="ADDRESS|ID", help="a sender or a recipient, or an id"
    )
    parser.add_argument(
        "--last", type=whole_number(1000), default=10, metavar="N", help="messages; default: 10"
    )
    parser.add_argument(
        "--days", type=whole_number(3650), default=7, metavar="N", help="to look back; default: 7"
    )
    parser.add_argument("--log", metavar="FILE", help="read this file and its rotations instead")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _query(text: str) -> Query:
    try:
        return Query.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(arguments: argparse.Namespace) -> int:
    config, query = load_config(arguments.config), arguments.query
    settings = Postfix(config.postfix_dir).settings()
    since = time.time() - arguments.days * _DAY
    try:
        with open_log(arguments.log or settings["maillog_file"], since) as log:
            timelines, more = find_timelines(log, query, arguments.last)
    except UnreadableLog as error:
        raise OperatorError(
            f"the mail log cannot be read: {error}. If it is kept elsewhere, give --log FILE"
        ) from None
    waits = Waits(config, settings, [result for each in timelines for result in each.results()])
    messages = [report_on(each, recipients_asked_for(each, query), waits) for each in timelines]
    unread = log.unread + waits.unread
    if arguments.json:
        report = {"log": log.name, "messages": messages, "more": more, "unread": unread}
        print(json.dumps(report, indent=2))
    elif messages:
        print("\n\n".join("\n".join(_describe(message)) for message in messages))
        if more:
            print("\nThere are earlier messages; --last N shows more.")
    else:
        print(f"Nothing about {query.text} in {log.name} since {moment(since)}.")
    sys.stdout.flush()
    for part in unread:
        print(f"postfix-idmx: could not read {part}", file=sys.stderr)
    return int(not messages)


def _describe(message: dict[str, Any]) -> Iterator[str]:
    sender = "an unknown sender" if message["sender"] is None else message["sender"] or "<>"
    yield f"From {sender}" + (f", {message['message_id']}" if message["message_id"] else "")
    yield from columns(
        [[moment(e["time"]), e["queue_id"] or "NOQUEUE", e["text"]] for e in message["events"]]
    )
    for recipient in message["recipients"]:
        yield f"  => {recipient['address'] or 'the message'}: {_outcome(recipient)}"
        if wait := recipient["wait"]:
            yield from (f"     {line}" for line in _describe_wait(wait))


def _outcome(recipient: dict[str, Any]) -> str:
    if recipient["outcome"] in _OUTCOMES:
        return _OUTCOMES[recipient["outcome"]]
    how = " over IDMX" if recipient["over_idmx"] and not recipient["wait"] else ""
    known_as = f"; the receiver knows it as {i}" if (i := recipient["receiver_id"]) else ""
    return f"{recipient['outcome']}{how}{known_as}"


def _describe_wait(wait: dict[str, Any]) -> Iterator[str]:
    yield f"Why: {wait['why']}"
    yield f"Next: {wait['next_step']}" + (f" at {moment(wait['due'])}" if wait["due"] else "")
    if wait["shares_outage"]:
        yield f"It goes sooner if {wait['shares_outage']} is back, which another message tries."
    if wait["smtp_from"]:
        yield f"SMTP takes over: from {moment(wait['smtp_from'])}"

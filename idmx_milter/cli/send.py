"""Submit a test message through Postfix, and tell what becomes of it.

It is a real message: it arrives, is retried or bounces like any other. The exit
status is 0 only if it was delivered, over IDMX or by SMTP.
"""

import argparse
import json
import os
from dataclasses import asdict

from idmx_milter.admin.send.journey import Ending, Journey, Step
from idmx_milter.admin.send.message import TrialMessage
from idmx_milter.cli.arguments import whole_number
from idmx_milter.config.load import load_config
from idmx_milter.protocol.mailbox import Mailbox
from idmx_milter.protocol.text import sanitize
from idmx_milter.runtime.errors import OperatorError

EXAMPLES = """\
  postfix-idmx send --from alice@example.org --to bob@example.net
  postfix-idmx send --from alice@example.org --to bob@example.net --json | jq .over_idmx
"""

_LONGEST_WAIT = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for option, name, meaning in (
        ("--from", "sender", "an address in one of your domains"),
        ("--to", "recipient", "who gets the message"),
    ):
        parser.add_argument(
            option, dest=name, type=_address, required=True, metavar="ADDRESS", help=meaning
        )
    parser.add_argument(
        "--wait",
        type=whole_number(_LONGEST_WAIT),
        default=60,
        metavar="SECONDS",
        help="for a result; default: 60",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _address(text: str) -> Mailbox:
    try:
        return Mailbox.from_smtp(text.strip().removeprefix("<").removesuffix(">"))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"'{sanitize(text, 80)}': {error}") from None


def run(arguments: argparse.Namespace) -> int:
    if os.geteuid() != 0:
        raise OperatorError("send reads Postfix's queue and log; run it as root")
    steps: list[Step] = []
    message = TrialMessage(arguments.sender, arguments.recipient)
    tell = steps.append if arguments.json else _print_step
    ending = Journey(load_config(arguments.config), message, tell).run(arguments.wait)
    if arguments.json:
        print(json.dumps(asdict(ending) | {"steps": list(map(asdict, steps))}, indent=2))
    else:
        print(f"\n{_summary(ending)}")
    return int(ending.outcome != "delivered")


def _print_step(step: Step) -> None:
    print(f"{step.seconds:6.2f} s  {step.text}", flush=True)


def _summary(ending: Ending) -> str:
    summary = {
        "delivered": "Delivered over IDMX." if ending.over_idmx else "Delivered.",
        "partial": f"Delivered to {ending.answer}.",
        "refused": "Not delivered.",
        "deferred": "Not delivered yet. It stays in Postfix's queue, where 'mailq' shows it.",
        "unknown": "It is not known whether the message was delivered.",
    }[ending.outcome]
    reason = ending.reason_for_smtp
    return f"{summary} IDMX was not used: {sanitize(reason, 600)}" if reason else summary

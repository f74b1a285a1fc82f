"""Sends numbered mail through faults, and fails unless every recipient is accounted for."""

import argparse
import sys
from pathlib import Path

from tests.lab import Lab
from tools.soak import faults
from tools.soak.accounts import Accounts
from tools.soak.logs import whole
from tools.soak.run import Soak


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tools.soak",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--messages", type=int, default=20_000, help="how many to send")
    parser.add_argument("--seed", type=int, default=1, help="of the messages and the faults")
    parser.add_argument("--rate", type=int, default=72, help="messages a second, at most")
    parser.add_argument("--blackout", type=int, default=180, help="seconds without our daemons")
    parser.add_argument("--logs", type=Path, default="build/soak", help="where to keep the logs")
    parser.add_argument("--no-damage", action="store_true", help="harm no file; no blackout")
    arguments = parser.parse_args()
    if min(arguments.messages, arguments.rate, arguments.blackout) < 1:
        parser.error("--messages, --rate and --blackout must be above zero")
    return arguments


def keep_logs(soak, accounts, directory):
    scene = soak.scene
    texts = {host.domain: whole(host.maillog) for host in scene.lab.hosts}
    texts |= {name: whole(scene.log_of(name)) for name in scene.daemons}
    lists = {
        "faults": sorted(soak.faults.record, key=lambda fault: fault.began),
        "duplicates": (f"{to}: {window} ({why})" for to, window, why in accounts.duplicates),
        "problems": accounts.problems,
    }
    texts |= {name: "".join(f"{line}\n" for line in lines) for name, lines in lists.items()}
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (directory / f"{name}.log").write_text(text)
    print(f"\nThe logs are in {directory}.")


def main():
    arguments = parse_arguments()
    print(f"{arguments.messages:,} messages, seed {arguments.seed}", flush=True)
    with Lab() as lab:
        without = faults.DAMAGE if arguments.no_damage else ()
        soak = Soak(
            lab,
            arguments.messages,
            arguments.seed,
            arguments.rate,
            arguments.blackout,
            without=without,
        )
        accounts = Accounts()
        try:
            soak.run()
            accounts = soak.accounts()
            print(*soak.report(accounts), sep="\n")
        finally:
            keep_logs(soak, accounts, arguments.logs)
    return bool(accounts.problems)


sys.exit(main())

"""Sends numbered mail through faults, and fails unless every recipient is accounted for."""

import argparse
import shutil
import sys
from pathlib import Path

from tests.lab import Lab
from tools.soak.run import Soak


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tools.soak",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--messages", type=int, default=20_000, help="how many to send")
    parser.add_argument("--seed", type=int, default=1, help="of the messages and the faults")
    parser.add_argument("--rate", type=int, default=80, help="messages a second, at most")
    parser.add_argument("--logs", type=Path, default="build/soak", help="where to keep the logs")
    arguments = parser.parse_args()
    if arguments.messages < 1 or arguments.rate < 1:
        parser.error("--messages and --rate must be above zero")
    return arguments


def keep_logs(soak, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for host in soak.scene.lab.hosts:
        shutil.copy(host.maillog, directory / f"{host.domain}.log")
    for name, daemon in soak.scene.daemons.items():
        (directory / f"{name}.log").write_text(daemon.output())
    (directory / "faults.log").write_text("".join(f"{fault}\n" for fault in soak.faults.record))
    print(f"\nThe logs are in {directory}.")


def main():
    arguments = parse_arguments()
    print(f"{arguments.messages:,} messages, seed {arguments.seed}", flush=True)
    with Lab() as lab:
        soak = Soak(lab, arguments.messages, arguments.seed, arguments.rate)
        try:
            soak.run()
            accounts = soak.accounts()
            print(*soak.report(accounts), sep="\n")
        finally:
            keep_logs(soak, arguments.logs)
    return bool(accounts.problems)


sys.exit(main())

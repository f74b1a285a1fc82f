"""Measures IDMX beside SMTP. It fails if a message goes astray, not if a target is missed."""

import argparse
import os
import platform
import re
import sys
import time
from pathlib import Path

from tests.lab import Lab
from tests.lab.namespace import run
from tools.bench.results import cpu_table, results_table
from tools.bench.rig import Rig
from tools.bench.rows import ROWS, Plan


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tools.bench",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:10}{row.__doc__}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument("--rounds", type=int, default=Plan.rounds, help="default: %(default)s")
    parser.add_argument("--scale", type=float, default=1, help="of every count and of the 25 MiB")
    parser.add_argument("--cpu", action="store_true", help="add CPU time per message, by process")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no row is called {min(unknown)}; there are {', '.join(ROWS)}")
    if arguments.rounds < 1 or arguments.scale <= 0:
        parser.error("--rounds and --scale must be above zero")
    return arguments


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    postfix = run("postconf", "-dh", "mail_version").strip()
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()},"
        f" Postfix {postfix}, Python {platform.python_version()}"
    )


def main():
    arguments = parse_arguments()
    plan, results = Plan(arguments.rounds, arguments.scale), []
    with Lab() as lab:
        rig = Rig(lab)
        try:
            for name in dict.fromkeys(arguments.rows or ROWS):
                began = time.monotonic()
                results += ROWS[name](rig, plan)
                print(f"{name}: done in {time.monotonic() - began:.0f} s", file=sys.stderr)
        except AssertionError:
            for title, text in lab.logs(lines=10):
                print(f"--- {title}\n{text}", file=sys.stderr)
            raise
        finally:
            print(f"\n{results_table(results)}\n")
    if arguments.cpu:
        print(f"{cpu_table(results)}\n")
    print(f"{machine()}. Rounds: {plan.rounds}; scale: {plan.scale:g}.")
    print(f"All {rig.verified:,} messages arrived once, by the intended path.")


main()

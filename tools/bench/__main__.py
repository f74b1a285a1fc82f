"""Measures IDMX beside SMTP. It fails if a message is lost or goes the wrong way."""

import argparse
import os
import platform
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

from tests.lab.namespace import run
from tools.bench.results import cpu_table, results_table
from tools.bench.rig import open_rig
from tools.bench.rows import QUICK, ROWS, Plan


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tools.bench",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:12}{row.__doc__}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument("--rounds", type=int, help=f"default: {Plan.rounds}")
    parser.add_argument("--scale", type=float, help="of every count and of the 25 MiB")
    parser.add_argument("--quick", action="store_true", help="one round at a tenth of the size")
    parser.add_argument("--cpu", action="store_true", help="add CPU time per message, by process")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no row is called {min(unknown)}; there are {', '.join(ROWS)}")
    given = {k: v for k in ("rounds", "scale") if (v := getattr(arguments, k)) is not None}
    if any(value <= 0 for value in given.values()):
        parser.error("--rounds and --scale must be above zero")
    return arguments, replace(QUICK if arguments.quick else Plan(), **given)


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    postfix = run("postconf", "-dh", "mail_version").strip()
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()},"
        f" Postfix {postfix}, Python {platform.python_version()}"
    )


def main():
    arguments, plan = parse_arguments()
    results = []
    try:
        with open_rig() as rig:
            for name in dict.fromkeys(arguments.rows or ROWS):
                began = time.monotonic()
                results += ROWS[name](rig, plan)
                print(f"{name}: done in {time.monotonic() - began:.0f} s", file=sys.stderr)
    finally:
        print(f"\n{results_table(results)}\n")
    if arguments.cpu:
        print(f"{cpu_table(results)}\n")
    print(f"{machine()}. Rounds: {plan.rounds}; scale: {plan.scale:g}.")
    print(f"All {rig.verified:,} messages arrived once, by the intended path.")


main()

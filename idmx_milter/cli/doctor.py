"""Check everything at once, and say how to mend what is wrong.

The exit status is 1 if there is an error. Warnings and notes do not count.
"""

import argparse
import json
import os
import textwrap
from collections import Counter
from dataclasses import asdict

from idmx_milter.admin.doctor.all import run_checks
from idmx_milter.admin.doctor.finding import Level
from idmx_milter.runtime.errors import OperatorError

EXAMPLES = """\
  postfix-idmx doctor
  postfix-idmx doctor --json | jq '.findings[] | select(.level == "error")'
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    if os.geteuid() != 0:
        raise OperatorError("doctor looks at the system as each account sees it; run it as root")
    findings = list(run_checks(arguments.config))
    counts = Counter(finding.level for finding in findings)
    if arguments.json:
        report = {"ok": not counts[Level.ERROR], "findings": [asdict(each) for each in findings]}
        print(json.dumps(report, indent=2))
    else:
        for finding in findings:
            print(f"{finding.level:8}{finding.topic:13}{finding.message}")
            if finding.mend:
                print(textwrap.indent(f"mend: {finding.mend}", " " * 21))
        print(f"\nErrors: {counts[Level.ERROR]}. Warnings: {counts[Level.WARNING]}.")
    return int(bool(counts[Level.ERROR]))

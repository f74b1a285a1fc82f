"""Run the daemon that answers Postfix's transport lookups, in the foreground.

It has its routes from the milter. While it is down, all mail goes by SMTP. If
one is running already, the new one takes over without a gap and the old one ends.
"""

import argparse

import uvloop

from idmx_milter.config.load import load_config
from policy_service.server import run_policy

EXAMPLES = """\
  postfix-idmx policy
"""


def run(arguments: argparse.Namespace) -> int:
    uvloop.run(run_policy(load_config(arguments.config)))
    return 0

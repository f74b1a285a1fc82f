"""Run the daemon that answers Postfix's transport lookups, in the foreground.

It reads only what discovery has stored. SIGHUP reads the configuration again.
"""

import argparse

import uvloop

from idmx_milter.config.load import load_config
from policy_service.server import run_policy

EXAMPLES = """\
  postfix-idmx policy
  postmap -q example.net socketmap:unix:/var/spool/postfix/idmx/policy:idmx    ask it
"""


def run(arguments: argparse.Namespace) -> int:
    uvloop.run(run_policy(load_config(arguments.config)))
    return 0

"""Run the HTTPS server that receives IDMX mail and hands it to Postfix.

It stays in the foreground. SIGHUP reloads the configuration; SIGTERM lets the
requests under way finish. A renewed certificate is picked up without either.
"""

import argparse

import uvloop

from idmx_milter.config.load import load_config

EXAMPLES = """\
  postfix-idmx bridge
  systemctl reload postfix-idmx-bridge
"""


def run(arguments: argparse.Namespace) -> int:
    from idmx_milter.inbound.daemon import serve

    uvloop.run(serve(load_config(arguments.config)))
    return 0

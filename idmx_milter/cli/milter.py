"""Run the milter and the LMTP transport, which send mail over IDMX, in the foreground.

SIGHUP reads the configuration again. SIGTERM lets deliveries under way finish.
"""

import argparse

import uvloop

from idmx_milter.cli.main import leave
from idmx_milter.config.load import load_config
from idmx_milter.outbound.daemon import run_sender

EXAMPLES = """\
  postfix-idmx milter
  postfix-idmx --config /etc/postfix-idmx/second.toml milter
"""


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config)

    async def serve() -> None:
        leave(await run_sender(config))  # with the loop still open for libmilter's threads

    uvloop.run(serve())
    return 0

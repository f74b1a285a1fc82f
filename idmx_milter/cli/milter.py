"""Run the milter and the LMTP transport, which send mail over IDMX, in the foreground.

SIGHUP reads the configuration again. SIGTERM lets deliveries under way finish.
"""

import argparse
import logging
import os

import uvloop

from idmx_milter.config.load import load_config
from idmx_milter.outbound.service import run_sender

EXAMPLES = """\
  postfix-idmx milter
  postfix-idmx --config /etc/postfix-idmx/second.toml milter
"""


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config)

    async def serve() -> None:
        status = await run_sender(config)
        logging.shutdown()
        os._exit(status)  # libmilter's threads cannot be joined, and would call a dying Python

    uvloop.run(serve())
    return 0

"""Run the HTTPS server that receives IDMX mail and hands it to Postfix.

It stays in the foreground. SIGHUP reloads the configuration; SIGTERM lets the
requests under way finish. A renewed certificate is picked up without either.
"""

import argparse
import os

import uvloop

from idmx_milter.config.load import load_config

EXAMPLES = """\
  postfix-idmx bridge
  systemctl reload postfix-idmx-bridge
"""


def run(arguments: argparse.Namespace) -> int:
    # granian's allocator reads this as it loads. Without it, it keeps the buffers of past uploads.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:0")
    from idmx_milter.inbound.daemon import serve

    uvloop.run(serve(load_config(arguments.config)))
    # The server's threads may still hold idle connections, and would crash a finalizing Python.
    os._exit(0)

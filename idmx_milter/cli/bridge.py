"""Run the HTTPS server that receives IDMX mail and hands it to Postfix.

It stays in the foreground. SIGHUP reloads the configuration; SIGTERM lets the
requests under way finish. A renewed certificate is picked up without either.
"""

import argparse
import contextlib
import os

import uvloop

from idmx_milter.config.load import load_config
from idmx_milter.config.model import Config
from idmx_milter.postfix.instance import Postfix
from idmx_milter.runtime.daemon import Daemon, only_instance
from idmx_milter.runtime.maillog import start_logging
from idmx_milter.runtime.metrics import serve_metrics

EXAMPLES = """\
  postfix-idmx bridge
  systemctl reload postfix-idmx-bridge
"""


def run(arguments: argparse.Namespace) -> int:
    uvloop.run(_serve(load_config(arguments.config)))
    # The server's threads may still hold idle connections, and would crash a finalizing Python.
    os._exit(0)


async def _serve(config: Config) -> None:
    # granian's allocator reads this as it loads. Without it, it keeps the buffers of past uploads.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:0")
    from idmx_milter.inbound.daemon import Bridge, inbound_of, open_store

    inbound_of(config)
    daemon = Daemon(config.path, config.testing)
    settings = Postfix(config.postfix_dir).settings()
    start_logging("bridge", settings["myhostname"], settings.postlog_socket)
    with only_instance(config.inbound_dir, "bridge"):
        async with contextlib.aclosing(await open_store(config)) as store:
            bridge = Bridge(daemon, config, settings, store)
            serve_metrics(config.metrics, "bridge")
            await bridge.run()

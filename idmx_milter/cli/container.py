"""Show, reload or restart the daemons in a container that has our layer.

'status' fails unless the configuration is valid and each daemon that it needs
runs, so it serves as a health check. The layer itself runs 'start' whenever
Postfix is started: it mends owners, wires Postfix and starts the daemons.
"""

import argparse
import os
from pathlib import Path

from idmx_milter.admin.container import start, supervisor, switch
from idmx_milter.config.load import DEFAULT_PATH, load_config
from idmx_milter.config.model import Config
from idmx_milter.postfix.settings.instance import Postfix
from idmx_milter.runtime.errors import OperatorError

EXAMPLES = """\
  postfix-idmx container status
  postfix-idmx container reload     read config.toml again
  postfix-idmx container restart
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("status", "reload", "restart", "start"))
    parser.add_argument(
        "--postfix-dir",
        type=Path,
        default=start.DEFAULT_INSTANCE.config_dir,
        metavar="DIR",
        help="for 'start': the directory of the main.cf with which Postfix starts",
    )


def run(arguments: argparse.Namespace) -> int:
    if not supervisor.CONFIGURATION.exists():
        raise OperatorError("this is not a container with the layer that 'make image' adds")
    if arguments.config != DEFAULT_PATH:
        raise OperatorError(f"the layer runs {DEFAULT_PATH}, and no other configuration")
    if os.geteuid() != 0:
        raise OperatorError("only root controls the daemons; run it as root")
    if arguments.action == "start":
        start.before_postfix(Postfix(arguments.postfix_dir))
        return 0
    if switch.OFF.exists():
        print("IDMX is off; 'postfix-idmx setup' switches it on.")
        return 0 if arguments.action == "status" else 1
    config = load_config(DEFAULT_PATH)  # so a typo leaves the daemons as they are
    if not (config.signing or config.inbound):
        raise OperatorError("nothing is set up; run 'postfix-idmx setup'")
    if arguments.action == "restart":
        switch.restart_programs(config)
    if arguments.action == "reload":
        for program in switch.needed_programs(config):
            supervisor.reload(program)
    return _show(config)


def _show(config: Config) -> int:
    directory = Postfix(config.postfix_dir).settings().queue_directory
    pids = {name: supervisor.serving(name, directory) for name in switch.needed_programs(config)}
    for name, pid in pids.items():
        print(f"{name:13}{f'running, process {pid}' if pid else 'not running'}")
    return 0 if all(pids.values()) else 1

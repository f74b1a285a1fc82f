"""The command line. A command's module is imported only when it runs."""

import argparse
import contextlib
import importlib
import io
import os
import sqlite3
import sys
from pathlib import Path
from typing import NoReturn

from idmx_milter import __version__
from idmx_milter.config.load import DEFAULT_PATH
from idmx_milter.runtime.errors import OperatorError

COMMANDS = {
    "setup": "wire into Postfix, make missing keys, print the DNS records",
    "doctor": "check everything, and say how to mend what is wrong",
    "status": "show routes, queued IDMX mail and counts",
    "send": "submit a test message, and tell what becomes of it",
    "trace": "tell what became of recent mail, by address, queue ID or Message-ID",
    "discover": "look a domain up now, update its route, explain the decision",
    "key": "make, rotate, revoke and show signing keys",
    "probe": "check any IDMX receiver against the draft",
    "container": "show, reload or restart the daemons in a container",
    "milter": "run the milter and the transport, which send",
    "policy": "run the daemon that answers Postfix's transport lookups",
    "bridge": "run the HTTPS server that receives",
}
_DAEMONS = ("milter", "policy", "bridge")

_EXAMPLES = """\
  postfix-idmx setup --dry-run       see what would change
  postfix-idmx setup                 switch IDMX on
  postfix-idmx doctor                check it
  postfix-idmx setup --undo          take it out again
"""


def _parser(prog: str, description: str, epilog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        description=description,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help=f"default: {DEFAULT_PATH}")
    return parser


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Postfix's files may hold any bytes
        sys.stdout.reconfigure(errors="backslashreplace")
    leave(run_command())


def leave(status: int) -> NoReturn:
    """Skips Python's shutdown, which the threads of libmilter and the HTTP client can crash."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def run_command() -> int:
    listing = "".join(f"  {name:11}{summary}\n" for name, summary in COMMANDS.items())
    top = _parser(
        "postfix-idmx",
        "IDMX for Postfix: mail between domains as signed HTTPS requests, beside SMTP.",
        f"commands:\n{listing}\nexamples:\n{_EXAMPLES}",
    )
    top.add_argument("--version", action="version", version=f"postfix-idmx {__version__}")
    top.add_argument("command", nargs="?", choices=COMMANDS, metavar="COMMAND", help="see below")
    top.add_argument("rest", nargs=argparse.REMAINDER, metavar="...", help="see COMMAND --help")
    chosen = top.parse_args()
    if chosen.command is None:
        top.print_help(sys.stderr)
        return 2
    try:
        command = importlib.import_module(f"idmx_milter.cli.{chosen.command}")
        parser = _parser(
            f"postfix-idmx {chosen.command}",
            command.__doc__ or "",
            f"examples:\n{command.EXAMPLES}",
        )
        parser.set_defaults(config=chosen.config or DEFAULT_PATH)
        if hasattr(command, "add_arguments"):
            command.add_arguments(parser)
        status: int = command.run(parser.parse_args(chosen.rest))
    except BrokenPipeError:
        return 1
    except (OperatorError, sqlite3.Error) as error:
        return _fail(str(error))
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        needs_root = isinstance(error, PermissionError) and chosen.command not in _DAEMONS
        return _fail(f"{where}{error.strerror or error}{'; run it as root' if needs_root else ''}")
    except KeyboardInterrupt:
        return 130
    return status


def _fail(message: str) -> int:
    sys.stdout.flush()
    print(f"postfix-idmx: {message}", file=sys.stderr)
    return 1

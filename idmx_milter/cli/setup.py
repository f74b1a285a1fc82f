"""Wire IDMX into Postfix, make missing keys and print the DNS records.

Without a configuration, it proposes one from Postfix's own settings. Running it
again changes nothing, so run it after any change to config.toml or to Postfix's
milters, filters, restrictions or tables.
"""

import argparse
import os
from pathlib import Path

from idmx_milter.admin import rewire, systemd, undo
from idmx_milter.admin.config_edit import template, write_config
from idmx_milter.admin.keys import create_missing_keys
from idmx_milter.admin.layout import make_directories
from idmx_milter.admin.proposal import propose
from idmx_milter.admin.records import print_records
from idmx_milter.admin.wiring import editor
from idmx_milter.admin.wiring.edits import Files
from idmx_milter.config.load import load_config, parse_config, read_config_text
from idmx_milter.config.model import Config
from idmx_milter.postfix.instance import Postfix
from idmx_milter.runtime.errors import OperatorError

EXAMPLES = """\
  postfix-idmx setup --dry-run      show what would change
  postfix-idmx setup
  postfix-idmx setup --undo         back to plain Postfix; keys and state stay
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="show the changes, make none")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--undo", action="store_true", help="take IDMX out of Postfix")
    what.add_argument(
        "--no-wiring",
        action="store_true",
        help="make keys and directories, but edit no Postfix file",
    )
    what.add_argument(
        "--rewire",
        action="store_true",
        help="only bring up to date what an earlier setup wired, as an upgrade does",
    )


def run(arguments: argparse.Namespace) -> int:
    if os.geteuid() != 0 and not arguments.dry_run:
        raise OperatorError("setup changes Postfix's configuration; run it as root")
    if arguments.undo:
        undo.undo(arguments.config, arguments.dry_run)
        return 0
    if arguments.rewire:
        rewire.renew(load_config(arguments.config.absolute()), arguments.dry_run)
        return 0
    config, proposal = _configuration(arguments.config.absolute())
    postfix = Postfix(config.postfix_dir)
    if config.signing and "lmdb" not in postfix.run("postconf", "-m").split():
        raise OperatorError("Postfix cannot read LMDB tables; install the package postfix-lmdb")
    plan = editor.plan(postfix, config)
    wanted = plan.current if arguments.no_wiring else undo.sparing_fallback(postfix, plan)
    changes = editor.difference(plan.current, wanted)
    if arguments.dry_run:
        print("\n".join(changes) or "Postfix's settings need no change.")
        print("\nThis was a dry run; nothing has changed.")
        return 0
    if proposal:
        write_config(config.path, proposal)
    for key in create_missing_keys(config):
        print(f"Made the key {key.path}")
    make_directories(config, postfix, plan.settings)
    if changes:
        print("\n".join(changes))
        if plan.was_sending and not config.signing:
            undo.flush_ledger(config, postfix)
        outcome = editor.apply(postfix, plan.current, wanted, plan.record)
        print(f"\nPostfix is wired{outcome.value}.")
        _explain_size_limit(plan.current, wanted)
    elif not arguments.no_wiring:
        print("Postfix is wired already; nothing changed.")
    if config.signing and not arguments.no_wiring:
        rewire.report_gaps(postfix)
    print_records(config)
    _start_daemons(config)
    return 0


def _configuration(path: Path) -> tuple[Config, str | None]:
    """The configuration, and its text if that is yet to be written."""
    text = read_config_text(path) if path.exists() else template()
    config = parse_config(text, path)
    if config.signing or config.inbound:
        return config, None
    text = propose(text, path, Postfix(config.postfix_dir).settings())
    config = parse_config(text, path)
    print(f"Proposing {path} from Postfix's settings: send as {', '.join(config.signing)}.")
    print("To receive as well, fill in [inbound] there and run setup again.\n")
    return config, text


def _explain_size_limit(before: Files, after: Files) -> None:
    if (limit := after.main.get("message_size_limit")) != before.main.get("message_size_limit"):
        print(
            f"message_size_limit is now {limit or 'the default'}, for all mail:"
            " a host that receives IDMX must take 25 MiB."
        )


def _start_daemons(config: Config) -> None:
    needed = systemd.needed_daemons(config)
    if systemd.manages(config):
        for daemon in systemd.DAEMONS:
            (systemd.start if daemon in needed else systemd.stop)(daemon)
        print(f"\nRunning: {', '.join(map(systemd.unit, needed))}.")
    else:
        print("\nKeep these running under your service manager:\n")
        for daemon in needed:
            print(f"  {systemd.start_command(config, daemon)}")
        print()
    print("Then check everything with 'postfix-idmx doctor'.")

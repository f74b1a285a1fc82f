"""Wire IDMX into Postfix, make missing keys and print the DNS records.

Without a configuration, it proposes one from Postfix's own settings. Running it
again changes nothing, so run it after any change to config.toml or to Postfix's
milters, filters, restrictions or tables.
"""

import argparse
import os
import sys
import time
from pathlib import Path

from idmx_milter.admin import certificate, keep, rewire, systemd, undo
from idmx_milter.admin.border import close_border
from idmx_milter.admin.config_edit import template, write_config
from idmx_milter.admin.container import switch
from idmx_milter.admin.domains import keyless_advice, name_some
from idmx_milter.admin.gateways import find_gateways, with_strangers
from idmx_milter.admin.keys import create_missing_keys
from idmx_milter.admin.layout import make_directories
from idmx_milter.admin.leftovers import remove_leftovers
from idmx_milter.admin.proposal import propose_signing
from idmx_milter.admin.receiver_proposal import propose_inbound
from idmx_milter.admin.records import print_records
from idmx_milter.admin.suitability import (
    instance_advice,
    other_sending_instance,
    version_fault,
    version_of,
)
from idmx_milter.admin.trials.bridge import start_obstacle
from idmx_milter.admin.trials.ports import apply_and_prove
from idmx_milter.admin.wiring import editor
from idmx_milter.admin.wiring.edits import Files
from idmx_milter.config.load import DEFAULT_PATH, load_config, parse_config, read_config_text
from idmx_milter.config.model import Config, KeyFile
from idmx_milter.postfix.routing import required
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix, Reload
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.values import Settings
from idmx_milter.postfix.sockets import has_listener
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.listen import Listen

EXAMPLES = """\
  postfix-idmx setup --dry-run      show what would change
  postfix-idmx setup
  postfix-idmx setup --receive      receive too, with the certificate that Postfix has
  postfix-idmx setup --keep         and again whenever Postfix's files are rewritten
  postfix-idmx setup --undo         back to plain Postfix; keys and state stay
"""
_NAMED = 5
_FOLLOW_EVERY = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="show the changes, make none")
    parser.add_argument(
        "--receive",
        action="store_true",
        help="also set up the bridge, with the name and certificate that Postfix serves",
    )
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--undo", action="store_true", help="take IDMX out of Postfix")
    what.add_argument(
        "--keep",
        action="store_true",
        help="also wire Postfix again whenever its files are rewritten, until --undo",
    )
    what.add_argument(
        "--restore",
        action="store_true",
        help="only put the wiring back, once Postfix's files are at rest, as --keep does",
    )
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
    what.add_argument(
        "--copy-certificate",
        action="store_true",
        help="only give the bridge Postfix's certificate again, if that has been renewed",
    )
    what.add_argument(
        "--follow-certificate",
        action="store_true",
        help="do the same every minute, until stopped",
    )


def run(arguments: argparse.Namespace) -> int:
    if os.geteuid() != 0 and not arguments.dry_run:
        raise OperatorError("setup changes Postfix's configuration; run it as root")
    copies = arguments.copy_certificate or arguments.follow_certificate
    if arguments.receive and (arguments.undo or arguments.rewire or arguments.restore or copies):
        raise OperatorError("--receive goes only with --dry-run, --keep and --no-wiring")
    if copies:
        if arguments.dry_run:
            raise OperatorError("there is no dry run for the certificate; 'doctor' checks it")
        (_follow_certificate if arguments.follow_certificate else _copy_certificate)(
            arguments.config.absolute()
        )
        return 0
    if arguments.undo:
        undo.undo(arguments.config, arguments.dry_run)
        return 0
    if arguments.restore and not arguments.dry_run:
        keep.follow_writer(arguments.config.absolute())
        return 0
    if arguments.rewire:
        rewire.upgrade(arguments.config.absolute(), arguments.dry_run)
        return 0
    config, proposal = _configuration(arguments.config.absolute(), arguments.receive)
    if arguments.keep:
        keep.require_systemd(config)
    postfix = Postfix(config.postfix_dir)
    plan = editor.plan(postfix, config)
    wanted = plan.current if arguments.no_wiring else undo.sparing_fallback(postfix, plan)
    changes = editor.difference(plan.current, wanted)
    if config.inbound:
        _check_bridge(
            config, editor.settings_of(postfix, plan.current, plan.wired), arguments.receive
        )
    if arguments.dry_run:
        print("\n".join(changes) or "Postfix's settings need no change.")
        print("\nThis was a dry run; nothing has changed.")
        return 0
    if proposal:
        write_config(config.path, proposal)
    _report_keys(create_missing_keys(config))
    if certificate.is_borrowed(config):
        try:
            _copy_certificate(config.path)
        except certificate.NoCertificate as failure:
            print(f"The bridge keeps its certificate. {failure}.")
    make_directories(config, postfix, plan.settings)
    if changes:
        print("\n".join(changes))
        if plan.was_sending and not config.signing:
            undo.flush_ledger(config, postfix)
        outcome = apply_and_prove(postfix, plan, wanted)
        print(f"\nPostfix is wired{outcome.value}.")
        _explain_size_limit(plan.current, wanted)
    elif not arguments.no_wiring:
        reloaded = _predates_wiring(plan) and postfix.reload() is Reload.DONE
        print(f"Postfix is wired already; {'reloaded it' if reloaded else 'nothing changed'}.")
    remove_leftovers(config, postfix)
    if config.signing and "idmx_border" in wanted.main:
        close_border(config, postfix)
    if config.signing and not arguments.no_wiring:
        _report_required(config, postfix)
    if config.signing and (keyless := keyless_advice(config, PostfixSnapshot(postfix))):
        print(f"\nNote: {keyless}.")
    print_records(config)
    if config.inbound and config.inbound.tls and isinstance(config.inbound.listen, Listen):
        print(f"\nOpen TCP port {config.inbound.listen.port} in your firewall.")
    if arguments.keep:
        keep.start_watching(config)
    _start_daemons(config)
    return 0


def _configuration(path: Path, receive: bool) -> tuple[Config, str | None]:
    """The configuration, and its text if that is yet to be written."""
    text = read_config_text(path) if path.exists() else template()
    given = parse_config(text, path)
    postfix = Postfix(given.postfix_dir)
    if fault := version_fault(version_of(postfix)):
        raise OperatorError(f"{fault}. It takes 3.7 or later; nothing has changed")
    snapshot, original = PostfixSnapshot(postfix), text
    add_signing, add_inbound = not (given.signing or given.inbound), receive and not given.inbound
    starts_sending = (add_signing or given.signing) and not snapshot.has_our_routes
    if (
        starts_sending
        and not given.outbound.override_relayhost
        and (other := other_sending_instance(snapshot))
    ):
        raise OperatorError(f"{instance_advice(other)} in {path}; nothing has changed")
    if add_signing:
        text = propose_signing(text, given, snapshot)
    if add_inbound:
        text = propose_inbound(text, given, snapshot.settings)
    config = given if text == original else parse_config(text, path)
    if add_signing or add_inbound:
        _describe(config, add_signing)
    if config.signing and (gateways := find_gateways(config, snapshot).unlisted):
        for address, name in gateways.items():
            print(f"Adding {address} to outbound.strangers: it is in mynetworks, but as your MX")
            print(f"{name} it passes strangers' mail on. Its mail is not signed.\n")
        config = parse_config(text := with_strangers(text, list(gateways)), path)
    return config, None if text == original else text


def _describe(config: Config, with_signing: bool) -> None:
    print(f"Proposing {config.path} from Postfix's settings:")
    if with_signing:
        every = 'every domain that Postfix hosts ([signing."*"])' if config.signing.wildcard else ""
        print(f"  send as {', '.join(filter(None, [name_some(list(config.signing)), every]))}")
    if config.inbound:
        print(f"  receive at {config.inbound.hostnames[0]}, for all that Postfix takes mail for\n")
    else:
        print("To receive as well, run 'postfix-idmx setup --receive'.\n")


def _check_bridge(config: Config, wired: Settings, must_start: bool) -> None:
    """Plain `setup` goes on: it also runs where Postfix does, which the bridge need not."""
    if not (obstacle := start_obstacle(config, wired)):
        return
    if must_start:
        raise OperatorError(
            f"the bridge would not start: {obstacle}\n"
            f"Nothing has changed. Check listen and hostnames in {config.path}."
        )
    print(f"Warning: the bridge will not start here: {obstacle}.\n")


def _predates_wiring(plan: editor.Plan) -> bool:
    """Whether Postfix lacks our services, as when its files were restored while it ran."""
    ours = {names.FALLBACK_SMTPD, names.INBOUND_SMTPD} & {s.name for s in plan.current.services}
    return not all(has_listener(plan.settings.queue_directory / "public" / name) for name in ours)


def _report_required(config: Config, postfix: Postfix) -> None:
    if config.outbound.rollout.required:
        for conflict in required.conflicts(config.outbound, PostfixSnapshot(postfix)):
            print(f"\nWarning: {conflict}.")


def _report_keys(made: list[KeyFile]) -> None:
    for key in made[:_NAMED]:
        print(f"Made the key {key.path}")
    if made[_NAMED:]:
        print(f"Made {len(made) - _NAMED} more keys")


def _copy_certificate(path: Path) -> None:
    config = load_config(path)
    if not certificate.is_borrowed(config):
        return
    if certificate.refresh_copy(config, Postfix(config.postfix_dir).settings()):
        print(f"Copied Postfix's certificate to {certificate.copy_path(path)}", flush=True)


def _follow_certificate(path: Path) -> None:
    reported = ""
    while True:
        try:
            _copy_certificate(path)
            reported = ""
        except (OperatorError, OSError) as failure:
            if str(failure) != reported:
                print(f"postfix-idmx: {failure}", file=sys.stderr, flush=True)
            reported = str(failure)
        time.sleep(_FOLLOW_EVERY)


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
    elif switch.manages(config):
        switch.switch_on(config)
        print(f"\nRunning: {', '.join(switch.needed_programs(config))}.")
    else:
        print("\nKeep these running under your service manager:\n")
        for daemon in needed:
            print(f"  {systemd.start_command(config, daemon)}")
        if certificate.is_borrowed(config):
            option = "" if config.path == DEFAULT_PATH else f" --config {config.path}"
            print(f"  postfix-idmx{option} setup --follow-certificate    # as root")
        print()
    print("Then check everything with 'postfix-idmx doctor'.")

"""Make, rotate and show the keys that sign for your domains.

new     makes each missing key; given a new DOMAIN, adds it to the configuration
        and to the senders that Postfix guards
rotate  makes a second key, which signs only once DNS shows it
show    prints the DNS records, and whether DNS has them
"""

import argparse
import asyncio
import contextlib
import os
import signal
from pathlib import Path

from idmx_milter.admin import rewire
from idmx_milter.admin.config_edit import template, with_signing, write_config
from idmx_milter.admin.keys import create_key, create_missing_keys
from idmx_milter.admin.records import key_record
from idmx_milter.config import values
from idmx_milter.config.load import default_key_file, load_config, parse_config, read_config_text
from idmx_milter.config.model import Config, KeyFile, Signing
from idmx_milter.net.resolver import DnsError
from idmx_milter.outbound.keys import load_signer, publication_fault
from idmx_milter.postfix import names
from idmx_milter.postfix.instance import Postfix, PostfixError
from idmx_milter.postfix.sockets import listening_process
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.key_record import KeyId
from idmx_milter.runtime.errors import OperatorError

EXAMPLES = """\
  postfix-idmx key new example.org
  postfix-idmx key rotate example.org
  postfix-idmx key show
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("new", "rotate", "show"))
    parser.add_argument("domain", nargs="?", metavar="DOMAIN", help="default: all configured ones")
    parser.add_argument("--selector", metavar="NAME", help="for the new key; default: s1, s2, ...")


def run(arguments: argparse.Namespace) -> int:
    path = arguments.config.absolute()
    try:
        domain = values.domain(arguments.domain) if arguments.domain else None
        selector = arguments.selector and KeyId(arguments.selector.lower(), Domain("x")).selector
    except ValueError as error:
        raise OperatorError(str(error)) from None
    if arguments.action == "new":
        _new(path, domain, selector)
    elif arguments.action == "rotate":
        _rotate(load_config(path), domain, selector)
    else:
        for signing in _chosen(load_config(path), domain):
            for key in signing.keys:
                print(f"{key_record(key)}\n; {_fault(key) or 'published'}")
    return 0


def _chosen(config: Config, domain: Domain | None) -> list[Signing]:
    chosen = [signing for name, signing in config.signing.items() if domain in (None, name)]
    if not chosen:
        which = domain or "DOMAIN"
        raise OperatorError(
            f"{config.path} has no [signing.\"{which}\"]; run 'postfix-idmx key new {which}'"
        )
    return chosen


def _new(path: Path, domain: Domain | None, selector: str | None) -> None:
    text = read_config_text(path) if path.exists() else template()
    config = parse_config(text, path)
    if added := domain is not None and domain not in config.signing:
        assert domain
        text = with_signing(
            text, Signing(default_key_file(path, KeyId(selector or "s1", domain)), None)
        )
        config = parse_config(text, path)
    chosen = _chosen(config, domain)
    made = create_missing_keys(config)
    if added:
        write_config(path, text)
    elif not made:
        raise OperatorError(
            "the key exists already; 'key show' prints it and 'key rotate' replaces it"
        )
    print("Publish in DNS:\n")
    for key in made or [signing.current for signing in chosen]:
        print(f"  {key_record(key)}")
    rewire.cover_domains(config)
    _tell_milter(config)


def _rotate(config: Config, domain: Domain | None, selector: str | None) -> None:
    chosen, text = _chosen(config, domain), read_config_text(config.path)
    rotated = [Signing(_successor(signing, selector), signing.current) for signing in chosen]
    for signing in rotated:
        create_key(signing.current)
        text = with_signing(text, signing)
    write_config(config.path, text)
    print("Publish in DNS:\n")
    for signing in rotated:
        print(f"  {key_record(signing.current)}")
    print(
        "\nThe old key signs until DNS shows the new one; 'postfix-idmx key show' tells when."
        "\nAn hour after that, delete the old record and the two previous_ settings."
    )
    _tell_milter(config)


def _successor(signing: Signing, selector: str | None) -> KeyFile:
    old = signing.current
    if signing.previous and (fault := _fault(old)):
        raise OperatorError(f"the last rotation is not finished: {fault}")
    stem = old.key_id.selector.rstrip("0123456789")
    number = int(old.key_id.selector.removeprefix(stem) or 1)
    key_id = KeyId(selector or f"{stem}{number + 1}", old.key_id.domain)
    path = old.path.with_name(default_key_file(old.path, key_id).path.name)
    if path.exists() or key_id in [key.key_id for key in signing.keys]:
        raise OperatorError(f"{key_id} has been used; choose another name with --selector")
    return KeyFile(key_id, path)


def _fault(key: KeyFile) -> str | None:
    try:
        return asyncio.run(publication_fault(load_signer(key)))[0]
    except DnsError as error:
        return f"DNS gave no answer: {error}"


def _tell_milter(config: Config) -> None:
    process = None
    with contextlib.suppress(PostfixError):  # keys may be made before Postfix is configured
        process = listening_process(
            Postfix(config.postfix_dir).settings().queue_directory / names.LMTP_SOCKET
        )
    if process:
        os.kill(process, signal.SIGHUP)
        print("\nThe milter is reading the new configuration.")
    else:
        print("\nThe milter is not running; 'postfix-idmx setup' is the next step.")

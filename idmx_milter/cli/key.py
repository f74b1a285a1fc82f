"""Make, rotate, revoke and show the keys that sign for your domains.

new     makes each missing key; given a new DOMAIN, adds it to the configuration
rotate  makes a second key, which signs only once DNS shows it
revoke  stops signing with a key that has leaked, at once, and makes a new one
show    prints the DNS records, and whether DNS has them

As DOMAIN, '*' means the one key that signs for every domain that Postfix hosts.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
from dataclasses import replace
from pathlib import Path

from idmx_milter.admin.config_edit import template, with_signing, write_config
from idmx_milter.admin.domains import SigningDomains, signing_domains
from idmx_milter.admin.keys import create_key, create_missing_keys
from idmx_milter.admin.publication import fault_text, key_faults
from idmx_milter.admin.records import key_record, key_records, key_text, wildcard_advice
from idmx_milter.config import values
from idmx_milter.config.load import default_key_file, load_config, parse_config, read_config_text
from idmx_milter.config.model import WILDCARD, Config, KeyFile, Signing
from idmx_milter.net.resolver import DnsError
from idmx_milter.outbound.keys import Keyring
from idmx_milter.postfix.routing import hosting
from idmx_milter.postfix.settings import names
from idmx_milter.postfix.settings.instance import Postfix, PostfixError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.sockets import listening_process
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.key_id import KeyId
from idmx_milter.runtime.errors import OperatorError

EXAMPLES = """\
  postfix-idmx key new example.org
  postfix-idmx key rotate example.org
  postfix-idmx key revoke example.org
  postfix-idmx key new '*'
  postfix-idmx key show
  postfix-idmx key show --json | jq '.keys[] | select(.published | not)'
"""
_FINISHING = """
The old key signs until DNS shows the new one; 'postfix-idmx key show' tells when.
An hour after that, delete the old record and the two previous_ settings."""
_FINISHING_SHARED = """
The old key signs for each domain until DNS shows the new one under that domain.
Keep all old records and the previous_ settings until an hour after the last has moved:
without them, mail from the others goes by SMTP. 'postfix-idmx doctor' names those left.
It cannot see domains that are only in SQL or LDAP; ask 'postfix-idmx key show DOMAIN'."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("new", "rotate", "revoke", "show"))
    parser.add_argument("domain", nargs="?", metavar="DOMAIN", help="default: all configured ones")
    parser.add_argument("--selector", metavar="NAME", help="for the new key; default: s1, s2, ...")
    parser.add_argument("--json", action="store_true", help="with show, print JSON")


def run(arguments: argparse.Namespace) -> int:
    path = arguments.config.absolute()
    try:
        domain = values.signing_name(arguments.domain) if arguments.domain else None
        selector = arguments.selector and KeyId(arguments.selector.lower(), Domain("x")).selector
    except ValueError as error:
        raise OperatorError(str(error)) from None
    if arguments.json and arguments.action != "show":
        raise OperatorError("--json goes only with 'key show'")
    if arguments.action == "new":
        _new(path, domain, selector)
    elif arguments.action == "rotate":
        _rotate(load_config(path), domain, selector)
    elif arguments.action == "revoke":
        _revoke(load_config(path), domain, selector)
    else:
        _show(load_config(path), domain, arguments.json)
    return 0


def _chosen(config: Config, domain: Domain | None) -> list[Signing]:
    chosen = [s for s in config.signing.tables if domain in (None, s.current.key_id.domain)]
    if not chosen:
        which = domain or "DOMAIN"
        raise OperatorError(
            f'{config.path} has no [signing."{which}"];'
            f" run 'postfix-idmx key new {shlex.quote(which)}'"
        )
    return chosen


def _domains_of(config: Config, tables: list[Signing]) -> SigningDomains:
    named = [signing.current.key_id.domain for signing in tables]
    if WILDCARD not in named:
        return SigningDomains(named, [], False)
    return replace(signing_domains(config), named=[name for name in named if name != WILDCARD])


def _show(config: Config, domain: Domain | None, as_json: bool) -> None:
    if domain and _uses_shared_key(config, domain):
        domains = SigningDomains([domain], [], False)
    else:
        domains = _domains_of(config, _chosen(config, domain))
    keyring = Keyring(config)
    faults = key_faults([key for name in domains.all for key in config.signing[name].keys], keyring)
    if not as_json:
        for key, fault in faults.items():
            print(f"{key_record(key, keyring)}\n; {fault_text(fault) or 'published'}")
        for line in wildcard_advice(config, domains, keyring):
            print(line)
        return
    rows = [
        {
            "domain": key.key_id.domain,
            "name": str(key.key_id),
            "role": "current" if key == config.signing[key.key_id.domain].current else "previous",
            **_described(key, keyring),
            "published": None if isinstance(fault, DnsError) else not fault,
            "fault": fault_text(fault),
        }
        for key, fault in faults.items()
    ]
    shared = config.signing.wildcard if domains.more else None
    print(json.dumps({"keys": rows, "*": shared and _described(shared.current, keyring)}, indent=2))


def _uses_shared_key(config: Config, domain: Domain) -> bool:
    if not config.signing.wildcard or domain == WILDCARD or domain in config.signing.named:
        return False
    return bool(hosting.hosted(PostfixSnapshot(Postfix(config.postfix_dir)), [domain]))


def _described(key: KeyFile, keyring: Keyring) -> dict[str, str]:
    return {"selector": key.key_id.selector, "txt": key_text(key, keyring), "file": str(key.path)}


def _new(path: Path, domain: Domain | None, selector: str | None) -> None:
    text = read_config_text(path) if path.exists() else template()
    config = parse_config(text, path)
    present = {signing.current.key_id.domain for signing in config.signing.tables}
    shared = None
    if added := domain is not None and domain not in present:
        assert domain
        # Another stem, so that no rotation of either key arrives at a selector of the other.
        key_id = KeyId(selector or ("own1" if config.signing.wildcard else "s1"), domain)
        _require_unshared(config, key_id)
        shared = _shared_key_in_use(config, domain)
        text = with_signing(text, [Signing(default_key_file(path, key_id), shared)])
        config = parse_config(text, path)
    chosen = _chosen(config, domain)
    made = [Signing(key, None) for key in create_missing_keys(config)]
    if added:
        write_config(path, text)
    elif not made:
        raise OperatorError(
            "the key exists already; 'key show' prints it and 'key rotate' replaces it"
        )
    _print_records(config, made or chosen)
    if shared:
        print(
            f'\nThe key of [signing."*"] signs for {domain} until DNS shows the new one.'
            "\nAn hour after that, delete this domain's two previous_ settings. Keep the shared"
            f"\nkey's file, and the record {shared.key_id} if a CNAME leads to it."
        )
    _tell_milter(config)


def _require_unshared(config: Config, key_id: KeyId) -> None:
    shared = config.signing.wildcard.keys if config.signing.wildcard else []
    if key_id.selector in [key.key_id.selector for key in shared]:
        raise OperatorError(
            f'[signing."*"] uses the selector {key_id.selector};'
            " choose another name with --selector"
        )


def _shared_key_in_use(config: Config, domain: Domain) -> KeyFile | None:
    if not _uses_shared_key(config, domain):
        return None
    faults = key_faults(config.signing[domain].keys, Keyring(config))
    return next((key for key, fault in faults.items() if not isinstance(fault, str)), None)


def _print_records(config: Config, tables: list[Signing]) -> None:
    print("; Publish in DNS:")
    print("\n".join(key_records(config, _domains_of(config, tables))))


def _rotate(config: Config, domain: Domain | None, selector: str | None) -> None:
    _require_own_key(config, domain, "rotate")
    chosen = _chosen(config, domain)
    _require_finished(config, [signing for signing in chosen if signing.previous])
    rotated = [Signing(_successor(signing, selector), signing.current) for signing in chosen]
    _install(config, rotated, rotated)
    _print_records(load_config(config.path), rotated)
    is_shared = config.signing.wildcard in chosen
    print(_FINISHING_SHARED if is_shared else _FINISHING)
    _tell_milter(config)


def _revoke(config: Config, domain: Domain | None, selector: str | None) -> None:
    if not domain:
        raise OperatorError("say which key to revoke: postfix-idmx key revoke DOMAIN")
    _require_own_key(config, domain, "revoke")
    [chosen], shared = _chosen(config, domain), config.signing.wildcard
    # A domain's previous key may be the shared one, which is not that domain's to revoke.
    spared = {key.path for key in shared.keys} if shared and shared != chosen else set()
    leaked = {chosen.current.path, *({key.path for key in chosen.keys} - spared)}
    affected = [s for s in config.signing.tables if leaked & {key.path for key in s.keys}]
    replaced = [
        Signing(
            _successor(signing, selector) if signing.current.path in leaked else signing.current,
            signing.previous if signing.previous and signing.previous.path not in leaked else None,
        )
        for signing in affected
    ]
    new = [
        each for each, old in zip(replaced, affected, strict=True) if each.current != old.current
    ]
    _install(config, new, replaced)
    _tell_milter(config)
    print("\n; Replace the old records in DNS with these, which revoke the key:")
    domains = _domains_of(config, affected)
    revoked = [key for name in domains.all for key in config.signing[name].keys]
    for key in [*revoked, *(shared.keys if shared and domains.more else ())]:
        if key.path in leaked:
            print(_revocation(key.key_id))
    _print_records(load_config(config.path), new)
    print("\nMail goes by SMTP until DNS shows the new key.")


def _install(config: Config, new: list[Signing], changed: list[Signing]) -> None:
    for signing in new:
        _require_unshared(config, signing.current.key_id)
    for signing in new:
        create_key(signing.current)
    write_config(config.path, with_signing(read_config_text(config.path), changed))


def _revocation(key_id: KeyId) -> str:
    data = 'IN TXT "v=IDMX1; k=ed25519; p="'  # signing §4.1
    if key_id.domain == WILDCARD:
        return f"; and for each other hosted domain: {key_id.selector}._idmxkey.DOMAIN. {data}"
    return f"{key_id}. {data}"


def _require_own_key(config: Config, domain: Domain | None, action: str) -> None:
    if domain and _uses_shared_key(config, domain):
        raise OperatorError(
            f'{domain} has no key of its own: [signing."*"] signs for it.'
            f" To replace that key, for all its domains, run: postfix-idmx key {action} '*'"
        )


def _require_finished(config: Config, rotating: list[Signing]) -> None:
    """A third key would push out the one that still signs."""
    domains = _domains_of(config, rotating)
    tables = [config.signing[domain] for domain in domains.all]
    faults = key_faults([key for signing in tables for key in signing.keys], Keyring(config))
    for signing in tables:
        named = signing.current.key_id.domain in config.signing.named
        # A hosted domain that has published neither key loses nothing.
        takes_part = named or not all(isinstance(faults[key], str) for key in signing.keys)
        if takes_part and (fault := fault_text(faults[signing.current])):
            raise OperatorError(f"the last rotation is not finished: {fault}")
    if domains.unlistable:
        raise OperatorError(
            f"the last rotation may not be finished: {domains.unlistable[0]} cannot be listed."
            ' Once its domains have moved, delete the previous_ settings of [signing."*"]'
        )


def _successor(signing: Signing, selector: str | None) -> KeyFile:
    old = signing.current
    stem = old.key_id.selector.rstrip("0123456789")
    number = int(old.key_id.selector.removeprefix(stem) or 1)
    key_id = KeyId(selector or f"{stem}{number + 1}", old.key_id.domain)
    path = old.path.with_name(default_key_file(old.path, key_id).path.name)
    if path.exists() or key_id in [key.key_id for key in signing.keys]:
        raise OperatorError(f"{key_id} has been used; choose another name with --selector")
    return KeyFile(key_id, path)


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

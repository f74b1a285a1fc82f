"""Whether the milter can read each key, and DNS shows it."""

from collections.abc import Iterator

from idmx_milter.admin import accounts
from idmx_milter.admin.doctor.finding import (
    Finding,
    Subject,
    as_account,
    condensed,
    error,
    note,
    ok,
    warning,
)
from idmx_milter.admin.domains import signing_domains
from idmx_milter.admin.publication import fault_text, key_faults
from idmx_milter.admin.records import key_record
from idmx_milter.config.model import KeyFile, Signing
from idmx_milter.net.resolver import DnsError
from idmx_milter.outbound.keys import Keyring
from idmx_milter.postfix.hosting import public_domains
from idmx_milter.runtime.errors import OperatorError

_ALL_OF_THEM = "'postfix-idmx key show' lists them all"


def keys(subject: Subject) -> Iterator[Finding]:
    return as_account(accounts.SENDER, _keys, subject)


def _keys(subject: Subject) -> Iterator[Finding]:
    config, keyring = subject.config, Keyring(subject.config)
    unusable = list(_unusable(keyring))
    yield from condensed(unusable, "make sure that the milter can read every key")
    if unusable:
        return
    domains = signing_domains(config)
    tables = [config.signing[domain] for domain in domains.all]
    faults = key_faults([key for signing in tables for key in signing.keys], keyring)
    published = [signing for signing in tables if not faults[signing.current]]
    yield from _published(published, len(tables))
    missing = (_missing(signing, faults, keyring) for signing in tables if faults[signing.current])
    yield from condensed(missing, _ALL_OF_THEM)
    if config.signing.wildcard:
        yield note('[signing."*"] signs for each hosted domain that publishes its key in DNS')
    origin = subject.settings.origin
    if not set(public_domains([origin])) & set(domains.all):
        mend = f"postfix-idmx key new {origin}"
        yield warning(f"myorigin ({origin}) has no key, so bounces go by SMTP", mend)


def _unusable(keyring: Keyring) -> Iterator[Finding]:
    for key in keyring.config.signing.key_files:
        try:
            keyring.signer(key)
        except OperatorError as failure:
            yield error(str(failure), "the milter needs an Ed25519 key that its user can read")


def _published(published: list[Signing], total: int) -> Iterator[Finding]:
    if len(published) == 1:
        current, previous = published[0].current, published[0].previous
        done = f"; the previous key {previous.key_id} no longer signs" if previous else ""
        yield ok(f"DNS shows the key {current.key_id}{done}")
    elif published:
        yield ok(f"DNS shows the keys of {len(published)} of {total} domains")


def _missing(
    signing: Signing, faults: dict[KeyFile, str | DnsError | None], keyring: Keyring
) -> Finding:
    current, previous = signing.current, signing.previous
    fault, domain = faults[current], current.key_id.domain
    if isinstance(fault, DnsError):
        return error(fault_text(fault) or "", "check the resolver in /etc/resolv.conf")
    mend = f"publish {key_record(current, keyring)}"
    if previous and not faults[previous]:
        return warning(f"{fault}; for now the previous key {previous.key_id} signs", mend)
    # A domain that is merely hosted here need not take part.
    report = error if domain in keyring.config.signing.named else warning
    return report(f"{fault}, so mail from {domain} goes by SMTP", mend)

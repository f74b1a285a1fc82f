"""Whether the milter can read each key, and DNS shows it."""

from collections.abc import Iterator

from idmx_milter.admin import accounts
from idmx_milter.admin.doctor.finding import (
    Finding,
    Level,
    Subject,
    as_account,
    condensed,
    error,
    note,
    ok,
    warning,
)
from idmx_milter.admin.domains import SigningDomains, keyless_advice, name_some, signing_domains
from idmx_milter.admin.publication import fault_text, key_faults
from idmx_milter.admin.records import key_record
from idmx_milter.config.model import KeyFile, Signing, SigningTables
from idmx_milter.net.resolver import DnsError
from idmx_milter.outbound.keys import Keyring
from idmx_milter.postfix.routing.hosting import public_domains
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.runtime.errors import OperatorError

_ALL_OF_THEM = "'postfix-idmx key show' lists them all"
_KEEP = "keep all old records, the old key file and the previous_ settings"

_Faults = dict[KeyFile, str | DnsError | None]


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
    yield from _published(published, len(tables), bool(config.signing.wildcard))
    missing = [signing for signing in tables if faults[signing.current]]
    behind = {signing for signing in missing if signing.previous and not faults[signing.previous]}
    yield from condensed(
        (_missing(s, keyring, faults) for s in missing if s not in behind), _ALL_OF_THEM
    )
    own = (s for s in missing if s in behind and s.current.key_id.domain in config.signing.named)
    yield from condensed((_missing(s, keyring, faults) for s in own), f"{_KEEP}; {_ALL_OF_THEM}")
    if config.signing.wildcard:
        yield note('[signing."*"] signs for each hosted domain that publishes its key in DNS')
        yield from _shared_rotation(config.signing, domains, faults)
    elif advice := keyless_advice(config, PostfixSnapshot(subject.postfix)):
        yield note(advice)
    origin = subject.settings.origin
    if not (public := public_domains([origin])):
        yield note(f"myorigin ({origin}) is no public domain, so bounces go by SMTP")
    elif public[0] not in domains.all:
        mend = f"postfix-idmx key new {origin}"
        yield warning(f"myorigin ({origin}) has no key, so bounces go by SMTP", mend)


def _unusable(keyring: Keyring) -> Iterator[Finding]:
    for key in keyring.config.signing.key_files:
        try:
            keyring.signer(key)
        except OperatorError as failure:
            yield error(str(failure), "the milter needs an Ed25519 key that its user can read")


def _published(published: list[Signing], total: int, has_wildcard: bool) -> Iterator[Finding]:
    if len(published) == 1:
        current, previous = published[0].current, published[0].previous
        # Another domain may reach the old record through a CNAME.
        alone = total == 1 and not has_wildcard
        done = f"; the previous key {previous.key_id} no longer signs" if previous and alone else ""
        yield ok(f"DNS shows the key {current.key_id}{done}")
    elif published:
        yield ok(f"DNS shows the keys of {len(published)} of {total} domains")


def _shared_rotation(
    tables: SigningTables, domains: SigningDomains, faults: _Faults
) -> Iterator[Finding]:
    if not (old := tables.wildcard and tables.wildcard.previous):
        return
    rotation = 'the rotation of [signing."*"]'

    def may_use_old(signing: Signing) -> bool:
        for key in signing.keys:
            if key.path == old.path:
                return not isinstance(faults[key], str)
            if not faults[key]:
                break
        return False

    if behind := [domain for domain in domains.all if may_use_old(tables[domain])]:
        yield warning(
            f"{rotation} is not finished: the old key {old.key_id.selector} still signs for"
            f" {name_some(behind)}",
            f"publish their new records, which 'postfix-idmx key show' prints; until then {_KEEP}",
        )
    if borrowers := [d for d in domains.named if old.path in [k.path for k in tables[d].keys]]:
        yield note(
            f"the [signing] table of {name_some(borrowers)} names {old.path} too;"
            " do not delete that file while it does"
        )
    if domains.unlistable:
        yield Finding(
            Level.NOTE,
            f"{', '.join(domains.unlistable)} cannot be listed, so it is not known whether"
            f" {rotation} has reached the domains there",
            f"check each with 'postfix-idmx key show DOMAIN'; until all have moved, {_KEEP}",
        )
    elif not behind:
        yield ok(f"{rotation} is finished: the old key {old.key_id.selector} signs for no domain")


def _missing(signing: Signing, keyring: Keyring, faults: _Faults) -> Finding:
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

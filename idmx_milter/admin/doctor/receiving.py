"""Checks of the receiving side."""

import datetime
import socket
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from idmx_milter.admin import accounts, systemd
from idmx_milter.admin.certificate import NoCertificate, is_borrowed, is_current, trusted_pair
from idmx_milter.admin.doctor.finding import (
    RUN_SETUP,
    Finding,
    Level,
    Subject,
    as_account,
    condensed,
    error,
    note,
    ok,
    or_ok,
    warning,
)
from idmx_milter.admin.domains import receiving_domains
from idmx_milter.admin.publication import ask_all
from idmx_milter.admin.records import service_data
from idmx_milter.config.model import Inbound
from idmx_milter.discovery.svcb import look_up
from idmx_milter.inbound.admission import RATIONED_FROM
from idmx_milter.inbound.context import largest_body
from idmx_milter.inbound.http.certificate import load_pair
from idmx_milter.inbound.store.base import StoreError
from idmx_milter.inbound.store.sqlite_store import FILE_NAME, sqlite_fill
from idmx_milter.net.addresses import address_records
from idmx_milter.net.resolver import DnsError
from idmx_milter.protocol.domain import Domain
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.listen import Listen
from idmx_milter.runtime.recovery import note_path

_RENEW_WITHIN = datetime.timedelta(days=14)


def _inbound(subject: Subject) -> Inbound:
    assert subject.config.inbound
    return subject.config.inbound


def bridge(subject: Subject) -> list[Finding]:
    inbound = _inbound(subject)
    faults = as_account(accounts.BRIDGE, _bridge_faults, subject)
    return or_ok(faults, f"the bridge listens on {inbound.listen}")


def _bridge_faults(subject: Subject) -> Iterator[Finding]:
    inbound = _inbound(subject)
    try:
        yield from _fill_faults(_store_fill(subject))
    except (StoreError, OperatorError) as failure:
        mend = "check inbound.store and the settings of that server"
        yield error(str(failure), mend if inbound.store else f"check {subject.config.inbound_dir}")
    if (replaced := note_path(subject.config.inbound_dir / FILE_NAME)).exists():
        mend = f"see 'Damaged files' in docs/troubleshooting.md, then delete {replaced}"
        yield warning(replaced.read_text().strip(), mend)
    yield from _limit_faults(subject)
    try:
        _connect(inbound.listen)
    except OSError as failure:
        start = systemd.start_command(subject.config, "bridge")
        yield error(f"nothing answers on {inbound.listen}: {failure.strerror or failure}", start)


def _connect(listen: Listen | Path) -> None:
    if isinstance(listen, Path):
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(3)
            link.connect(str(listen))
    else:
        host = {"::": "::1", "0.0.0.0": "127.0.0.1"}.get(listen.host, listen.host)
        socket.create_connection((host, listen.port), timeout=3).close()


def _limit_faults(subject: Subject) -> Iterator[Finding]:
    limits = _inbound(subject).limits
    if (largest := largest_body(limits, subject.settings)) < (limits.max_message_size or 0):
        yield warning(
            f"inbound.max_message_size is {limits.max_message_size}, but only {largest} bytes fit",
            "raise Postfix's message_size_limit, and inbound.spool_mib to twice that size",
        )


def _store_fill(subject: Subject) -> float:
    inbound = _inbound(subject)
    if not inbound.store:
        return sqlite_fill(subject.config.inbound_dir, inbound.limits.store_size)
    from idmx_milter.inbound.store.redis_store import redis_fill

    return redis_fill(inbound.store, inbound.store_persistence, inbound.limits.store_size)


def _fill_faults(fill: float) -> Iterator[Finding]:
    mend = "raise inbound.store_mib, or for Redis its maxmemory"
    if fill >= 1:
        yield error("the store of idempotency records is full, so new mail gets 503", mend)
    elif fill >= RATIONED_FROM:
        yield warning(f"the store is {fill:.0%} full, so senders of bulk mail get 503", mend)


def certificate(subject: Subject) -> Iterator[Finding]:
    yield from as_account(accounts.BRIDGE, _certificate, subject)
    if is_borrowed(subject.config):
        yield from _copy_faults(subject)


def _copy_faults(subject: Subject) -> Iterator[Finding]:
    try:
        pair, _ = trusted_pair(subject.config, subject.settings)
    except NoCertificate as failure:
        yield warning(
            f"the bridge's copy of Postfix's certificate cannot be renewed. {failure}",
            "renew Postfix's certificate",
        )
        return
    if not is_current(subject.config, pair):
        yield warning(
            "Postfix has another certificate than the bridge",
            "run 'postfix-idmx setup --copy-certificate', and see that something runs it hourly",
        )


def _certificate(subject: Subject) -> Iterator[Finding]:
    inbound = _inbound(subject)
    if not inbound.certificate or not inbound.private_key:
        yield note("with tls = false the certificate is the proxy's, and is not checked here")
        return
    try:
        pair = load_pair(inbound.certificate, inbound.private_key)
    except OperatorError as failure:
        yield error(str(failure), "check inbound.certificate and inbound.private_key")
        return
    faults, expires = [], pair.leaf.not_valid_after_utc
    for host in dict.fromkeys(name.partition(":")[0] for name in inbound.hostnames):
        if not pair.covers(host) and not inbound.trusted_proxies:
            faults.append(error(f"the certificate does not name {host}", "get one that does"))
    if (left := expires - datetime.datetime.now(datetime.UTC)) < _RENEW_WITHIN:
        report, verb = (warning, "expires") if left.total_seconds() > 0 else (error, "expired")
        faults.append(report(f"the certificate {verb} on {expires:%Y-%m-%d}", "renew it"))
    yield from or_ok(faults, f"the certificate is valid until {expires:%Y-%m-%d}")


def svcb(subject: Subject) -> Iterator[Finding]:
    inbound = _inbound(subject)
    listing = receiving_domains(inbound, subject.postfix)
    findings = [
        error(f"DNS gave no answer: {found}", "check the resolver and the name servers")
        if isinstance(found, DnsError)
        else found
        for found in ask_all(partial(_svcb, inbound), listing.domains)
    ]
    sound = [finding for finding in findings if finding.level is Level.OK]
    if sound[1:]:
        yield ok(f"the SVCB records of {len(sound)} of {len(findings)} domains lead to this host")
    else:
        yield from sound
    faults = (finding for finding in findings if finding.level is not Level.OK)
    yield from condensed(faults, f"{RUN_SETUP}, which prints every record")
    if listing.unlistable:
        yield note("Postfix has tables of domains that cannot be listed, so not all are checked")


async def _svcb(inbound: Inbound, domain: Domain) -> Finding:
    found = await look_up(domain)
    mend = f"publish _idmx.{domain}. IN SVCB {service_data(inbound, domain)}"
    if not (endpoints := found.advertisement.endpoints):
        report = error if inbound.domains else warning  # a hosted domain need not take part
        return report(f"{found.absence}, so no mail arrives over IDMX", mend)
    ours = [e for e in endpoints if str(e).removesuffix(":443") in inbound.hostnames]
    if not ours:
        return error(
            f"_idmx.{domain} leads to {endpoints[0]}, which is not in inbound.hostnames", mend
        )
    if not ours[0].hints and not (await address_records(ours[0].target))[0]:
        return error(f"{ours[0].target} has no address", "publish its A or AAAA record")
    return ok(f"_idmx.{domain} leads to {ours[0]}")

"""Checks of the receiving side."""

import datetime
import socket
import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from idmx_milter.admin import accounts
from idmx_milter.admin.certificate import NoCertificate, is_borrowed, is_current, trusted_pair
from idmx_milter.admin.doctor.finding import (
    RUN_SETUP,
    Finding,
    Subject,
    as_account,
    error,
    note,
    ok,
    or_ok,
    warning,
)
from idmx_milter.admin.doctor.state import replacement, unopened_remedy
from idmx_milter.admin.doctor.system import start_remedy
from idmx_milter.admin.trials.bridge import listen_obstacle
from idmx_milter.config.model import Inbound
from idmx_milter.inbound.admission import RATIONED_FROM
from idmx_milter.inbound.context import largest_body
from idmx_milter.inbound.http.certificate import load_pair
from idmx_milter.inbound.store.base import StoreError
from idmx_milter.inbound.store.sqlite_store import FILE_NAME, sqlite_fill
from idmx_milter.runtime.errors import OperatorError
from idmx_milter.runtime.listen import Listen

_RENEW_WITHIN = datetime.timedelta(days=14)


def _inbound(subject: Subject) -> Inbound:
    assert subject.config.inbound
    return subject.config.inbound


def bridge(subject: Subject) -> list[Finding]:
    inbound = _inbound(subject)
    faults = [*as_account(accounts.BRIDGE, _bridge_faults, subject), *_silence(subject)]
    return or_ok(faults, f"the bridge listens on {inbound.listen}")


def _bridge_faults(subject: Subject) -> Iterator[Finding]:
    inbound = _inbound(subject)
    try:
        yield from _fill_faults(_store_fill(subject))
    except (StoreError, OperatorError, sqlite3.Error) as failure:
        if inbound.store:
            yield error(str(failure), "check inbound.store and the settings of that server")
        else:
            path = subject.config.inbound_dir / FILE_NAME
            yield error(f"{path} cannot be opened: {failure}", unopened_remedy(path))
    yield from replacement(subject.config.inbound_dir / FILE_NAME)
    yield from _limit_faults(subject)


def _silence(subject: Subject) -> Iterator[Finding]:
    listen = _inbound(subject).listen
    try:
        _connect(listen)
    except OSError as failure:
        if obstacle := listen_obstacle(subject.config):
            yield error(
                f"the bridge cannot start: {obstacle}", f"change inbound.listen, then {RUN_SETUP}"
            )
        else:
            start = start_remedy(subject.config, "bridge")
            yield error(f"nothing answers on {listen}: {failure.strerror or failure}", start)


def _connect(listen: Listen | Path) -> None:
    if isinstance(listen, Path):
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(3)
            link.connect(str(listen))
    else:
        host = "127.0.0.1" if listen.host in ("::", "0.0.0.0") else listen.host  # IPv6 may be off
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
            _remedy_for_copy(subject),
        )
        return
    if not is_current(subject.config, pair):
        yield warning(
            "Postfix has another certificate than the bridge",
            "run 'postfix-idmx setup --copy-certificate', and see that something runs it hourly",
        )


def _remedy_for_copy(subject: Subject) -> str:
    try:
        _, name = trusted_pair(replace(subject.config, inbound=None), subject.settings)
    except NoCertificate:
        return "renew Postfix's certificate"
    old = _inbound(subject).hostnames[0]
    return f"it is for {name}, but inbound.hostnames has {old}; change that, then {RUN_SETUP}"


def _certificate(subject: Subject) -> Iterator[Finding]:
    inbound = _inbound(subject)
    if not inbound.certificate or not inbound.private_key:
        yield note(
            "with tls = false the certificate is the proxy's, and its expiry is not seen here"
        )
        return
    try:
        pair = load_pair(inbound.certificate, inbound.private_key)
    except OperatorError as failure:
        yield error(str(failure), "check inbound.certificate and inbound.private_key")
        return
    expires = pair.leaf.not_valid_after_utc
    if (left := expires - datetime.datetime.now(datetime.UTC)) < _RENEW_WITHIN:
        report, verb = (warning, "expires") if left.total_seconds() > 0 else (error, "expired")
        yield report(f"the certificate {verb} on {expires:%Y-%m-%d}", "renew it")
    else:
        yield ok(f"the certificate does not expire before {expires:%Y-%m-%d}")

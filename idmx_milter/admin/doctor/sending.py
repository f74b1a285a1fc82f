"""Checks of the sending side."""

import asyncio
import os
from collections.abc import Iterator

from idmx_milter.admin import accounts
from idmx_milter.admin.doctor.finding import (
    Finding,
    Subject,
    as_account,
    error,
    note,
    ok,
    or_ok,
    warning,
)
from idmx_milter.config.model import KeyFile, Signing
from idmx_milter.net.resolver import DnsError
from idmx_milter.outbound.keys import load_signer, publication_fault
from idmx_milter.outbound.message.mail import domain_of
from idmx_milter.postfix import hold_reasons
from idmx_milter.postfix.instance import PostfixError
from idmx_milter.postfix.queue import can_list, list_queue, retry_now
from idmx_milter.postfix.routing import Obstacle, general_ruling, rule_on
from idmx_milter.postfix.snapshot import PostfixSnapshot
from idmx_milter.postfix.syntax import seconds
from idmx_milter.protocol.domain import Domain
from idmx_milter.protocol.key_record import format_record
from idmx_milter.runtime.errors import OperatorError


def keys(subject: Subject) -> Iterator[Finding]:
    yield from as_account(accounts.SENDER, _keys_against_dns, subject)
    origin = subject.settings.origin
    if domain_of(f"@{origin}") not in subject.config.signing:
        mend = f"postfix-idmx key new {origin}"
        yield warning(f"myorigin ({origin}) has no key, so bounces go by SMTP", mend)


def _keys_against_dns(subject: Subject) -> Iterator[Finding]:
    for signing in subject.config.signing.values():
        try:
            yield _key_state(signing)
        except OperatorError as failure:
            yield error(str(failure), f"the milter needs an Ed25519 key that {_user()} can read")
        except DnsError as failure:
            yield error(f"DNS gave no answer: {failure}", "check the resolver in /etc/resolv.conf")


def _key_state(signing: Signing) -> Finding:
    current, previous = signing.current, signing.previous
    fault, previous_fault = _fault(current), previous and _fault(previous)
    if not fault:
        done = f"; the previous key {previous.key_id} no longer signs" if previous else ""
        return ok(f"DNS shows the key {current.key_id}{done}")
    record = format_record(load_signer(current).key.public_key())
    mend = f'publish {current.key_id}. IN TXT "{record}"'
    if previous and not previous_fault:
        return warning(f"{fault}; {previous.key_id} signs meanwhile", mend)
    return error(f"{fault}, so mail from {current.key_id.domain} goes by SMTP", mend)


def _fault(key: KeyFile) -> str | None:
    return asyncio.run(publication_fault(load_signer(key)))[0]


def _user() -> str:
    return accounts.SENDER if os.geteuid() else "root"


def routing(subject: Subject) -> Iterator[Finding]:
    return as_account(accounts.SENDER, _routing, subject)


def _routing(subject: Subject) -> Iterator[Finding]:
    outbound, snapshot = subject.config.outbound, PostfixSnapshot(subject.postfix)
    rollout, example = outbound.rollout, Domain("doctor.invalid")
    ruling = rule_on([example], snapshot, outbound.override_relayhost)[example]
    if ruling.obstacle is Obstacle.DOUBT:
        yield error(f"no mail goes over IDMX: {ruling.reason}", f"let {_user()} read that table")
    elif ruling.obstacle is Obstacle.ROUTE or general_ruling(snapshot, outbound.override_relayhost):
        yield warning(f"no mail goes over IDMX: {ruling.reason}", "change that, if IDMX is wanted")
    elif rollout.mode != "on":
        yield note(f"outbound.mode is {rollout.mode}, so all mail goes by SMTP")
    else:
        named = f"the {len(rollout.only)} in outbound.only" if rollout.only else "all"
        yield ok(f"IDMX domains are routed: {named}, at {rollout.percent} %")


def queue(subject: Subject) -> list[Finding]:
    findings = [*_lifetimes(subject), *as_account(accounts.SENDER, _queue_access, subject)]
    return or_ok(findings, "Postfix keeps mail for long enough, and retries it when asked")


def _lifetimes(subject: Subject) -> Iterator[Finding]:
    if PostfixSnapshot(subject.postfix).deferred_transports:
        yield note("defer_transports is set, so retries follow Postfix's schedule and not IDMX's")
    schedule = subject.config.outbound.schedule
    fallback_by = schedule.fallback_window + 1.2 * schedule.longest_delay
    for name in ("maximal_queue_lifetime", "bounce_queue_lifetime"):
        if seconds(subject.settings[name], "d") <= fallback_by:
            yield error(
                f"{name} is {subject.settings[name]}: mail would bounce before it falls back",
                f"raise it above {fallback_by / 3600:.1f} hours, or lower fallback_window",
            )


def _queue_access(subject: Subject) -> Iterator[Finding]:
    if not subject.postfix.is_running() and os.geteuid() == 0:
        return
    if not (listable := can_list(subject.settings)):
        yield note(
            "master.cf has no showq service, so the queue cannot be listed. Mail that was deferred"
            " while our daemons were down waits for Postfix's next queue run; setup adds it"
        )
    try:
        sum(1 for _ in (list_queue(subject.postfix) if listable else ()))
        retry_now(subject.postfix, "0000000000")
    except PostfixError as failure:
        yield error(
            f"retries cannot keep IDMX's schedule: {failure}",
            f"allow {_user()} in authorized_flush_users and authorized_mailq_users",
        )


def direct(subject: Subject) -> Iterator[Finding]:
    if subject.config.outbound.direct:
        yield from as_account(accounts.SENDER, _direct, subject)
    else:
        yield note("outbound.direct is off, so all mail is delivered from the queue")


def _direct(subject: Subject) -> Iterator[Finding]:
    snapshot = PostfixSnapshot(subject.postfix)
    for service in hold_reasons.submission_services(snapshot.settings):
        if steps := list(hold_reasons.reasons_for(snapshot, service)):
            yield note(
                f"mail submitted to {service.key} is delivered from the queue: {'; '.join(steps)}"
            )
        else:
            unless = (
                ", unless a table rewrites it"
                if hold_reasons.may_rewrite(snapshot, service)
                else ""
            )
            yield ok(f"the milter delivers mail submitted to {service.key} directly{unless}")

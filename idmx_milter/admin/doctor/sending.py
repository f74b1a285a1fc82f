"""Checks of the sending side."""

import os
from collections.abc import Iterator

from idmx_milter.admin import accounts
from idmx_milter.admin.doctor.finding import (
    RUN_SETUP,
    Finding,
    Subject,
    as_account,
    error,
    note,
    ok,
    or_ok,
    remedy_if_denied,
    warning,
)
from idmx_milter.admin.doctor.required import required
from idmx_milter.admin.doctor.senders import ruling_for_all
from idmx_milter.admin.doctor.spf import override_advice
from idmx_milter.admin.doctor.ways_in import ways_in
from idmx_milter.admin.suitability import instance_advice, other_sending_instance
from idmx_milter.postfix.queue import can_list, list_queue, retry_now
from idmx_milter.postfix.routing.rulings import Obstacle
from idmx_milter.postfix.routing.sender_routes import has_sender_tables
from idmx_milter.postfix.settings.instance import PostfixError
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.postfix.settings.syntax import seconds


def _user() -> str:
    return accounts.SENDER if os.geteuid() else "root"


def routing(subject: Subject) -> Iterator[Finding]:
    return as_account(accounts.SENDER, _routing, subject)


def _routing(subject: Subject) -> Iterator[Finding]:
    rollout, snapshot = subject.config.outbound.rollout, PostfixSnapshot(subject.postfix)
    override = subject.config.outbound.override_relayhost
    ruling = ruling_for_all(subject.config, snapshot)
    if ruling and ruling.obstacle is Obstacle.DOUBT:
        mend = remedy_if_denied(ruling.reason, subject) or f"let {_user()} read that table"
        yield error(f"no mail goes over IDMX: {ruling.reason}", mend)
    elif ruling:
        if instance := other_sending_instance(snapshot):
            mend = f"{instance_advice(instance)}, after 'postfix-idmx setup --undo'"
        elif ruling.obstacle is Obstacle.RELAY:
            mend = override_advice(subject, snapshot)
        else:
            mend = "to use IDMX, remove this cause; until then mail goes by SMTP"
        yield warning(f"no mail goes over IDMX: {ruling.reason}", mend)
    elif rollout.mode != "on":
        yield note(f"outbound.mode is {rollout.mode}, so all mail goes by SMTP")
    else:
        share = "all" if rollout.percent == 100 else f"{rollout.percent} % of the"
        named = " in outbound.only" if rollout.only else ""
        but = ", except those in outbound.never" if rollout.never else ""
        yield ok(f"IDMX is used for {share} domains{named} that advertise it{but}")
        if has_sender_tables(snapshot.routing) and not override:
            yield note("a sender with a relay or transport of their own keeps it, and uses SMTP")
    yield from required(subject, snapshot)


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
    if os.geteuid() == 0 and not subject.postfix.is_running():  # Postfix logs others as fatal
        return
    if not _lists_queue(subject):
        yield note(
            "the milter cannot list the queue: master.cf has no showq service, or"
            f" authorized_mailq_users lacks {_user()}. IDMX works, but mail that was deferred while"
            " the milter was down waits for Postfix's next queue run, and deleted mail stays in"
            " 'status' for some hours"
        )
    try:
        retry_now(subject.postfix, "0000000000")
    except PostfixError as failure:
        yield warning(
            f"IDMX retries follow Postfix's schedule, which is slower: {failure}",
            f"{RUN_SETUP}, which adds {accounts.SENDER} to authorized_flush_users",
        )


def _lists_queue(subject: Subject) -> bool:
    if not can_list(subject.settings):
        return False
    try:
        next(list_queue(subject.postfix), None)
    except PostfixError:
        return False
    return True


def direct(subject: Subject) -> Iterator[Finding]:
    return as_account(accounts.SENDER, ways_in, subject)

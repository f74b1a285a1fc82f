"""Whether Postfix marks a stranger's mail, without which nothing is signed."""

from collections.abc import Collection, Iterator

from idmx_milter.admin import accounts
from idmx_milter.admin.doctor.finding import (
    RUN_SETUP,
    Finding,
    Subject,
    as_account,
    error,
    note,
    warning,
)
from idmx_milter.postfix.border.gaps import OLD_HEADER_CHECKS, find_gaps
from idmx_milter.postfix.border.record import read_record, record_path
from idmx_milter.postfix.border.sessions import open_sessions
from idmx_milter.postfix.queue import can_list
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.text import sanitize

_NAMED = 3


def border(subject: Subject) -> Iterator[Finding]:
    return as_account(accounts.SENDER, _border, subject)


def _border(subject: Subject) -> Iterator[Finding]:
    snapshot = PostfixSnapshot(subject.postfix)
    gaps = find_gaps(snapshot, subject.config.outbound.strangers)
    record = read_record(record_path(snapshot.settings))
    if not (gaps or record) and snapshot.header_checks_are_newer:
        gaps = [OLD_HEADER_CHECKS]
    for gap in gaps:
        yield error(f"nothing is signed, so all mail goes by SMTP: {gap.cause}", gap.remedy)
    if gaps or not record:
        return  # the milter writes one as it starts
    if sessions := record.sessions & open_sessions(snapshot):
        yield warning(
            "all mail goes by SMTP until the sessions from before the border have ended:"
            f" {_some(sessions)}",
            "wait, or restart Postfix",
        )
    elif record.backlog:
        yield note(
            "until the mail that was queued before the border has left, all mail"
            f" {_some(record.backlog)} goes by SMTP"
        )
    elif record.backlog is None:
        cause = "mail goes by SMTP until the milter has listed what was queued before the border"
        if can_list(snapshot.settings):
            yield warning(cause, "if this stays, the milter's log says why")
        else:
            yield error(f"{cause}, and master.cf lacks the service showq", RUN_SETUP)


def _some(texts: Collection[str]) -> str:
    return sanitize(", ".join(sorted(texts)[:_NAMED]), 500) + " and others" * (len(texts) > _NAMED)

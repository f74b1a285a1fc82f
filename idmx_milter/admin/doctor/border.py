"""Whether Postfix marks a stranger's mail, without which nothing is signed."""

from collections.abc import Iterator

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
from idmx_milter.admin.domains import signing_domains
from idmx_milter.postfix.border import processes as border_processes
from idmx_milter.postfix.border import rule as border_rule
from idmx_milter.postfix.border.gaps import Border
from idmx_milter.postfix.border.watch import listing_gap, read_record
from idmx_milter.postfix.routing import hosting
from idmx_milter.postfix.settings.snapshot import PostfixSnapshot
from idmx_milter.protocol.text import sanitize

_NAMED = 5


def border(subject: Subject) -> Iterator[Finding]:
    return as_account(accounts.SENDER, _border, subject)


def _border(subject: Subject) -> Iterator[Finding]:
    snapshot = PostfixSnapshot(subject.postfix)
    found, record = Border(snapshot), read_record(subject.config.outbound_dir, snapshot)
    gaps = found.gaps
    if not gaps and not record:
        gaps = list(filter(None, [listing_gap(snapshot)]))
        if lag := border_processes.lag(snapshot):
            yield note(f"mail may still go by SMTP, because {lag.cause}; {lag.remedy}")
    for gap in gaps:
        yield error(f"nothing is signed, so all mail goes by SMTP: {gap.cause}", gap.remedy)
    if gaps:
        return
    if subject.config.signing.wildcard:
        yield from _tables_not_followed(snapshot)
    domains = signing_domains(subject.config).all
    if missing := sorted(set(domains) - found.covered(domains)):
        more = f" and {len(missing) - _NAMED} more" if missing[_NAMED:] else ""
        yield error(
            f"mail from {', '.join(missing[:_NAMED])}{more} goes by SMTP:"
            f" {border_rule.DOMAINS} in main.cf lacks it, so a stranger could pass for you",
            RUN_SETUP,
        )
    if record and record.backlog:
        yield note(
            "messages that go by SMTP because they were queued before Postfix began to mark"
            f" strangers' mail: {len(record.backlog)}"
        )


def _tables_not_followed(snapshot: PostfixSnapshot) -> Iterator[Finding]:
    for table in hosting.list_hosted(snapshot).unlistable:
        if table not in snapshot.settings[border_rule.DOMAINS]:
            yield warning(
                sanitize(f'[signing."*"] does not sign for the domains in {table}'),
                f"{RUN_SETUP}. If this stays, see 'Every hosted domain' in docs/keys.md",
            )
